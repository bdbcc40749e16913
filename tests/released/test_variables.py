"""Each released environment variable still has its effect."""

import pytest
import torch

import graphswitch as gs

TARGET, TOPK = "SPECULATE_VERIFY_USE_TARGET_SAMPLING", "SPECULATE_VERIFY_USE_TOPK"
MODES = {name: name for name in ("eager", "graph", "replay", "reference", "stock", "REPLAY")} | {"": "auto"}
MODES |= dict.fromkeys(["1", "true", "t", "yes", "Y"], "eager") | dict.fromkeys(["0", "false", "f", "no", "N"], "graph")


def output_length(model, **options):
    with gs.Engine(model, mode="eager", **options) as engine:
        return len(engine.generate([[5, 6, 7]], gs.SamplingParams(4))[0].token_ids)


class Dice(gs.models.ForeignModel):
    """With so few tokens, prompt lookup always has a draft, and each rule accepts different ones."""

    layers, vocab_size, head_dim = 1, 3, 8

    def forward(self, step, cache):
        return torch.tensor([0.5, 0.3, 0.2]).log().repeat(len(step.seq_lens), 1)


def speculated(**options):
    params = gs.SamplingParams(64, temperature=1.0, top_p=0.9, seed=1)
    with gs.Engine(Dice(), mode="eager", speculate="ngram", **options) as engine:
        return tuple(engine.generate([[0, 1, 2, 0, 0, 2, 1] * 4], params)[0].token_ids)


@pytest.mark.parametrize("value", MODES)
def test_dynamic_inference_mode_sets_the_mode(monkeypatch, value):
    monkeypatch.setenv("DYNAMIC_INFERENCE_MODE", value)
    with gs.mode():
        assert gs.current_mode() == MODES[value].lower()


def test_graphswitch_cpu_isa_picks_the_kernels(monkeypatch):
    monkeypatch.setenv("GRAPHSWITCH_CPU_ISA", "portable")
    with gs.mode("eager") as scope:
        gs.ops.rms_norm(torch.ones(1, 8), torch.ones(8), 1e-6)
    assert scope.report.kernels == {"rms_norm": {"cpu/portable": 1}}


def test_prefill_node_one_step_stop_ends_requests_at_their_first_token(monkeypatch, model):
    monkeypatch.setenv("PREFILL_NODE_ONE_STEP_STOP", "1")
    assert output_length(model) == 1
    assert output_length(model, one_step_stop=False) == 4


def test_the_speculate_variables_pick_the_rule(monkeypatch):
    rules = {speculated(verify_rule=rule): rule for rule in ("target", "top1", "top_p")}
    assert len(rules) == 3, f"the rules must differ to be told apart, but gave {rules}"
    table = {("", ""): "target", ("1", "1"): "target", ("0", ""): "top_p", ("", "1"): "top1", ("0", "1"): "top1"}
    for (target, topk), rule in table.items():
        monkeypatch.setenv(TARGET, target)
        monkeypatch.setenv(TOPK, topk)
        assert rules[speculated()] == rule
