"""Requests, component maps and backend options, from what users type to checked values."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from .._data.contract import AUTO, Option
from .._data.errors import AttentionError
from .._data.frozen import FrozenMap, freeze
from .._data.text import describe_error, did_you_mean, listed, one_of, shown
from .._registry.catalog import Catalog, Target, other_engines

ROLES = ("self", "cross")

#: One name, a chain such as "a/b/auto", or a list of names.
RequestLike: TypeAlias = str | Sequence[str] | None
ComponentsLike: TypeAlias = Mapping[str, RequestLike] | str | None
OptionsLike: TypeAlias = Mapping[str, Mapping[str, Any]] | None

Chain: TypeAlias = tuple[Target, ...]
ANY = Target(AUTO)


def parse_chain(catalog: Catalog, request: object, where: str = "") -> Chain:
    """The links of a request, in order. No request gives none."""
    if request is None:
        return ()
    items = request if isinstance(request, list | tuple) else [request]
    if not items:
        raise AttentionError(f"The list of attention backends{where} is empty. Name one, or pass None.")
    names = [name for item in items for name in (item.split("/") if isinstance(item, str) else [item])]
    chain = tuple(dict.fromkeys(catalog.target(name, where, or_auto=True) for name in names))
    if ANY in chain[:-1]:
        raise AttentionError(
            f"'{AUTO}' stands for all the rest, so it must end the chain '{chain_text(chain)}'{where}."
        )
    return chain


def chain_text(chain: Iterable[Target]) -> str:
    return "/".join(map(str, chain))


def parse_allowed(catalog: Catalog, allowed: object) -> frozenset[Target] | None:
    if allowed is None:
        return None
    if isinstance(allowed, str):
        allowed = allowed.replace(",", "/").split("/")
    names = list(allowed) if isinstance(allowed, Iterable) else [allowed]
    if not names:
        raise AttentionError("allowed is empty, so nothing could run. To allow every backend, pass None.")
    # A model lists all that it can use, installed or not. Only a name that nobody knows is a typo.
    return frozenset(
        catalog.target(name, " in allowed")
        for name in names
        if not isinstance(name, str) or catalog.find(name) or not other_engines(name)
    )


def parse_component(name: object) -> str:
    if not isinstance(name, str):
        raise AttentionError(f"A component's name must be a string, not {shown(name)}.")
    if not name.strip():
        raise AttentionError("A component's name must not be empty. Write it as in 'text_encoder=auto'.")
    return name.strip().replace("-", "_")


def parse_components(catalog: Catalog, components: object) -> dict[str, Chain]:
    """Chains by 'component' or 'component.role'."""
    chains = {}
    for key, request in _entries(components):
        name, dot, role = parse_component(key).rpartition(".")
        key = f"{parse_component(name)}.{one_of('attention role', role, ROLES)}" if dot else role
        where = f" for component '{key}'"
        chains[key] = parse_chain(catalog, request, where) or (catalog.target(request, where),)
    return chains


def _entries(components: object) -> Iterable[tuple[Any, Any]]:
    if components is None or isinstance(components, Mapping):
        return (components or {}).items()
    if not isinstance(components, str):
        raise AttentionError(
            f"A component map must be a dict or a comma-separated string, not {type(components).__name__}."
        )
    if components.lstrip().startswith("{"):
        try:
            return dict(json.loads(components)).items()
        except (ValueError, RecursionError) as error:
            raise AttentionError(
                f"The component map is not valid JSON ({error}), and otherwise must use component=backend entries."
            ) from None
    entries = [entry.partition("=") for entry in components.split(",") if entry.strip()]
    for key, equals, _ in entries:
        if not equals:
            raise AttentionError(
                f"A component map must use component=backend entries, and '{key.strip()}' has no '='. "
                "Separate the entries with commas, and a chain's backends with slashes."
            )
    return [(key, request.strip()) for key, _, request in entries]


def parse_options(catalog: Catalog, backend_options: object) -> dict[str, dict[str, Any]]:
    """Checked options by backend or variant name."""
    if backend_options is None:
        return {}
    if not isinstance(backend_options, Mapping):
        raise AttentionError(
            f"backend_options must map a backend's name to its options, not be {shown(backend_options)}."
        )
    parsed: dict[str, dict[str, Any]] = {}
    for name, values in backend_options.items():
        target = catalog.target(name, " in backend_options")
        checked = check_options(catalog.backends[target.backend].options, values, "option", target.backend)
        try:
            hash(frozen := freeze(checked))
        except TypeError as error:
            raise AttentionError(
                f"The options of {target} must be plain values, lists or mappings ({error})."
            ) from None
        parsed.setdefault(str(target), {}).update(frozen)
    return parsed


def check_options(declared: Collection[Option], values: object, what: str, backend: str) -> dict[str, Any]:
    """`values`, each known to the backend and converted by it. `what` is "option" or "metadata"."""
    if not isinstance(values, Mapping):
        raise AttentionError(f"The {what} values for {backend} must be a mapping by name, not {shown(values)}.")
    by_name = {option.name: option for option in declared}
    checked = {}
    for name, value in values.items():
        if name not in by_name:
            raise AttentionError(
                f"{backend} does not implement the {what} {shown(name)}. It takes {listed(by_name, 'and')}."
                f"{did_you_mean(str(name), by_name)}"
            )
        convert = by_name[name].convert
        try:
            checked[name] = convert(value) if convert else value
        except (ValueError, TypeError) as error:
            raise AttentionError(
                f"The {what} '{name}' of {backend} cannot be {shown(value)} ({describe_error(error)})."
            ) from error
    return checked


def with_defaults(declared: Collection[Option], values: Mapping[str, Any]) -> FrozenMap[Any]:
    return FrozenMap({option.name: values.get(option.name, freeze(option.default)) for option in declared})


def examples(declared: Collection[Option]) -> dict[str, Any]:
    return {option.name: option.example for option in declared if option.required and option.example is not None}
