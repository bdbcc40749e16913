"""Whichever number or flag of a module or of the config is changed after loading, the answer is stock's."""

import contextlib
import copy

import pytest
import tiny
import torch
from sweeps import mostly_long

import graphswitch as gs


def others(value):
    if isinstance(value, list) and value and len(set(map(repr, value))) > 1:
        return [value[::-1]]
    return {bool: lambda: [not value], int: lambda: [value + 1, value // 2], float: lambda: [value * 3 + 0.01]}.get(
        type(value), lambda: [3] if value is None else []
    )()


def changes(model):
    """Each as the module's name, or None for the config, an attribute, and its new value."""
    holders = [(None, model.config), *((name, m) for name, m in model.named_modules() if ".0" not in name)]
    for place, holder in holders:
        for name, value in vars(holder).items():
            yield from ((place, name, other) for other in others(value) if not name.startswith("_"))


def logits(model, mode):
    torch.manual_seed(0)
    options = {"output_logits": True, "return_dict_in_generate": True} | tiny.forcing(torch.tensor([[5, 6, 7]] * 2))
    with gs.mode(mode) as scope:
        return torch.stack(model.generate(**tiny.prompts(9, 4), **options).logits), scope.report


@pytest.mark.parametrize("name", mostly_long(["Llama", "GPT2", *tiny.ARCHITECTURES], "Qwen3Moe"))
def test_a_changed_setting_gives_stock_s_logits(name):
    original, wrong, on_decoder = tiny.gpt2() if name == "GPT2" else tiny.model(name), [], 0
    for place, attribute, value in changes(original):
        model, expected = copy.deepcopy(original), None
        vars(model.config if place is None else model.get_submodule(place))[attribute] = value
        with contextlib.suppress(Exception):
            expected, _ = logits(model, "stock")
        if expected is not None:
            try:
                ours, report = logits(model, "eager")
                torch.testing.assert_close(ours, expected, rtol=1e-4, atol=2e-4, equal_nan=True)
                on_decoder += "decoder" in report.ways
            except Exception as error:
                wrong.append((place, attribute, value, repr(error)[:80]))
    assert not wrong, "\n".join(map(str, wrong))
    assert on_decoder > 20
