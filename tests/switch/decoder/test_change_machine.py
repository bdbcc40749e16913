"""A model that is changed in any way, between calls and within them, answers as a fresh copy of it does."""

import copy
import warnings

import pytest
import tiny
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from switch.decoder.test_changes import EVERYTHING, changing, negate, with_lora
from torch import nn

import graphswitch as gs


def layer(model, place):
    return model.get_base_model().model.layers[place % 2]


def parameter(model, place):
    parameters = list(model.parameters())
    return parameters[place % len(parameters)]


def toggle_adapters(model, place):
    model.unmerge_adapter()
    (model.base_model.disable_adapter_layers if place % 2 else model.base_model.enable_adapter_layers)()


def choose_adapter(model, place):
    model.unmerge_adapter()
    model.set_adapter(["default", "second"][place % 2])


def merge(model, place):
    model.unmerge_adapter()
    model.base_model.enable_adapter_layers()
    model.merge_adapter()


def toggle_hook(model, place):
    hooks = (mlp := layer(model, 0).mlp)._forward_hooks
    hooks.clear() if hooks else mlp.register_forward_hook(negate)


def swap_mlps(model, place):
    layer(model, 0).mlp, layer(model, 1).mlp = layer(model, 1).mlp, layer(model, 0).mlp


def reload(model, place):
    model.load_state_dict({name: weight.flip(0) for name, weight in model.state_dict().items()}, assign=place % 2 == 1)


CHANGES = [
    *(toggle_adapters, choose_adapter, merge, toggle_hook, swap_mlps, reload),
    lambda model, place: parameter(model, place).neg_(),
    lambda model, place: parameter(model, place).data.neg_(),
    lambda model, place: setattr(parameter(model, place), "data", parameter(model, place).roll(1)),
    lambda model, place: layer(model, place).self_attn.v_proj.set_scale("default", place % 3),
    lambda model, place: setattr(layer(model, place).mlp, "act_fn", [nn.ReLU, nn.GELU, nn.Tanh][place % 3]()),
    lambda model, place: setattr(layer(model, place).self_attn, "scaling", 1 / (2 + place % 5)),
]
changes, places = st.sampled_from(CHANGES), st.integers(0, 99)


class Machine(RuleBasedStateMachine):
    quantize = None
    reused = accelerated = 0

    def __init__(self):
        super().__init__()
        self.model = with_lora()
        self.run(self.model, "replay", 70)

    @rule(change=changes, place=places, length=st.sampled_from([5, 70]))
    def change_between_calls(self, change, place, length):
        with torch.no_grad():
            change(self.model, place)
        self.compare("replay", length)

    @rule(dtype=st.sampled_from([torch.float32, torch.bfloat16]))
    def convert(self, dtype):
        self.model.to(dtype)

    @rule(mode=st.sampled_from(["eager", "replay"]), length=st.sampled_from([5, 70]))
    def call(self, mode, length):
        self.compare(mode, length)

    @rule(change=changes, place=places, kind=st.sampled_from(["processor", "criterion", "streamer"]))
    def change_within_a_call(self, change, place, kind):
        self.compare("replay", 70, lambda model: changing(kind, lambda model: change(model, place), model, 2))

    def compare(self, mode, length, options=lambda model: {}):
        fresh, stock = copy.deepcopy(self.model), copy.deepcopy(self.model)
        logits, report = self.run(self.model, mode, length, **options(self.model))
        same_bits = mode if report.reasons else "eager"  # a model's own code may round by the mode
        assert torch.equal(logits, self.run(fresh, same_bits, length, **options(fresh))[0])
        if self.quantize is None and self.model.dtype == torch.float32:
            torch.testing.assert_close(logits, self.run(stock, "stock", length, **options(stock))[0], rtol=0, atol=1e-3)
        assert report.accelerated or report.fallbacks
        type(self).reused += report.reused_tokens
        type(self).accelerated += report.accelerated

    def run(self, model, mode, length, **options):
        with gs.mode(mode, quantize=self.quantize) as scope, warnings.catch_warnings():
            warnings.simplefilter("ignore", gs.FallbackWarning)
            result = model.generate(**tiny.prompts(length), max_new_tokens=4, **options, **EVERYTHING)
        return torch.stack(result.logits), scope.report


@pytest.mark.parametrize("quantize", [None, pytest.param("int8", marks=pytest.mark.long)])
def test_it_answers_as_a_fresh_copy(quantize, share):
    machine = type("Machine", (Machine,), {"quantize": quantize})
    run_state_machine_as_test(machine, settings=settings(max_examples=share(60), stateful_step_count=12))
    assert machine.reused and machine.accelerated
