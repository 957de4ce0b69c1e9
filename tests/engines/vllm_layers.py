"""vLLM's real layers and builders, for what its engine does only on a GPU. test_engines.py runs this file."""

import logging
from importlib import metadata
from types import SimpleNamespace

import attn_vllm
import pytest
import torch
import vllm
from torch.overrides import TorchFunctionMode
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, CrossAttention
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import _ATTN_OVERRIDES, AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_interface import AttentionSpec

import attn_registry as ar
import checkpoints
from attn_registry import reference

HEADS, KV_HEADS, SIZE, PAGE, WIDTH = 4, 2, 64, 16, 4
CUSTOM = AttentionBackendEnum.CUSTOM


@pytest.fixture
def config(tmp_path):
    checkpoints.register_with_vllm(checkpoints.save("llama", tmp_path))
    arguments = vllm.EngineArgs(str(tmp_path), attention_backend="CUSTOM", dtype="float32", skip_tokenizer_init=True)
    with set_current_vllm_config(made := arguments.create_engine_config()):
        yield made


class Rig:
    """One layer with its builder, and a cache whose heads come before the tokens of a block."""

    def __init__(self, config, kind=Attention, **options):
        self.config = config
        sizes = {"num_kv_heads": KV_HEADS, "cache_config": config.cache_config}
        self.layer = layer = kind(HEADS, SIZE, SIZE**-0.5, prefix="layer", **sizes, **options)
        layer.kv_cache = torch.zeros(
            1 + 4 * WIDTH, KV_HEADS, PAGE, SIZE + layer.head_size_v, dtype=layer.kv_cache_torch_dtype
        )
        self.table = 1 + torch.randperm(4 * WIDTH, dtype=torch.int32).view(4, WIDTH)
        self.keys, self.values = (torch.randn(4, WIDTH * PAGE, KV_HEADS, size) for size in (SIZE, layer.head_size_v))

    def builder(self):
        sizes = {"num_kv_heads": KV_HEADS, "head_size": SIZE, "head_size_v": self.layer.head_size_v}
        spec = AttentionSpec(block_size=PAGE, **sizes, dtype=self.layer.kv_cache.dtype)
        return self.layer.get_attn_backend().get_builder_cls()(spec, ["layer"], self.config, torch.device("cpu"))

    def batch(self, q_lens, kv_lens, tokens=None, **fields):
        offsets, lengths = torch.tensor([0, *q_lens]).cumsum(0).int(), torch.tensor(kv_lens).int()
        new = [(row, at) for row, end in enumerate(kv_lens) for at in range(end - q_lens[row], end)]
        tokens = tokens or len(new)
        self.new = tuple(zip(*new, *[(0, 0)] * (tokens - len(new)), strict=True))
        slots = [self.table[row, at // PAGE] * PAGE + at % PAGE for row, at in new] + [-1] * (tokens - len(new))
        fields = {"seq_lens_cpu_upper_bound": lengths.clone()} | fields
        sizes = (len(q_lens), tokens, max(q_lens), max(kv_lens))
        table = self.table[: len(q_lens)]
        return CommonAttentionMetadata(
            offsets, offsets.clone(), lengths, *sizes, table, torch.tensor(slots).long(), **fields
        )

    def check(self, built, batch, new=None, **options):
        q = torch.randn(batch.num_actual_tokens, HEADS, SIZE)
        with set_forward_context({"layer": built}, self.config, slot_mapping={"layer": batch.slot_mapping}):
            out = self.layer(q, *new or (self.keys[self.new], self.values[self.new])).unflatten(1, (HEADS, -1))
        offsets = batch.query_start_loc.tolist()
        for row, end in enumerate(batch.seq_lens.tolist()):
            rows = slice(offsets[row], offsets[row + 1])
            tensors = (q[None, rows], self.keys[None, row, :end], self.values[None, row, :end])
            expected, _ = reference.attention(*tensors, **{"causal": True} | options)
            torch.testing.assert_close(out[rows], expected[0].float(), atol=1e-5, rtol=1e-4)

    def step(self, builder, *lengths, **options):
        batch = self.batch(*lengths)
        self.check(builder.build(0, batch), batch, **options)


class Unread(TorchFunctionMode):
    """Fails if a tensor's values are brought to the host, which on a GPU would wait for it."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        assert function.__name__ not in ("item", "tolist", "cpu", "numpy", "__int__", "__bool__", "__index__")
        return function(*arguments, **options or {})


@pytest.mark.parametrize("width", [1, 3])
def test_padded_replays_under_speculation_use_the_devices_lengths_unread(config, width):
    rig = Rig(config, per_layer_sliding_window=10)
    config.speculative_config, config.compilation_config.cudagraph_mode = SimpleNamespace(), CUDAGraphMode.FULL
    builder = rig.builder()
    captured = builder.build_for_cudagraph_capture(rig.batch([width] * 4, [width] * 4))
    rig.step(builder, [20, 31, 5], [20, 31, 5], window=(9, 0))
    for size, done in ((3, 0), (2, width)):
        padding = [0] * (4 - size)
        kv_lens = [each + done + width for each in (20, 31, 5)][:size] + padding
        batch = rig.batch([width] * size + padding, kv_lens, 4 * width, seq_lens_cpu_upper_bound=torch.full((4,), 60))
        with Unread():
            builder.build(0, batch)
        rig.check(captured, batch, window=(9, 0))


@pytest.mark.parametrize("speculative", [None, SimpleNamespace()])
@pytest.mark.parametrize("platform", ["a100", "h100", "b200", "rtx5090", "mi300x"])
def test_each_card_has_a_backend_for_the_specs_of_a_server_with_graphs(config, platform, speculative):
    rig = Rig(config)
    config.speculative_config, config.compilation_config.cudagraph_mode = speculative, CUDAGraphMode.FULL_AND_PIECEWISE
    builder = rig.builder()
    for batch in (rig.batch([1], [1]), rig.batch([2], [2])):
        ((attn, _),) = builder.build(0, batch).plans.values()
        choice = ar.select(attn.spec.replace(dtype="bfloat16"), platform=platform)
        assert choice.backend != "torch_sdpa"
        assert not speculative or "host_lengths" not in [note.code for note in choice.notes]


def test_on_a_gpu_vllms_own_kernel_writes_the_cache(config, monkeypatch):
    rig = Rig(config)
    builder = rig.builder()
    monkeypatch.setattr("attn_vllm.impl.current_platform", SimpleNamespace(is_cuda_alike=lambda: True))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(ar, "write_cache", None)
    rig.step(builder, [18, 2], [18, 2])


def test_values_of_another_size_and_a_step_without_causality(config):
    rig = Rig(config, head_size_v=32, per_layer_sliding_window=4)
    batch = rig.batch([18, 2], [18, 2], causal=False)
    rig.check(rig.builder().build(0, batch), batch, causal=False, window=(3, 3))


def test_fp8_scales_for_each_head(config):
    config.cache_config.cache_dtype = "fp8"
    rig = Rig(config)
    rig.layer._k_scale, rig.layer._v_scale = scales = torch.tensor([[0.5, 0.125], [2.0, 0.25]])
    for stored, scale in zip((rig.keys, rig.values), scales[..., None], strict=True):
        stored.copy_((stored / scale).to(torch.float8_e4m3fn).float() * scale)
    rig.step(rig.builder(), [18, 2], [18, 2])


def test_cross_attention(config):
    rig, encoded = Rig(config, CrossAttention), torch.tensor([30, 7]).int()
    builder = rig.builder()
    rig.batch(encoded.tolist(), encoded.tolist())
    first = rig.keys[rig.new], rig.values[rig.new]
    for q_lens, kv_lens, new in (([3, 9], [3, 9], first), ([1, 1], [4, 10], (None, None))):
        batch = rig.batch(q_lens, kv_lens, encoder_seq_lens=encoded, encoder_seq_lens_cpu=encoded.numpy())
        rig.check(builder.build(0, batch), batch.replace(seq_lens=encoded), new, causal=False)


def test_an_argument_that_is_not_used_is_refused(config):
    with pytest.raises(ar.AttentionError, match="passes its attention dual_chunk_attention_config, which"):
        Rig(config, dual_chunk_attention_config={"chunk_size": 8})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"use_mla": True, "use_sparse": True}, "sparse"),
        ({"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype"),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True, "use_mla": True}, "PCP"),
        ({"use_batch_invariant": True}, "batch invariance"),
        ({"use_rswa": True}, "R-SWA"),
    ],
)
def test_what_the_adapter_lacks_is_refused(config, change, reason):
    asked = AttentionSelectorConfig(64, torch.float32, "auto", 16)._replace(**change)
    with pytest.raises(ValueError, match=f"cannot serve this configuration: {reason} not supported\\.$"):
        current_platform.get_attn_backend_cls(CUSTOM, asked)


def test_unasked_vllm_keeps_its_own_backend(config):
    asked = AttentionSelectorConfig(64, torch.float32, "auto", None)
    assert current_platform.get_attn_backend_cls(None, asked) == AttentionBackendEnum.CPU_ATTN.get_path()


def test_another_packages_slot_and_platform_are_left_alone(monkeypatch):
    monkeypatch.setitem(_ATTN_OVERRIDES, CUSTOM, "other.Backend")
    attn_vllm.register()
    assert CUSTOM.get_path() == "other.Backend"
    monkeypatch.setattr(metadata, "entry_points", lambda group: ["ours", "theirs"])
    assert attn_vllm.cpu_platform() is None


@pytest.mark.parametrize(("version", "count"), [("0.35.1+cpu", 0), ("0.36.0", 1)])
def test_an_untested_version_gets_one_warning(monkeypatch, version, count):
    records = []
    monkeypatch.setattr(logging.getLogger("vllm.attn_registry"), "filters", [records.append])
    monkeypatch.setattr(metadata, "version", lambda name: version)
    attn_vllm.__getattr__.cache_clear()
    assert attn_vllm.Backend is attn_vllm.Backend
    assert [(each.levelname, version in each.getMessage()) for each in records] == [("WARNING", True)] * count
