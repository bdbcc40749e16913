"""BERT and its relatives on packed tokens: stock's results wherever they can be seen, whatever the batch."""

import peft
import pytest
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer

import graphswitch as gs
from graphswitch.models.encoders import packing

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
IDS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "cls_token_id": 0, "sep_token_id": 2}
FAMILIES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "mpnet"), SIZES),
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 3, "n_heads": 2},
    "modernbert": SIZES | IDS | {"local_attention": 8, "global_attn_every_n_layers": 2},
}
HEADS = ("", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM")
TEXTS = ["A cat.", "The lighthouse was built in 1821, and its lamp is 40 metres above the sea. " * 6, "Why is it blue?"]


def encoder(family="bert", head="", **settings):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, vocab_size=60, **FAMILIES[family] | settings)
    model = getattr(hf, f"AutoModel{head}").from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.1
    return model


def batch(lengths=(40, 3, 17), left=False):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    ids = torch.randint(3, 60, mask.shape, generator=torch.Generator().manual_seed(0)).where(mask, 1)
    return {"input_ids": ids, "attention_mask": mask.long()}


def in_mode(mode, function, *args, way="encoder", options=None, **kwargs):
    with gs.mode(mode, strict=True, **options or {}) as scope, torch.no_grad():
        result = function(*args, **kwargs)
    assert mode == "stock" or set(scope.report.ways) == {way}, scope.report
    return result


def assert_is_stock_s(model, way="encoder", **inputs):
    ours, expected = (in_mode(mode, model, way=way, **inputs) for mode in ("auto", "stock"))
    assert type(ours) is type(expected)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=2e-5)


@pytest.fixture
def computed(monkeypatch):
    """The number of tokens in each chunk that runs."""
    counts, encode = [], packing.encode
    monkeypatch.setattr(packing, "encode", lambda x, *rest: counts.append(len(x)) or encode(x, *rest))
    return counts


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", FAMILIES)
def test_all_that_a_caller_sees_is_stock_s(family, head):
    model = encoder(family, head)
    assert_is_stock_s(model, **batch())
    assert_is_stock_s(model, **batch(left=True), return_dict=False)
    assert_is_stock_s(model, **batch(), output_hidden_states=True)
    assert_is_stock_s(model, input_ids=batch()["input_ids"])


@pytest.mark.parametrize("family", FAMILIES)
def test_other_inputs(family):
    model, inputs = encoder(family), batch()
    assert_is_stock_s(model, **inputs, position_ids=torch.arange(40)[None] * 2)
    assert_is_stock_s(model, inputs_embeds=torch.randn(3, 40, 32), attention_mask=inputs["attention_mask"].float())
    assert_is_stock_s(model, **inputs, token_type_ids=inputs["attention_mask"])
    with pytest.raises(IndexError):
        in_mode("auto", model, inputs["input_ids"] + 60)


def test_choices_and_mean_pooling():
    assert_is_stock_s(encoder("roberta", "ForMultipleChoice"), **{name: each[None] for name, each in batch().items()})
    assert_is_stock_s(encoder("modernbert", HEADS[1], classifier_pooling="mean"), **batch(left=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("head", HEADS[1:3])
@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert"])
def test_a_row_has_the_same_bits_in_any_batch_and_mode(family, head, dtype, monkeypatch):
    model, lengths = encoder(family, head).to(dtype), (150, 3, 17, 1, 140, 9)
    inputs = batch(lengths)
    together = in_mode("auto", model, **inputs, options={"invariant": True}).logits
    monkeypatch.setattr(packing, "_TOKENS_PER_THREAD", 64)
    for mode in ("eager", "replay", "graph"):
        assert torch.equal(in_mode(mode, model, **inputs).logits, together)
    for row, length in enumerate(lengths):
        (alone,) = in_mode("auto", model, inputs["input_ids"][row : row + 1, :length]).logits
        assert torch.equal(alone, together[row, :length] if alone.ndim == 2 else together[row])


def test_padding_is_skipped_only_where_nobody_can_see_it(computed):
    class Mine(hf.RobertaForSequenceClassification):
        def forward(self, **inputs):
            return self.roberta(**inputs).last_hidden_state

    model = encoder("roberta", HEADS[1])
    assert_is_stock_s(model, **batch())
    assert_is_stock_s(Mine(model.config).eval(), **batch())
    seen = []
    model.classifier.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    assert_is_stock_s(model, **batch())
    torch.testing.assert_close(*seen, rtol=1e-4, atol=2e-5)
    assert computed == [60, 120, 120]


def test_a_stray_setting_or_a_hook_on_the_head_hides_nothing():
    model = encoder(head=HEADS[1], classifier_pooling="mean")  # which only ModernBERT reads
    assert_is_stock_s(model, **batch(left=True))
    seen = []
    model.register_forward_pre_hook(lambda *_: seen.append(model.bert(**batch())[0]))
    assert_is_stock_s(model, **batch())
    torch.testing.assert_close(*seen, rtol=1e-4, atol=2e-5)


OBSTACLES = {
    "a hook": lambda model: model.encoder.layer[1].register_forward_hook(lambda _, inputs, output: output * 2),
    "an activation": lambda model: setattr(model.encoder.layer[0].intermediate, "intermediate_act_fn", torch.nn.Mish()),
    "a decoder": lambda model: setattr(model.config, "is_decoder", True),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_a_model_that_would_differ_runs_its_own_code(obstacle):
    model = encoder()
    assert_is_stock_s(model, **batch())
    OBSTACLES[obstacle](model)
    assert_is_stock_s(model, "swapped", **batch(), use_cache=False)


def test_a_call_that_would_differ_runs_its_own_code():
    model, inputs = encoder(attn_implementation="eager"), batch()
    assert_is_stock_s(model, "swapped", **inputs, output_attentions=True)
    inputs["attention_mask"][0, 5] = 0
    assert_is_stock_s(model, "swapped", **inputs)
    inputs["attention_mask"][0] = 0
    assert_is_stock_s(model, "swapped", **inputs)


def test_changed_weights_and_lora_apply():
    model = encoder(head=HEADS[1])
    assert_is_stock_s(model, **batch())
    model.bert.encoder.layer[0].output.dense.weight.data = torch.randn(32, 48)
    assert_is_stock_s(model, **batch())
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    assert_is_stock_s(adapted, **batch())
    with adapted.disable_adapter():
        assert_is_stock_s(adapted, **batch())


def test_int8_applies_and_follows_the_weights():
    model = encoder()
    for _ in range(2):
        with gs.mode(quantize="int8") as scope:
            rounded = in_mode("auto", model, **batch())[0]
        exact = in_mode("auto", model, **batch())[0]
        assert sum(scope.report.kernels["quantised_linear"].values()) == 12 and 0 < (rounded - exact).std() < 0.03
        model.encoder.layer[0].output.dense.weight.data[5:] *= -1


def test_verify_judges_an_encoder():
    model = encoder()
    assert gs.verify(torch.no_grad()(model), **batch()).ok


def test_sentence_transformers_skips_padding_unless_it_returns_it(computed):
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    features = model.preprocess(TEXTS)
    together = gs.inference(strict=True)(model.encode)(TEXTS, convert_to_tensor=True)
    assert computed == [features["attention_mask"].sum()]
    torch.testing.assert_close(together, model.encode(TEXTS, convert_to_tensor=True))
    assert all(
        torch.equal(in_mode("auto", model.encode, text, convert_to_tensor=True), vector)
        for text, vector in zip(TEXTS, together, strict=True)
    )
    everything = [in_mode(mode, model.encode, TEXTS, output_value=None) for mode in ("auto", "stock")]
    direct = [in_mode(mode, model, dict(features)) for mode in ("auto", "stock")]
    for ours, expected in (direct, *zip(*everything, strict=True)):
        torch.testing.assert_close(ours["token_embeddings"], expected["token_embeddings"], rtol=1e-4, atol=2e-5)


def test_a_cross_encoder_and_a_pipeline_skip_padding(computed):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model, pairs = CrossEncoder(name), [("When was it built?", text) for text in TEXTS]
    assert in_mode("auto", model.predict, pairs) == pytest.approx(model.predict(pairs), abs=1e-4)
    classify = hf.pipeline("text-classification", name)
    ours, expected = in_mode("auto", classify, TEXTS, batch_size=3), classify(TEXTS, batch_size=3)
    assert [each["score"] for each in ours] == pytest.approx([each["score"] for each in expected], abs=1e-5)
    assert computed == [sum(map(len, classify.tokenizer(texts).input_ids)) for texts in (pairs, TEXTS)]
