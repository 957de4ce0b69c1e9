"""Choose an attention backend, run it, and say why the others were passed over.

Importing this package imports neither torch nor any kernel package. The heavier names load on first use.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._data.contract import CONTRACT_VERSION, Backend, Capability, Fact, Hardware, Option, Package, Rank, Setup, Variant
from ._data.deny import Deny
from ._data.errors import AttentionError, AttentionWarning, PluginError, UnknownBackendError
from ._data.findings import CallLimit, Extent, Note, Rejection
from ._data.measurements import Sizes
from ._data.pattern import Pattern
from ._data.platform import Platform
from ._data.selection import NoBackendError, Selection
from ._data.spec import Spec
from ._machine.detect import detect_platforms
from ._machine.resolve import load_platform
from ._registry.hooks import hookimpl
from ._registry.registry import Registry, register_backend, unregister_backend
from ._registry.registry import default_registry as _default_registry
from ._select.cache_layout import CacheLayout, cache_layout
from ._select.listing import BackendStatus, available_backends, list_backends
from ._select.scope import component, use
from ._select.select import normalize_backend_name, parse_component_map, select

__version__ = "0.1.0"

_ON_FIRST_USE = {
    "ALLOWED_BACKENDS_PER_PHASE": "._deploy.graphs",
    "Deployment": "._deploy.report",
    "add_cli_args": "._deploy.flags",
    "check_deployment": "._deploy.check",
    "model_specs": "._models.workload",
    "tune": "._tuning.tune",
    "Tuning": "._tuning.report",
    "Attention": "._run.module",
    "bind": "._run.module",
    "Plan": "._run.planning.plan",
    "GraphPlan": "._run.planning.graph_plan",
    "attention": "._run.one_off",
    "varlen_attention": "._run.one_off",
    "paged_attention": "._run.one_off",
    "write_cache": "._run.write_cache",
    "merge_attention": "._run.merge",
    "get_attn_backend": "._run.short_form",
    "scaled_dot_product_attention": "._integrations.drop_in",
    "enable": "._integrations.enable",
    "register_transformers": "._integrations.enable",
}

if _TYPE_CHECKING:
    from enum import StrEnum

    from ._deploy.check import check_deployment
    from ._deploy.flags import add_cli_args
    from ._deploy.graphs import ALLOWED_BACKENDS_PER_PHASE
    from ._deploy.report import Deployment
    from ._integrations.drop_in import scaled_dot_product_attention
    from ._integrations.enable import enable, register_transformers
    from ._models.workload import model_specs
    from ._run.merge import merge_attention
    from ._run.module import Attention, bind
    from ._run.one_off import attention, paged_attention, varlen_attention
    from ._run.planning.graph_plan import GraphPlan
    from ._run.planning.plan import Plan
    from ._run.short_form import get_attn_backend
    from ._run.write_cache import write_cache
    from ._tuning.report import Tuning
    from ._tuning.tune import tune

    AttentionBackendEnum: type[StrEnum]
else:

    def __getattr__(name: str) -> object:
        if name == "AttentionBackendEnum":
            # Never stored here, because a registration rebuilds it.
            return _default_registry.enum
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(_import_module(_ON_FIRST_USE[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "ALLOWED_BACKENDS_PER_PHASE",
    "CONTRACT_VERSION",
    "Attention",
    "AttentionBackendEnum",
    "AttentionError",
    "AttentionWarning",
    "Backend",
    "BackendStatus",
    "CacheLayout",
    "CallLimit",
    "Capability",
    "Deny",
    "Deployment",
    "Extent",
    "Fact",
    "GraphPlan",
    "Hardware",
    "NoBackendError",
    "Note",
    "Option",
    "Package",
    "Pattern",
    "Plan",
    "Platform",
    "PluginError",
    "Rank",
    "Registry",
    "Rejection",
    "Selection",
    "Setup",
    "Sizes",
    "Spec",
    "Tuning",
    "UnknownBackendError",
    "Variant",
    "add_cli_args",
    "attention",
    "available_backends",
    "bind",
    "cache_layout",
    "check_deployment",
    "component",
    "detect_platforms",
    "enable",
    "get_attn_backend",
    "hookimpl",
    "list_backends",
    "load_platform",
    "merge_attention",
    "model_specs",
    "normalize_backend_name",
    "paged_attention",
    "parse_component_map",
    "register_backend",
    "register_transformers",
    "scaled_dot_product_attention",
    "select",
    "tune",
    "unregister_backend",
    "use",
    "varlen_attention",
    "write_cache",
]
