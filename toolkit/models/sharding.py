"""One rank's shard of a decoder, as views of its weights.

A rank has some heads, some of the inner width of every MLP and expert, and some of the vocabulary. What reads the
residual stream is cut by outputs, and what adds to it by inputs, so that each half of a layer ends in one sum.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from graphswitch.ops import Dense, LowRank
from graphswitch.ops.quantised import GROUP
from graphswitch.ops.runtime.integers import ceil_div

from .parts import Attention, Decoder, LatentAttention, Layer, Linear, Mixture, Mlp, VocabShard
from .unsupported import Unsupported


class Place(NamedTuple):
    """A rank's place in its tensor-parallel group."""

    rank: int
    ranks: int
    group: int

    def bounds(self, size: int, what: str, unit: int = 1) -> tuple[int, ...]:
        """Where each rank's shard begins, and the end. Shards are whole units, unless that makes them too unequal."""
        if size < self.ranks:
            raise Unsupported(f"it has {size} {what} to split over {self.ranks} ranks; use a smaller tensor_parallel")
        if size % (unit * self.ranks) and size < 8 * unit * self.ranks:
            unit = 1
        units = ceil_div(size, unit)
        return tuple(min(units * rank // self.ranks * unit, size) for rank in range(self.ranks + 1))

    def shard(self, size: int, what: str, unit: int = 1) -> range:
        return range(*self.bounds(size, what, unit)[self.rank : self.rank + 2])


def sharded(decoder: Decoder, place: Place) -> Decoder:
    """The decoder must not be quantised yet. Raises Unsupported if it cannot be split that far."""
    table, head, cache = decoder.embedding.table, decoder.head.linear, decoder.cache
    assert isinstance(table, Tensor)
    if _outputs(head) != decoder.vocab:
        raise Unsupported(f"it embeds {decoder.vocab:,} tokens but scores {_outputs(head):,}")
    vocab = VocabShard(place.group, place.rank, place.bounds(decoder.vocab, "tokens", GROUP))
    layers = tuple(_layer(layer, decoder, place) for layer in decoder.layers)
    if not cache.latent:
        cache = cache._replace(kv_heads=len(_kv_heads(cache.kv_heads, place)))
    return decoder._replace(
        embedding=decoder.embedding._replace(table=table[vocab.start : vocab.end], share=vocab),
        layers=layers,
        head=decoder.head._replace(linear=by_outputs(head, range(vocab.start, vocab.end)), share=vocab),
        cache=cache,
    )


def _layer(layer: Layer, decoder: Decoder, place: Place) -> Layer:
    attention, mlp = layer.attention, layer.mlp
    refusal = "its kind of layer cannot be split over ranks yet; use tensor_parallel=1"
    if not isinstance(attention, Attention | LatentAttention) or not isinstance(mlp, Mlp | Mixture):
        raise Unsupported(refusal)
    if isinstance(attention, Attention):
        extras = attention.head_gate, attention.wide_norms, attention.sinks, layer.scalar
        if attention.is_gated or any(each is not None for each in extras):
            raise Unsupported(refusal)
        attention = _attention(attention, decoder.cache.kv_heads, decoder.cache.head_dim, place)
    else:
        attention = _latent(attention, place)
    mlp = _mlp(mlp, place) if isinstance(mlp, Mlp) else _mixture(mlp, place)
    return layer._replace(attention=attention, mlp=mlp, group=place.group)


def _kv_heads(count: int, place: Place) -> range:
    """This rank's KV heads. With more ranks than heads, neighbouring ranks each have a copy of one."""
    first = count * place.rank // place.ranks
    return place.shard(count, "KV heads") if count >= place.ranks else range(first, first + 1)


def _attention(a: Attention, kv_heads: int, head_dim: int, place: Place) -> Attention:
    heads = _outputs(a.qkv) // head_dim - 2 * kv_heads
    place.bounds(heads, "attention heads")  # only to refuse too few
    kv, queries_per_kv = _kv_heads(kv_heads, place), heads // kv_heads
    q = _scaled(kv, queries_per_kv)
    if kv_heads < place.ranks:  # those that have the same KV head split its queries
        mates = [rank for rank in range(place.ranks) if _kv_heads(kv_heads, place._replace(rank=rank)) == kv]
        among_mates = Place(rank=mates.index(place.rank), ranks=len(mates), group=place.group)
        q = _shifted(among_mates.shard(queries_per_kv, "heads"), q.start)
    if a.alternating:
        own_heads = [q, _shifted(_scaled(kv, 2), heads)]
    else:
        own_heads = [q, _shifted(kv, heads), _shifted(kv, heads + kv_heads)]
    qkv = by_outputs(a.qkv, *(_scaled(span, head_dim) for span in own_heads))
    return a._replace(qkv=qkv, out=_by_inputs(a.out, _scaled(q, head_dim), place))


def _latent(a: LatentAttention, place: Place) -> LatentAttention:
    """Every head reads the whole latent, so each rank computes it and caches it."""
    heads, value_dim, _ = a.out_of_latent.matrix.shape
    own = place.shard(heads, "attention heads")
    return a._replace(
        q=by_outputs(a.q, _scaled(own, _outputs(a.q) // heads)),
        into_latent=Dense(a.into_latent.matrix[own.start : own.stop]),
        out_of_latent=Dense(a.out_of_latent.matrix[own.start : own.stop]),
        out=_by_inputs(a.out, _scaled(own, value_dim), place),
    )


def _mlp(mlp: Mlp, place: Place) -> Mlp:
    inner = mlp.down.weights[0].matrix.shape[1]
    own = place.shard(inner, "inner dims in an MLP", GROUP)
    up = by_outputs(mlp.up, own, _shifted(own, inner)) if mlp.gated else by_outputs(mlp.up, own)
    return mlp._replace(up=up, down=_by_inputs(mlp.down, own, place))


def _mixture(m: Mixture, place: Place) -> Mixture:
    """Every rank has a part of every expert, so that each has the same work wherever the tokens are routed."""
    inner = m.down[0].matrix.shape[2]
    own = place.shard(inner, "inner dims in an expert", GROUP)
    spans = [own, _shifted(own, inner)] if m.parts == 1 else [own]  # a fused stack has the gate and then the up
    return m._replace(
        up=tuple(_rows(stack, span) for span in spans for stack in m.up),
        down=tuple(_columns(stack, own, place) for stack in m.down),
        shared=None if m.shared is None else _mlp(m.shared, place),
        parts=2,
    )


def _scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def _shifted(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)


def _outputs(linear: Linear) -> int:
    return sum(len(weight.matrix) for weight in linear.weights)


def by_outputs(linear: Linear, *spans: range) -> Linear:
    """The spans count through all of its weights, so fused and separate ones are cut alike."""

    def parts(span: range) -> Iterator[Dense]:
        for weight in linear.weights:
            if overlap := range(max(span.start, 0), min(span.stop, len(weight.matrix))):
                yield _rows(weight, overlap)
            span = _shifted(span, -len(weight.matrix))

    def adapters() -> Iterator[LowRank]:
        for span, start in zip(spans, accumulate(map(len, spans), initial=0), strict=False):
            for each in linear.adapters:
                first, end = max(span.start, each.column), min(span.stop, each.column + len(each.up))
                if first < end:
                    yield each._replace(
                        up=each.up[first - each.column : end - each.column], column=start + first - span.start
                    )

    return Linear(tuple(part for span in spans for part in parts(span)), tuple(adapters()))


def _by_inputs(linear: Linear, span: range, place: Place) -> Linear:
    adapters = (each._replace(down=each.down[:, span.start : span.stop]) for each in linear.adapters)
    return Linear(tuple(_columns(weight, span, place) for weight in linear.weights), tuple(adapters))


def _rows(weight: Dense, span: range) -> Dense:
    rows = slice(span.start, span.stop)
    return Dense(weight.matrix[..., rows, :], None if weight.bias is None else weight.bias[..., rows])


def _columns(weight: Dense, span: range, place: Place) -> Dense:
    """The ranks' results are added, so only one of them has the bias."""
    return Dense(weight.matrix[..., span.start : span.stop], None if place.rank else weight.bias)
