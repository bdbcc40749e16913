"""Whichever setting of a module or of the config is changed, and whichever argument is given, the answer is stock's."""

import contextlib
import copy
import inspect
import itertools

import pytest
import tiny
import torch
import transformers as hf
from sweeps import mostly_long
from torch.utils._pytree import tree_leaves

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


VALUES = False, True, 0, 2, 0.5, 1.5, [5, 9], [[5, 9]]


def disagreements(call, names):
    """The arguments under which stock gives a result and we give another. Also how many ran on the decoder."""
    wrong, on_decoder = [], 0
    for name, value in itertools.product(names, VALUES):
        expected = None
        with contextlib.suppress(Exception):
            torch.manual_seed(0)
            expected = call(**{name: value})
        if expected is not None:
            try:
                torch.manual_seed(0)
                with gs.mode("eager") as scope:
                    torch.testing.assert_close(call(**{name: value}), expected, rtol=1e-4, atol=2e-4, equal_nan=True)
                on_decoder += "decoder" in scope.report.ways
            except Exception as error:
                wrong.append((name, value, repr(error)[:80]))
    return wrong, on_decoder


@pytest.mark.filterwarnings("ignore")
def test_any_argument_of_forward_gives_stock_s_result(model):
    @torch.no_grad()
    def call(**given):
        output = model(ids, **given)
        return [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]

    ids = tiny.prompts(6)["input_ids"]
    names = {*inspect.signature(model.forward).parameters, *hf.utils.TransformersKwargs.__annotations__}
    wrong, on_decoder = disagreements(call, sorted(names | {"is_causal", "scaling", "return_dict", "unheard_of"}))
    assert not wrong and on_decoder > 20, "\n".join(map(str, wrong))


@pytest.mark.filterwarnings("ignore")
def test_any_field_of_the_generation_config_gives_stock_s_scores(model):
    def call(**given):
        options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_scores": True} | given
        output = model.generate(**inputs, **options)
        return (output.sequences, output.scores) if options["return_dict_in_generate"] else output

    inputs = tiny.padded([[5, 9, 7, 5, 9, 7, 5]])
    left_out = "do_sample", "max_time", "transformers_version"  # our draws differ, and so does the clock
    names = [name for name in vars(hf.GenerationConfig()) if not name.startswith("_") and name not in left_out]
    wrong, on_decoder = disagreements(call, names)
    wrong = [each for each in wrong if each[0] != "use_cache" or isinstance(each[1], bool)]  # stock reads 0 both ways
    assert not wrong and on_decoder > 200, "\n".join(map(str, wrong))
