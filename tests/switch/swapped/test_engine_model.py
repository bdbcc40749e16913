"""The engine takes a decoder with no built-in support, through transformers' attention interface."""

import pytest
import tiny
import torch
import transformers as hf

import graphswitch as gs

pytestmark = pytest.mark.usefixtures("undescribed")

PARAMS = gs.SamplingParams(max_new_tokens=9)
LAYERS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8}
MODELS = {
    "StableLm": {},
    "Exaone4": LAYERS,
    "Gemma2": LAYERS | {"head_dim": 16, "attn_logit_softcapping": 0.5},
    "GptOss": LAYERS | {"head_dim": 16, "num_local_experts": 3, "num_experts_per_tok": 2},
    "MiniCPM3": LATENT | {"qk_nope_head_dim": 12, "v_head_dim": 10},
}


def on_stock(model, prompts):
    options = {"max_new_tokens": PARAMS.max_new_tokens}
    return [model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in prompts]


def answers(engine, prompts, params=PARAMS):
    return [result.token_ids for result in engine.generate(prompts, params)]


@pytest.mark.parametrize("name", MODELS)
def test_a_shared_batch_in_chunks_gives_stock_s_tokens(name):
    model, prompts = tiny.model(name, **MODELS[name]), tiny.ids(30, 3, 17)
    config = model.config.to_dict(), model.config._attn_implementation
    with gs.Engine(model, max_prefill_tokens=8, block_size=4, strict=True) as engine:
        assert answers(engine, prompts) == on_stock(model, prompts)
    assert (
        engine.report.ways == {"swapped": 1}
        and f"{name}ForCausalLM is not a built-in architecture" in engine.report.reasons[0]
    )
    assert ("paged_attention" in engine.report.kernels) == (name not in ("Gemma2", "GptOss"))
    assert (model.config.to_dict(), model.config._attn_implementation) == config


@pytest.mark.parametrize("options", [{"speculate": "ngram"}, {"num_blocks": 12}, *({"mode": m} for m in tiny.SWITCHED)])
def test_drafts_preemption_and_every_mode_inside_a_scope(options):
    model, prompts = tiny.model("StableLm"), [[5, 6, 7] * 6, *tiny.ids(20, 19)]
    with gs.mode(strict=True), gs.Engine(model, block_size=4, **options) as engine:
        tokens = answers(engine, prompts)
    assert tokens == on_stock(model, prompts)


def test_prefixes_are_reused_until_the_model_changes():
    model, prompts = tiny.model("StableLm"), tiny.ids(200)
    changes = [
        lambda: model.model.layers[0].mlp.down_proj.weight.data.neg_(),
        lambda: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    ]
    with gs.Engine(model) as engine:
        for change in changes:
            answers(engine, prompts)
            before = engine.report.reused_tokens
            assert answers(engine, prompts) == on_stock(model, prompts) and engine.report.reused_tokens > before
            change()
            assert answers(engine, prompts) == on_stock(model, prompts)


def test_by_name_and_quantised(tmp_path):
    (model := tiny.model("StableLm")).save_pretrained(tmp_path)
    with gs.Engine(tmp_path) as engine:
        assert answers(engine, tiny.ids(5)) == on_stock(model, tiny.ids(5))
    with gs.Engine(tmp_path, quantize="int8") as engine:
        assert answers(engine, tiny.ids(5))[0][0] == on_stock(model, tiny.ids(5))[0][0]
    assert "quantised_linear" in engine.report.kernels and "linear" not in engine.report.kernels


class Smoothed(hf.StableLmForCausalLM):
    """It mixes neighbouring tokens outside attention, which packing would mix across rows."""

    def forward(self, input_ids, **options):
        vectors = self.model.embed_tokens(input_ids)
        return super().forward(inputs_embeds=vectors + vectors.cumsum(1), **options)


@pytest.mark.parametrize(
    ("build", "options", "reason"),
    [
        (lambda: tiny.model("Lfm2"), {}, "a state besides attention"),
        (lambda: tiny.model("Bloom"), {}, "does not run on packed tokens"),
        (lambda: Smoothed(tiny.model("StableLm").config).eval(), {}, "its logits are then not its own"),
        (lambda: tiny.model("StableLm"), {"invariant": True}, "invariant=True needs the built-in decoder"),
        (lambda: tiny.model("StableLm"), {"quantize_cache": "int8"}, "quantize_cache needs the built-in decoder"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(build, options, reason):
    with pytest.raises(ValueError, match=reason):
        gs.Engine(build(), **options)
