"""SGLang's own parser, resolution pipeline, argument checks and backend factories."""

import argparse
import sys
from types import SimpleNamespace
from unittest import mock

from simulated import Shells, clear_caches, gpu, serve

KERNEL_PACKAGES = r"(sgl_kernel|flashinfer|aiter|deep_gemm|cutlass)(\..*)?"
# The factories' checks run, but what they would construct needs a device.
BACKEND_MODULES = r"sglang\.srt\.layers\.attention\.(linear\.)?\w+_backend|sglang\.kernels\.ops\.attention\.fla\.utils"


def start(platform):
    sys.meta_path.insert(0, Shells(f"{KERNEL_PACKAGES}|{BACKEND_MODULES}"))
    # These probe the real device when they are imported.
    import torch._dynamo
    from transformers import AutoProcessor  # noqa: F401

    torch.cuda.is_available = lambda: True
    from sglang.srt.utils import device

    device.get_device_memory_capacity = lambda name=None: gpu.total_memory >> 20
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser(exit_on_error=False)
    ServerArgs.add_cli_args(parser)
    return lambda case: describe(parser) if case["argv"] is None else judge(parser, case)


def describe(parser):
    from sglang.srt.arg_groups import choices, model_override_base

    return {
        "flags": {name: action.nargs for action in parser._actions for name in action.option_strings},
        "backends": choices.ATTENTION_BACKEND_CHOICES,
        "architectures": sorted({*model_override_base._MODEL_OVERRIDE_FNS, *model_override_base.MODEL_OVERRIDES}),
    }


def judge(parser, case):
    from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of, resolved_view
    from sglang.srt.server_args import ServerArgs

    probes = ("sglang.srt.utils.", "sglang.srt.layers.attention.dsa.utils")
    clear_caches(*(module for name, module in list(sys.modules.items()) if name.startswith(probes)))
    arguments = ServerArgs.from_cli_args(parser.parse_args(case["argv"]))
    arguments.resolve_once()
    arguments.check_server_args()
    view = resolved_view(arguments)
    prefill, decode = attention_backends_of(view)
    construct(arguments, view, model_config_of(arguments), prefill, decode)
    return {"backends": {"prefill": prefill, "decode": decode}, "page_size": view.page_size}


def construct(arguments, view, config, prefill, decode):
    from sglang.srt.layers.attention import attention_registry as registry

    runner = mock.MagicMock(
        server_args=arguments,
        model_config=config,
        use_mla_backend=config.attention_arch.name == "MLA",
        prefill_attention_backend_str=prefill,
        decode_attention_backend_str=decode,
    )
    with mock.patch.multiple(
        registry,
        get_parallel=lambda: SimpleNamespace(dcp_enabled=view.dcp_size > 1),
        get_spec=lambda: view,
        _check_runner_linear_attn_facts=lambda runner: None,
        _create_linear_attention_backend=lambda runner, backend: None,
    ):
        for name in (prefill, decode):
            backend = registry.ATTENTION_BACKENDS[name](runner)
        registry.attn_backend_wrapper(runner, backend)


if __name__ == "__main__":
    serve(start)
