from contextlib import closing

import pytest

from ranks import Ranks


@pytest.fixture(scope="session", params=[2, 3, pytest.param(4, marks=pytest.mark.sweep)])
def ranks(request, tmp_path_factory):
    with closing(Ranks(request.param, tmp_path_factory.mktemp("ranks"))) as started:
        yield started
