"""A small GPT and its generate function, in plain PyTorch, run in every mode. Only the decorator is graphswitch's.

The weights are random, so the tokens mean nothing. The point is that every mode gives the same ones.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

import graphswitch as gs

CONTEXT, HEAD_DIM = 512, 64
Past = tuple[Tensor, Tensor]  # a layer's keys and values, [rows, heads, tokens, head_dim]


class Block(nn.Module):
    def __init__(self, width: int, grows: bool) -> None:
        super().__init__()
        self.grows = grows
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, start: int, past: Past) -> tuple[Tensor, Past]:
        rows, count, width = x.shape
        q, k, v = self.qkv(self.norm1(x)).view(rows, count, 3, -1, HEAD_DIM).permute(2, 0, 3, 1, 4)
        keys, values = past
        if self.grows:
            k = torch.cat([keys, k], dim=2)
            v = torch.cat([values, v], dim=2)
            past = k, v
        else:
            keys[:, :, start : start + count] = k
            values[:, :, start : start + count] = v
            k, v = keys[:, :, : start + count], values[:, :, : start + count]
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=count > 1)
        x = x + self.out(y.transpose(1, 2).reshape(rows, count, width))
        return x + self.mlp(self.norm2(x)), past


class Gpt(nn.Module):
    """Its cache either `grows` at each step, or has room for the whole context and is written in place."""

    def __init__(self, layers: int = 2, width: int = 128, vocab: int = 256, grows: bool = False) -> None:
        super().__init__()
        self.cache_shape = 1, width // HEAD_DIM, 0 if grows else CONTEXT, HEAD_DIM
        self.tokens = nn.Embedding(vocab, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(Block(width, grows) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab, bias=False)

    def forward(self, ids: Tensor, start: int, cache: list[Past]) -> tuple[Tensor, list[Past]]:
        x = self.tokens(ids) + self.positions(torch.arange(start, start + ids.shape[1], device=ids.device))
        kept = []
        for block, past in zip(self.blocks, cache, strict=True):
            x, past = block(x, start, past)
            kept.append(past)
        return self.head(self.norm(x[:, -1])), kept


@gs.inference
@torch.no_grad()
def generate(model: Gpt, prompt: list[int], new_tokens: int) -> list[int]:
    like = model.head.weight
    ids = torch.tensor([prompt], device=like.device)
    start, new = 0, []
    cache = [(like.new_zeros(model.cache_shape), like.new_zeros(model.cache_shape)) for _ in model.blocks]
    for _ in range(new_tokens):
        logits, cache = model(ids, start, cache)
        start += ids.shape[1]
        ids = logits.argmax(-1, keepdim=True)
        new.append(int(ids))
    return new


def main() -> None:
    torch.manual_seed(0)
    model = Gpt().eval()
    for mode in ("stock", "eager", "replay", "graph"):
        with gs.mode(mode, strict=True) as scope:
            print(generate(model, [1, 2, 3], 12), repr(scope.report))


if __name__ == "__main__":
    main()
