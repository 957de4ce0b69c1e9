"""Platforms that stand in for a machine that is not here: cards, and bare architectures."""

import re

from .._data.architectures import architecture_name, is_known_sm, kind_of
from .._data.platform import Platform

_MIB, _GIB = 1 << 20, 1 << 30
_TORCH = "2.13.0"


def _nvidia(name: str, device_name: str, sm: int, mib: int | None = None) -> Platform:
    # CUDA 13 begins at Turing, so older cards need torch's CUDA 12.6 build.
    cuda, cudnn = ("13.0", "9.20.0") if sm >= 75 else ("12.6", "9.10.2")
    return Platform(
        name=name,
        kind="cuda",
        device_name=f"NVIDIA {device_name}",
        sm=sm,
        memory_bytes=mib and mib * _MIB,
        torch=_TORCH,
        cuda=cuda,
        cudnn=cudnn,
        driver_cuda="13.0",
        remarks=() if is_known_sm(sm) else (f"No GPU with SM{sm} is known, so its shared memory counts as 48 KiB.",),
    )


def _amd(name: str, device_name: str, arch: str, gib: int | None = None) -> Platform:
    return Platform(
        name=name,
        kind="rocm",
        device_name=f"AMD {device_name}",
        arch=arch,
        memory_bytes=gib and gib * _GIB,
        shared_memory_bytes=(160 if arch == "gfx950" else 64) * 1024,
        torch=_TORCH,
        rocm="7.2",
    )


# NVIDIA's memory is in MiB as nvidia-smi shows it, which is up to 6% less than the size on the box.
NAMED_PLATFORMS = {
    platform.name: platform
    for platform in (
        Platform(name="cpu", kind="cpu", device_name="CPU", torch=_TORCH),
        _nvidia("v100", "V100", sm=70, mib=32768),
        _nvidia("t4", "T4", sm=75, mib=15360),
        _nvidia("a100", "A100", sm=80, mib=81920),
        _nvidia("a800", "A800", sm=80, mib=81920),
        _nvidia("a10", "A10", sm=86, mib=23028),
        _nvidia("a10g", "A10G", sm=86, mib=23028),
        _nvidia("a40", "A40", sm=86, mib=46068),
        _nvidia("rtx3090", "GeForce RTX 3090", sm=86, mib=24576),
        _nvidia("l4", "L4", sm=89, mib=23034),
        _nvidia("l40", "L40", sm=89, mib=46068),
        _nvidia("l40s", "L40S", sm=89, mib=46068),
        _nvidia("rtx4090", "GeForce RTX 4090", sm=89, mib=24564),
        _nvidia("h100", "H100", sm=90, mib=81559),
        _nvidia("h800", "H800", sm=90, mib=81559),
        _nvidia("h20", "H20", sm=90, mib=97871),
        _nvidia("h200", "H200", sm=90, mib=143771),
        _nvidia("gh200", "GH200", sm=90, mib=97871),
        _nvidia("b200", "B200", sm=100, mib=183359),
        _nvidia("gb200", "GB200", sm=100, mib=189471),
        _nvidia("b300", "B300", sm=103, mib=275040),
        _nvidia("gb300", "GB300", sm=103, mib=284208),
        _nvidia("rtx5090", "GeForce RTX 5090", sm=120, mib=32607),
        _nvidia("rtxpro6000", "RTX PRO 6000 Blackwell", sm=120, mib=97887),
        # It shares this with the host.
        _nvidia("gb10", "GB10", sm=121, mib=131072),
        # One of the card's two dies, each of which is a device.
        _amd("mi250x", "Instinct MI250X", "gfx90a", gib=64),
        _amd("mi300x", "Instinct MI300X", "gfx942", gib=192),
        _amd("mi325x", "Instinct MI325X", "gfx942", gib=256),
        _amd("mi350x", "Instinct MI350X", "gfx950", gib=288),
        _amd("mi355x", "Instinct MI355X", "gfx950", gib=288),
        Platform(name="mps", kind="mps", device_name="Apple silicon", torch=_TORCH),
    )
}

# The words of a driver's name for a card that say nothing about its chip or its memory.
_FILLER = re.compile(
    r"nvidia|tesla|geforce|amd|instinct|radeon|sxm\d?|pcie?|hbm\de?|oam|vf|hf|ac|mig|\dg|"
    r"server|workstation|edition|generation|blackwell|max|q|gpu"
)
_MEMORY = re.compile(r"([1-9]\d{0,2})gb|([1-9]\d{1,2})g")
#: A named card under another name, and its memory in MiB if that differs.
_EDITIONS = {
    "h100nvl": ("h100", 95830),
    "h800nvl": ("h800", 95830),
    "h200nvl": ("h200", None),
    "h203e": ("h20", 143771),
    "v100s": ("v100", None),
    "t4g": ("t4", None),
    "rtx4090d": ("rtx4090", None),
    "rtx5090d": ("rtx5090", None),
    "mi250": ("mi250x", None),
    "mi250xmi250": ("mi250x", None),
}
#: Cards of which we know the architecture alone.
_SERIES = {
    r"p100": "sm60",
    r"p40?|gtx10[5-8]0(ti)?": "sm61",
    r"titanv": "sm70",
    r"titanrtx|quadrortx[4568]000|(rtx20[678]|gtx16[56])0(ti|super)?": "sm75",
    r"a30": "sm80",
    r"a2|a16|rtxa[1-6][05]00|rtx30[5-9]0(ti)?(laptop)?": "sm86",
    r"l20?|rtx[2-6]\d\d0(sff)?ada|rtx40[5-9]0(ti)?(super)?(laptop)?": "sm89",
    r"b100": "sm100",
    r"rtxpro[2-6][05]00d?|rtx50[5-9]0(ti)?(laptop)?": "sm120",
    r"mi100": "gfx908",
    r"mi210": "gfx90a",
    r"mi300a|mi308x": "gfx942",
    r"rx7900(xtx|xt|gre)|prow7[89]00": "gfx1100",
    r"80[56]0s(graphics)?": "gfx1151",
    r"rx9070(xt)?|aipror9700": "gfx1201",
}


def named_platform(text: str) -> Platform | None:
    """The platform for one of our names, an architecture such as 'sm90', or a card as its driver names it."""
    if not re.fullmatch(r"[\w .-]{1,100}", text := text.strip().lower().replace("x/mi", "x mi").replace(" / ", " ")):
        return None
    if kind_of(architecture := architecture_name(text)) and text.startswith(("sm", "gfx")):
        return _of_architecture(architecture, architecture)
    words = [word for word in re.split(r"[ ._-]+", text) if not _FILLER.fullmatch(word)]
    sizes = [int(found[1] or found[2]) for word in words if (found := _MEMORY.fullmatch(word))]
    card = _card("".join(word for word in words if not _MEMORY.fullmatch(word)))
    # The last size is a MIG slice's. A GH200's 120GB or 480GB is its host's.
    if card is None or not sizes or (card.name == "gh200" and sizes[-1] in (120, 480)):
        return card
    if card.memory_bytes and 0.9 < card.memory_bytes / (sizes[-1] * _GIB) < 1.01:
        return card
    return card.replace(name=f"{card.name}-{sizes[-1]}gb", memory_bytes=sizes[-1] * _GIB)


def _card(name: str) -> Platform | None:
    known, mib = _EDITIONS.get(name, (name, None))
    if card := NAMED_PLATFORMS.get(known):
        return card.replace(name=name, memory_bytes=mib * _MIB) if mib else card
    architecture = next((each for series, each in _SERIES.items() if re.fullmatch(series, name)), None)
    return _of_architecture(name, architecture) if architecture else None


def _of_architecture(name: str, architecture: str) -> Platform | None:
    device_name = "GPU" if name == architecture else name.upper()
    if architecture.startswith("gfx"):
        return _amd(name, device_name, architecture)
    sm = int(architecture.removeprefix("sm"))
    # torch has no build for anything before Maxwell.
    return _nvidia(name, device_name, sm) if 50 <= sm < 200 else None
