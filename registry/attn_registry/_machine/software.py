"""What is installed here, read from metadata alone."""

import importlib.metadata
import importlib.util
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple


class TorchBuild(NamedTuple):
    torch: str | None = None
    cuda: str | None = None
    rocm: str | None = None
    cudnn: str | None = None


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


@cache
def torch_build() -> TorchBuild:
    """Reads torch's version.py as text: importing any part of torch imports all of it."""
    found = importlib.util.find_spec("torch")
    if found is None or found.origin is None:
        return TorchBuild()
    try:
        text = Path(found.origin).with_name("version.py").read_text(encoding="utf-8")
    except OSError:
        return TorchBuild(torch=installed_version("torch"))
    values = dict(re.findall(r"""^(\w+)[^=\n]*= *['"]([^'"]+)['"]""", text, re.MULTILINE))
    cuda = values.get("cuda")
    cudnn = installed_version(f"nvidia-cudnn-cu{cuda.partition('.')[0]}") if cuda else None
    return TorchBuild(
        torch=values.get("__version__"),
        cuda=cuda,
        rocm=_leading(values.get("rocm") or values.get("hip"), parts=2),
        cudnn=_leading(cudnn, parts=3),
    )


def _leading(version: str | None, parts: int) -> str | None:
    return version and ".".join(version.split(".")[:parts])
