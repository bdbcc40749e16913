"""A GPT in plain PyTorch, with its cache and its position kept in each of the ways that people write them."""

import torch
from torch import nn
from torch.nn import functional

VOCAB, WIDTH, HEADS, CONTEXT = 50, 32, 2, 48
STYLES = ("sliced", "grown", "indexed", "counted", "uncached")


class Cache:
    """An object of the user's own, which a call changes."""

    def __init__(self):
        self.layers = {}

    def extend(self, layer, k, v):
        if layer in self.layers:
            k, v = (torch.cat(pair, dim=2) for pair in zip(self.layers[layer], (k, v), strict=True))
        self.layers[layer] = k, v
        return k, v


class Block(nn.Module):
    def __init__(self, style, index, rows):
        super().__init__()
        self.style, self.index = style, index
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH, eps=1e-6)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.keys, self.values = (nn.Buffer(torch.zeros(rows, HEADS, CONTEXT, WIDTH // HEADS)) for _ in range(2))
        self.seen = nn.Buffer(torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).tril())

    def forward(self, x, start, cache):
        rows, count, _ = x.shape
        q, k, v = (each.view(rows, count, HEADS, -1).transpose(1, 2) for each in self.qkv(self.norm1(x)).chunk(3, -1))
        if self.style == "indexed":  # `start` is a tensor of positions
            self.keys[:, :, start], self.values[:, :, start] = k, v
            y = functional.scaled_dot_product_attention(q, self.keys, self.values, self.seen[start])
        elif self.style == "counted":
            self.keys[:, :, start : start + count], self.values[:, :, start : start + count] = k, v
            scores = q @ self.keys[:, :, : start + count].mT / 4
            scores = scores.masked_fill(~self.seen[start : start + count, : start + count], -torch.inf)
            y = scores.softmax(-1) @ self.values[:, :, : start + count]
        else:
            if self.style == "sliced":
                mine = cache[self.index]
                mine[0, :, :, start : start + count], mine[1, :, :, start : start + count] = k, v
                k, v = mine[:, :, :, : start + count]
            elif self.style == "grown":
                k, v = cache.extend(self.index, k, v)
            y = functional.scaled_dot_product_attention(q, k, v, is_causal=count > 1)
        x = x + self.out(y.transpose(1, 2).reshape(rows, count, WIDTH))
        gate, up = self.up(self.norm2(x)).chunk(2, -1)
        x += self.down(functional.silu(gate) * torch.tanh(up))
        return x


class Gpt(nn.Module):
    def __init__(self, style, rows=1, layers=2):
        super().__init__()
        torch.manual_seed(0)
        self.style, self.rows, self.position = style, rows, 0
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block(style, index, rows) for index in range(layers))
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids, start=0, cache=None):
        if self.style == "counted":
            start, self.position = self.position, self.position + ids.shape[1]
        places = start if self.style == "indexed" else torch.arange(start, start + ids.shape[1], device=ids.device)
        x = self.tokens(ids) + self.positions(places)
        for block in self.blocks:
            x = block(x, start, cache)
        return self.head(x[:, -1])


@torch.no_grad()
def generate(model, prompt=4, tokens=8):
    """The logits of each step."""
    device, rows = model.head.weight.device, model.rows
    ids = (torch.arange(rows * prompt, device=device) % VOCAB).view(rows, prompt)
    start, steps, model.position = 0, [], 0
    cache = Cache()
    if model.style != "grown":
        cache = torch.zeros(len(model.blocks), 2, rows, HEADS, CONTEXT, WIDTH // HEADS).to(model.head.weight)
    for _ in range(tokens):
        end = start + ids.shape[1]
        steps.append(model(ids, torch.arange(start, end, device=device) if model.style == "indexed" else start, cache))
        new = steps[-1].argmax(-1, keepdim=True)
        ids, start = (torch.cat([ids, new], 1), 0) if model.style == "uncached" else (new, end)
    return torch.stack(steps)
