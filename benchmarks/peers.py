"""Causal attention by compiled FlexAttention and by ONNX Runtime's GroupQueryAttention, each in its own layout."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


class Problem(NamedTuple):
    """Sequences padded on the right, as (batch, length, heads, size). Each has one query, or one for each key."""

    q: Tensor
    k: Tensor
    v: Tensor
    lengths: list[int]
    #: Keys that a query sees, its own included.
    window: int | None = None
    softcap: float | None = None

    @property
    def real_queries(self) -> Tensor:
        return (torch.arange(self.q.shape[1]) < torch.tensor(self.lengths)[:, None]).to(self.q.device)


class Peer(NamedTuple):
    run: Callable[[], Any]
    #: From the result of `run` to the real queries' outputs, as (tokens, heads, size). It is not timed.
    outputs: Callable[[Any], Tensor]


def flex(problem: Problem) -> Peer:
    q, k, v, lengths, window, softcap = problem
    ends = torch.tensor(lengths, device=q.device)
    decode, ragged = q.shape[1] == 1, len(set(lengths)) > 1
    if ragged and not decode:
        q, k, v = (each[problem.real_queries][None] for each in (q, k, v))
    sequence = torch.repeat_interleave(ends)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if decode:
            return key < ends[batch]
        seen = key <= query
        if ragged:
            seen = seen & (sequence[query] == sequence[key])
        return seen & (query - key < window) if window else seen

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap)

    blocks = (
        create_block_mask(visible, len(q), None, q.shape[1], k.shape[1], q.device) if ragged or not decode else None
    )
    tensors = [each.transpose(1, 2).contiguous() for each in (q, k, v)]
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return Peer(
        lambda: compiled(*tensors, capped if softcap else None, blocks, enable_gqa=q.shape[2] != k.shape[2]),
        lambda out: out.transpose(1, 2).flatten(0, 1),
    )


def onnx_runtime(problem: Problem) -> Peer | None:
    """None off the CPU, or without the packages. It also writes the new keys to its cache, in place."""
    q, k, v, lengths, window, softcap = problem
    if not (q.is_cpu and find_spec("onnx") and find_spec("onnxruntime")):
        return None
    import onnxruntime

    ends = torch.tensor(lengths, dtype=torch.int32)
    new = [each[range(len(q)), ends - 1][:, None] if q.shape[1] == 1 else each for each in (k, v)]
    inputs = [each.flatten(2) for each in (q, *new)] + [each.transpose(1, 2) for each in (k, v)]
    inputs += [ends - 1, ends.max()[None]]
    names = ["q", "k", "v", "past_k", "past_v", "last_keys", "longest"]
    arrays = {name: each.contiguous().numpy().copy() for name, each in zip(names, inputs, strict=True)}
    sizes = {"num_heads": q.shape[2], "kv_num_heads": k.shape[2]}
    model = _model(arrays, **sizes, local_window_size=window or -1, softcap=softcap or 0.0)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise its threads would spin on into the next rival's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
    binding, out = session.io_binding(), torch.empty(inputs[0].shape)
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output("out", onnxruntime.OrtValue.ortvalue_from_numpy(out.numpy()))
    for name in "kv":
        binding.bind_ortvalue_output(f"present_{name}", values[f"past_{name}"])

    def run() -> object:
        session.run_with_iobinding(binding)
        return values  # The binding does not keep the arrays alive.

    return Peer(run, lambda _: out.view(q.shape)[problem.real_queries])


def _model(arrays: dict[str, Any], **attributes: float) -> bytes:
    from onnx import TensorProto, helper

    results = ["out", "present_k", "present_v"]
    node = helper.make_node("GroupQueryAttention", list(arrays), results, domain="com.microsoft", **attributes)
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    ]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results]
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "attention", inputs, outputs)
    return helper.make_model(graph, opset_imports=versions, ir_version=10).SerializeToString()
