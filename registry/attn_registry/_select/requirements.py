"""Whether a candidate can run on a platform at all, whatever the spec."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from .._data.contract import Hardware, Package
from .._data.findings import Rejection
from .._data.platform import Platform
from .._data.text import describe_error, listed, sizes_text
from .._data.versions import within
from .._registry.catalog import Candidate, Catalog

_TOOLKITS = {
    "cuda": ("torch built with CUDA", "Install a torch build that matches."),
    "rocm": ("torch built with ROCm", "Install a torch build that matches."),
    "cudnn": ("cuDNN", "Install a torch build that matches."),
    "driver_cuda": ("a driver for CUDA", "Update the NVIDIA driver."),
}


def as_seen_by(candidate: Candidate, platform: Platform) -> Platform:
    """A named platform has what this candidate says it was checked with."""
    if platform.source != "named":
        return platform
    return platform.filled(
        {each.distribution: each.checked for part in candidate.parts for each in part.packages if each.assumed},
        {fact.name: fact.assumed for part in candidate.parts for fact in part.facts},
    )


def kernel_modules(candidate: Candidate) -> list[str]:
    """What the candidate's constructor will import, as far as its declaration says."""
    modules = [package.module for part in candidate.parts for package in part.packages if package.module]
    build = candidate.declared("build")
    return [*modules, build.partition(":")[0]] if isinstance(build, str) else modules


def unmet_requirements(candidate: Candidate, platform: Platform) -> list[Rejection]:
    if platform.backends is not None and candidate.backend.name not in platform.backends:
        message = "is not registered on the snapshot's machine"
        return [Rejection("missing_plugin", message, "Install its plugin there, and take a new snapshot.")]
    hardware = [found for part in candidate.parts for found in unfit_hardware(part.hardware, platform)]
    # No install would help on the wrong hardware.
    usable = not any(each.code == "hardware" for each in hardware)
    packages = [package for part in candidate.parts for package in part.packages if usable]
    found = [*hardware, *(each for package in packages for each in _unmet_package(package, platform))]
    if found:
        return found
    for module in kernel_modules(candidate):
        if module in platform.broken:
            hint = f"Reinstall it for torch {platform.torch}. To see the traceback: python -c 'import {module}'"
            return [Rejection("broken_import", f"importing {module} fails: {platform.broken[module]}", hint)]
    return [each for part in candidate.parts for each in ask(part.requires, platform, Rejection)]


def not_evaluated(catalog: Catalog, platforms: Iterable[Platform]) -> dict[str, tuple[Rejection, ...]]:
    """The backends that a snapshot's machine has and this one does not."""
    reason = Rejection(
        "not_evaluated",
        "not evaluated: the snapshot's machine has its plugin, and this machine does not",
        "Install the plugin here too; it may be the better choice there.",
    )
    absent = {name for platform in platforms for name in platform.backends or ()} - catalog.backends.keys()
    return dict.fromkeys(sorted(absent), (reason,))


def unfit_hardware(options: Collection[Any], platform: Platform) -> list[Rejection]:
    """Nothing if one of the options fits, or if there are none."""
    fitting = [each for each in options if _is_this_device(each, platform)]
    if options and not fitting:
        # Generations are of interest only for the kind of device that is here.
        same_kind = [each for each in options if each.kind == platform.kind]
        needed = hardware_text(same_kind) if same_kind else listed(dict.fromkeys(each.kind for each in options))
        return [Rejection("hardware", f"needs {needed}, found {platform.hardware}", "Choose another backend.")]
    return min((list(_unfit_toolkits(each, platform)) for each in fitting), key=len, default=[])


def ask(function: Callable[[Any], Iterable[Any] | None] | None, argument: object, *kinds: type) -> list[Any]:
    """What a plugin's function finds. If it fails, that rules out its own backend and no other."""
    try:
        answer = None if function is None else function(argument)
        found = [answer] if isinstance(answer, kinds) else list(answer or ())
        for each in found:
            if not isinstance(each, kinds):
                raise TypeError(f"it must give {listed(kind.__name__ for kind in kinds)} values, not {each!r}")
    except (Exception, SystemExit) as error:
        return [declaration_fault(function, error)]
    return found


def declaration_fault(function: object, error: BaseException) -> Rejection:
    message = f"its function {getattr(function, '__name__', function)} failed with {describe_error(error)}"
    return Rejection("broken_declaration", message, "Report this to the plugin's authors.")


def _is_this_device(hardware: Hardware, platform: Platform) -> bool:
    return (
        hardware.kind == platform.kind
        and (hardware.sm is None or platform.sm in hardware.sm)
        and (hardware.archs is None or platform.arch in hardware.archs)
    )


def hardware_text(options: Collection[Hardware]) -> str:
    parts = []
    for kind in dict.fromkeys(each.kind for each in options):
        own = [each for each in options if each.kind == kind]
        sms = [each.sm for each in own if each.sm is not None]
        if any(each.sm is None and each.archs is None for each in own):
            parts.append(kind)
        elif sms:
            parts.append(f"{kind} {sizes_text(sms[0] if len(sms) == 1 else set().union(*sms), 'SM')}")
        else:
            parts.append(f"{kind} {listed(dict.fromkeys(arch for each in own for arch in each.archs or ()))}")
    return "; ".join(parts)


def _unfit_toolkits(hardware: Hardware, platform: Platform) -> Iterator[Rejection]:
    for field, (words, hint) in _TOOLKITS.items():
        needed, found = getattr(hardware, field), getattr(platform, field)
        # Some builds bundle a toolkit without metadata, and an unknown version is no evidence against it.
        if needed and found and not within(found, needed):
            yield Rejection(f"{field}_version", f"needs {words} {needed}, found {found}", hint)


def _unmet_package(package: Package, platform: Platform) -> Iterator[Rejection]:
    found = platform.version(package.distribution)
    if within(found, package.versions):
        return
    needed = f"{package.distribution}{package.versions}"
    try:
        command = package.install(platform) if callable(package.install) else package.install
    except Exception as error:
        yield declaration_fault(package.install, error)
        command = None
    hint = f"Run: {command or f'pip install {needed!r}'}"
    if found is None and not package.assumed and platform.source == "named":
        message = f"comes with {needed}, which a named platform is not taken to have"
        yield Rejection("missing_package", message, "Take a snapshot of a machine that has it.")
    elif found is None:
        yield Rejection("missing_package", f"needs {needed}, which is not installed", hint)
    else:
        yield Rejection("missing_version", f"needs {needed}, found {found}", hint)
