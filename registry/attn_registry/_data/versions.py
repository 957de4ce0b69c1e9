"""Version ranges, in pip's notation."""

from functools import lru_cache

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from .errors import AttentionError
from .text import shown


def check_range(versions: str) -> None:
    try:
        SpecifierSet(versions)
    except (InvalidSpecifier, TypeError, AttributeError):
        raise AttentionError(f"{shown(versions)} is not a version range. Write it as in '>=2.7,<3'.") from None


@lru_cache(maxsize=1024)
def within(version: str | None, versions: str) -> bool:
    if version is None or not versions:
        return version is not None
    try:
        parsed = Version(version)
    except InvalidVersion:
        return False
    # Vendors' containers ship "2.10.0a0+git..." for what everyone calls 2.10, so the release counts too.
    accepted = SpecifierSet(versions, prereleases=True)
    return parsed in accepted or (parsed.is_prerelease and Version(parsed.base_version) in accepted)
