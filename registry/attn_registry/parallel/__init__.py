"""One attention across several devices, on torch.distributed, with any backend. Every rank makes each call."""

from ._decode import decode_attention
from ._layout import shard, unshard
from ._module import Attention
from ._one_off import ring_attention, ulysses_attention

__all__ = ["Attention", "decode_attention", "ring_attention", "shard", "ulysses_attention", "unshard"]
