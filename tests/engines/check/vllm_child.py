"""vLLM's own parser, engine config, selector and attention layer."""

import importlib
import sys
from unittest import mock

import torch
from simulated import OnTheHost, Shells, clear_caches, gpu, serve

#: What each vendor's build of vLLM has.
BUILDS = {
    "cuda": r"vllm\.(_C|_C_stable_libtorch|_moe_C\w*|_flashmla\w*|_\w+(?<!rocm)_C|vllm_flash_attn\._vllm_fa\d_C)"
    r"|(flashinfer|flashinfer_cubin|tokenspeed_mla|deep_gemm|cutlass|quack|vllm\.vllm_flash_attn\.cute)(\..*)?",
    "rocm": r"vllm\.(_C|_C_stable_libtorch|_moe_C\w*|_rocm_C)|(aiter|flash_attn)(\..*)?",
}


def start(platform):
    rocm = platform["kind"] == "rocm"
    sys.meta_path.insert(0, Shells(BUILDS[platform["kind"]]))
    if rocm:
        # The CUDA wheel has it, and the ROCm build does not.
        sys.modules["vllm.vllm_flash_attn"] = None
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability

    module = importlib.import_module("vllm.platforms.rocm" if rocm else "vllm.platforms.cuda")

    class Simulated(module.RocmPlatform if rocm else module.NonNvmlCudaPlatform):
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(gpu.major, gpu.minor))
        get_device_name = classmethod(lambda cls, device_id=0: gpu.name)
        get_device_total_memory = classmethod(lambda cls, device_id=0: gpu.total_memory)
        device_count = classmethod(lambda cls: 64)

    vllm.platforms._current_platform = Simulated()
    # These register a fake for each compiled op that they find, so they must find none.
    for name in ("vllm._custom_ops", "vllm._cpu_ops"):
        importlib.import_module(name)
    torch.ops._C = mock.MagicMock()
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.model_executor.models import registry
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    if not rocm:
        # Its size would come from FlashInfer.
        importlib.import_module("vllm.v1.attention.backends.flashinfer")._get_multi_ctas_kv_counter_buffer = mock.Mock()
    # Another process would not have the simulated device.
    registry._run_in_subprocess = lambda function: function()
    parser = make_arg_parser(FlexibleArgumentParser(exit_on_error=False))
    return lambda case: describe(parser) if case["argv"] is None else judge(parser, case)


def describe(parser):
    from vllm.model_executor.models.registry import _PREVIOUSLY_SUPPORTED_MODELS
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    return {
        "flags": {name: action.nargs for action in parser._actions for name in action.option_strings},
        "backends": list(AttentionBackendEnum.__members__),
        "architectures": sorted(_PREVIOUSLY_SUPPORTED_MODELS),
    }


def judge(parser, case):
    from vllm import _aiter_ops
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils import flashinfer
    from vllm.v1.attention import selector

    clear_caches(selector, flashinfer, _aiter_ops)
    _aiter_ops.rocm_aiter_ops.refresh_env_variables()
    arguments = parser.parse_args(case["argv"])
    arguments.model = arguments.model_tag
    config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
    with (
        set_current_vllm_config(config),
        mock.patch.object(flashinfer, "has_nvidia_artifactory", return_value=True),
        OnTheHost(),
    ):
        name = choose(config)
    # The worker makes this check.
    sys.modules["vllm.platforms"].current_platform.check_if_supports_dtype(config.model_config.dtype)
    return {"backends": {"prefill": name, "decode": name}}


def choose(config):
    """As the model's layers would ask. Of several kinds, the last sees all keys."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import get_attn_backend

    model, cache = config.model_config, config.cache_config
    heads, size = model.get_num_attention_heads(config.parallel_config), model.get_head_size()
    if model.use_mla:
        sparse = hasattr(model.hf_text_config, "index_topk")
        backend = get_attn_backend(size, model.dtype, cache.cache_dtype, True, use_sparse=sparse, num_heads=heads)
    else:
        sinks = {"sinks": torch.zeros(heads)} if model.architecture == "GptOssForCausalLM" else {}
        kv_heads = model.get_num_kv_heads(config.parallel_config)
        torch.set_default_dtype(model.dtype)
        try:
            for window in dict.fromkeys((model.get_sliding_window(), None)):
                options = {"cache_config": cache, "per_layer_sliding_window": window, "prefix": f"layers.{window or 0}"}
                backend = Attention(heads, size, 1.0, kv_heads, **options, **sinks).attn_backend
        finally:
            torch.set_default_dtype(torch.float32)
    path = ".".join(backend.full_cls_name())
    return next(each.name for each in AttentionBackendEnum if each.value == path)


if __name__ == "__main__":
    serve(start)
