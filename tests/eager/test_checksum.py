"""A checksum changes with any byte of its tensor, on the CPU and on a GPU."""

import pytest
import torch

from graphswitch.models import checksum


def variants_of(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    bits, variants = weight.view(torch.int16).view(-1), [weight.clone()]
    for place in {0, len(bits) // 2, len(bits) - 1}:
        for bit in (1, 1 << 7, -(1 << 15)):
            bits[place] ^= bit
            variants.append(weight.clone())
            bits[place] ^= bit
    if len(shape) > 1:
        signs = weight.clone()
        signs.view(-1)[[3, 7]] *= -1
        variants += [signs, weight.flip(0), weight.view(-1).roll(2048).view(shape)]
    return variants


def check(checksums, variants):
    sums = checksums(variants)
    assert len(set(sums)) == len(variants)
    assert checksums([variants[0], variants[0].t()]) == sums[:1] * 2


@pytest.mark.parametrize("shape", [(1,), (3, 700), (1100, 1030)], ids=str)
def test_it_sees_any_bit_two_signs_and_a_swap(shape):
    check(checksum.checksums, variants_of(shape))


@pytest.fixture
def on_gpu(cuda):
    from graphswitch.eager.triton import checksum

    return checksum.checksums


@pytest.mark.parametrize("shape", [(1,), (3, 700), (70, 1030)], ids=str)
def test_so_does_a_gpus(cuda, on_gpu, shape):
    check(on_gpu, [each.to(cuda.device) for each in variants_of(shape)])


def test_a_gpu_reads_a_tensors_own_bytes_wherever_they_lie(cuda, on_gpu):
    size = 2**17 + 5
    data = torch.randint(256, (size,), dtype=torch.uint8, device=cuda.device)
    placed = [torch.cat([data.new_full((gap,), gap), data, data[gap:]])[gap : gap + size] for gap in (0, 1, 2, 16)]
    whole, empty, *others = on_gpu([data, data[:0], *placed])
    assert (others, empty) == ([whole] * 4, 0)
