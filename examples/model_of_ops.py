"""A small Llama-like model and its generate function, in plain torch and `gs.ops`, run in every mode.

The weights are random, so the tokens mean nothing. The point is that every mode gives the same ones.
"""

import torch
from torch import Tensor, nn

import graphswitch as gs
from graphswitch import ops

VOCAB = 256
HIDDEN = 128
HEADS = 4
HEAD_DIM = 32
CONTEXT = 128
BLOCK_SIZE = 32
BLOCKS = CONTEXT // BLOCK_SIZE
EPS = 1e-6


def project(x: Tensor, layer: nn.Linear) -> Tensor:
    return ops.linear(x, [ops.Dense(layer.weight, layer.bias)])


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.Parameter(torch.ones(HIDDEN))
        self.mlp_norm = nn.Parameter(torch.ones(HIDDEN))
        self.qkv = nn.Linear(HIDDEN, 3 * HEADS * HEAD_DIM)
        self.out = nn.Linear(HEADS * HEAD_DIM, HIDDEN)
        self.gate_up = nn.Linear(HIDDEN, 4 * HIDDEN)
        self.down = nn.Linear(2 * HIDDEN, HIDDEN)
        self.keys = nn.Buffer(torch.zeros(BLOCKS, HEADS, HEAD_DIM, BLOCK_SIZE))
        self.values = nn.Buffer(torch.zeros(BLOCKS, HEADS, BLOCK_SIZE, HEAD_DIM))
        self.block_table = nn.Buffer(torch.arange(BLOCKS)[None])  # blocks in order, so a token's slot is its position

    def forward(
        self, x: Tensor, residual: Tensor, positions: Tensor, angles: Tensor, starts: Tensor, length: Tensor
    ) -> Tensor:
        x = ops.rms_norm(x, self.attention_norm, EPS, residual)  # adds x into the residual first
        q = ops.rope_cache_write(project(x, self.qkv), positions, self.keys, self.values, angles)
        x = ops.paged_attention(q, self.keys, self.values, self.block_table, starts, length, HEAD_DIM**-0.5)
        x = ops.rms_norm(project(x, self.out), self.mlp_norm, EPS, residual)
        return project(ops.gated_activation(project(x, self.gate_up), "silu"), self.down)


class Model(nn.Module):
    def __init__(self, layers: int = 2) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(VOCAB, HIDDEN) * 0.1)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.norm = nn.Parameter(torch.ones(HIDDEN))
        self.head = nn.Linear(HIDDEN, VOCAB)
        self.inv_freq = nn.Buffer(10_000 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM))

    @gs.capture  # without it, each op switches on its own
    def forward(self, token_ids: Tensor, positions: Tensor, residual: Tensor, starts: Tensor, length: Tensor) -> Tensor:
        """The last token's logits. Whatever changes from step to step comes in as a tensor."""
        x = ops.embedding(token_ids, self.table)
        angles = ops.rope_angles(positions, self.inv_freq)
        for layer in self.layers:
            x = layer(x, residual, positions, angles, starts, length)
        return project(ops.last_tokens(ops.rms_norm(x, self.norm, EPS, residual), starts), self.head)


@gs.inference
@torch.no_grad()
def generate(model: Model, prompt: list[int], new_tokens: int) -> list[int]:
    tokens, computed = list(prompt), 0
    for _ in range(new_tokens):
        count = len(tokens) - computed
        logits = model(
            token_ids=torch.tensor(tokens[computed:]),
            positions=torch.arange(computed, len(tokens)),
            residual=torch.zeros(count, HIDDEN),
            starts=torch.tensor([0, count]),
            length=torch.tensor([len(tokens)]),
        )
        computed = len(tokens)
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


def main() -> None:
    torch.manual_seed(0)
    model = Model()
    for mode in ("eager", "replay", "graph", "reference", "stock"):
        with gs.mode(mode, strict=True) as scope:
            print(generate(model, [1, 2, 3], 12), repr(scope.report))


if __name__ == "__main__":
    main()
