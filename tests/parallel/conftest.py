from contextlib import closing

import pytest

from ranks import Ranks


@pytest.fixture(scope="session", params=[2, 3, 4])
def ranks(request, tmp_path_factory):
    with closing(Ranks(request.param, tmp_path_factory.mktemp("ranks"))) as started:
        yield started
