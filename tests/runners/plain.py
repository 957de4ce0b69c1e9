"""Models of plain torch, written as their kinds are in the wild."""

import torch
from torch import nn
from torch.nn import functional as F


class CausalSelfAttention(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.n_head, self.n_embd, self.dropout = heads, width, dropout
        self.flash = hasattr(F, "scaled_dot_product_attention")

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = (each.view(batch, length, self.n_head, -1).transpose(1, 2) for each in self.c_attn(x).split(width, 2))
        if self.flash:
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout * self.training, is_causal=True)
        else:
            future = torch.ones(length, length, dtype=torch.bool).triu(1)
            y = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, -torch.inf).softmax(-1) @ v
        return self.c_proj(y.transpose(1, 2).contiguous().view(batch, length, width))


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = CausalSelfAttention(width, heads, dropout)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    """In the style of nanoGPT."""

    def __init__(self, width=32, heads=4, layers=2, context=16, dropout=0.0):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(65, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.lm_head = nn.Linear(width, 65)

    def forward(self, tokens):
        return self.lm_head(self.blocks(self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]))


def transformer_inputs(lengths, target_length, width, batch_first=True):
    """For `nn.Transformer`: a source that is padded on the right, and a causal target."""
    source, target = (torch.randn(len(lengths), each, width) for each in (max(lengths), target_length))
    padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
    given = (
        {"src": source, "tgt": target}
        if batch_first
        else {"src": source.transpose(0, 1), "tgt": target.transpose(0, 1)}
    )
    given["tgt_mask"] = nn.Transformer.generate_square_subsequent_mask(target_length)
    return given | dict.fromkeys(
        ("src_key_padding_mask", "memory_key_padding_mask"), padding if padding.any() else None
    )
