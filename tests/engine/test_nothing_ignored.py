"""What an engine or a request is given acts, or is refused."""

import json
from dataclasses import replace

import chatting
import peft
import pydantic
import pytest
import tiny
import torch
import transformers as hf

import graphswitch as gs

[PROMPT], PARAMS = tiny.ids(40), gs.SamplingParams(6)


@pytest.mark.parametrize("given", [{"top_k": 5}, {"top_p": 0.5}, {"min_p": 0.1}], ids=str)
def test_a_filter_needs_a_temperature_which_may_be_zero(given):
    with pytest.raises(ValueError, match="needs a temperature"):
        gs.SamplingParams(**given)
    assert replace(gs.SamplingParams(temperature=0, **given), seed=1).temperature == 0


def test_a_scope_turns_prefixes_off_for_its_requests_and_cannot_quantise_an_engine(model):
    engine = gs.Engine(model)
    with gs.mode(prefix_cache=False):
        assert engine.generate([PROMPT], PARAMS)[0].cached_tokens == 0
    assert [engine.generate([PROMPT], PARAMS)[0].cached_tokens for _ in range(2)] == [0, 32]
    with gs.mode(prefix_cache=False):
        assert engine.generate([PROMPT], PARAMS)[0].cached_tokens == 0
    for option in ({"quantize": "int8"}, {"quantize_cache": "int8"}):
        with gs.mode(**option):
            with pytest.raises(ValueError, match=r"give gs\.Engine the same"):
                engine.generate([PROMPT], PARAMS)
            assert gs.Engine(model, **option).generate([PROMPT], PARAMS)[0].token_ids


@pytest.mark.parametrize("option", [{"verify_rule": "top1"}, {"rank_timeout": 5}], ids=str)
def test_an_option_for_a_feature_that_is_off_is_refused(model, option):
    with pytest.raises(ValueError, match="needs"):
        gs.Engine(model, **option)


def lora(**more):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **more)
    return peft.get_peft_model(tiny.llama(), config).eval()


def test_the_end_tokens_are_the_wrapper_s_or_the_adapter_folder_s(tmp_path):
    tiny.llama().save_pretrained(tmp_path / "base")
    engine = gs.Engine(model := lora())
    tokens = engine.generate([PROMPT], PARAMS)[0].token_ids
    model.generation_config = hf.GenerationConfig(eos_token_id=[tokens[2]])
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter"), model.generation_config.save_pretrained(tmp_path / "adapter")
    for each in (engine, gs.Engine(tmp_path / "adapter")):
        assert each.generate([PROMPT], PARAMS)[0].token_ids == tokens[: tokens.index(tokens[2]) + 1]


def test_an_activated_lora_is_refused_by_the_engine_and_applied_under_the_decorator(tmp_path):
    tiny.llama().save_pretrained(tmp_path / "base")
    model, inputs = lora(alora_invocation_tokens=PROMPT[5:7]), tiny.padded([PROMPT])
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter")
    for given in (model, tmp_path / "adapter"):
        with pytest.raises(ValueError, match="activated LoRA"):
            gs.Engine(given)
    expected = model.generate(**inputs, max_new_tokens=6)
    with gs.mode("replay"):
        assert torch.equal(model.generate(**inputs, max_new_tokens=6), expected)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"name": "person", "strict": True, "schema": chatting.PERSON}, "wraps a schema in 'schema'"),
        ({"type": "json_schema", "json_schema": {"schema": chatting.PERSON}}, "wraps a schema"),
        ({"name": "string", "age": "integer"}, "unknown keyword 'name'"),
        ({"type": "object", "age": {"type": "integer"}}, "unknown keyword 'age'"),
        ({"type": "object", "x-guidance": {"lenient": True}}, "cannot be set"),
        ({"type": "object", "requried": ["a"]}, "did you mean 'required'"),
        ({"properties": {"a": {"items": {"type": "string", "max_length": 3}}}}, "did you mean 'maxLength'"),
    ],
)
def test_a_schema_that_would_not_be_enforced_is_refused(schema, message):
    with pytest.raises(ValueError, match=message):
        gs.SamplingParams(json_schema=schema)
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    with pytest.raises(ValueError, match=message):
        gs.Engine(chatting.model(), chatting.tokenizer()).chat(chatting.HELLO, tools=[tool], tool_choice="required")


def test_the_notes_that_libraries_put_in_a_schema_are_accepted_and_copies_share_it():
    class Pet(pydantic.BaseModel):
        schema_: int = pydantic.Field(3, alias="schema", examples=[{"a": 1}], json_schema_extra={"unit": "kg"})
        friend: "Pet | None" = None

    params = gs.SamplingParams(json_schema=Pet.model_json_schema() | {"x-order": 1})
    assert replace(params, seed=1).json_schema is replace(params, seed=2).json_schema


@pytest.mark.parametrize("kind", ["choices", "fields"])
def test_thousands_of_alternatives_are_followed_to_the_end(kind):
    names = [f"code {number}" for number in range(2500)]
    schema = {"type": "object", "properties": {name: {"const": 1} for name in names}, "additionalProperties": False}
    text = "code 1234" if kind == "choices" else json.dumps({"code 7": 1, "code 2400": 1})
    given = {"choices": names} if kind == "choices" else {"json_schema": schema}
    with gs.Engine(chatting.model(), chatting.tokenizer()) as engine:
        params = gs.SamplingParams(logits_processors=chatting.saying(text, engine.tokenizer), **given)
        assert engine.generate("Which?", params)[0].text == text


def test_every_sampling_parameter_changes_the_result(tmp_path):
    def outcome(**given):
        [result] = engine.generate([prompt], gs.SamplingParams(**{"max_new_tokens": 24} | given))
        return result, result.hidden_states is None, result.cached_tokens

    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(chatting.model(), config).save_pretrained(tmp_path)
    engine = gs.Engine(chatting.model(), chatting.tokenizer(), adapters={"mine": tmp_path})
    prompt = "Once upon a time, " * 3
    plain = outcome()[0]
    first, second, sampled = *plain.token_ids[:2], {"temperature": 1, "seed": 1}
    ending, thinking = {"logit_bias": {chatting.END: 99}}, {"think_end_id": 9, "think_newline_id": 8}
    thought = thinking | {"after_think_ids": [7], "logits_processors": [lambda ids, scores: scores + forced(ids)]}

    def forced(ids):  # newline, end of thinking, newline, newline
        wanted = [8, 9, 8, 8, 5][min(ids.shape[1] - len(plain.prompt_token_ids), 4)]
        return 99 * (torch.arange(chatting.VOCAB) == wanted)

    cases = {  # each value, and the other settings that it needs
        "max_new_tokens": (3, {}),
        "temperature": (2, {"seed": 1}),
        "top_k": (2, sampled),
        "top_p": (0.3, sampled),
        "min_p": (0.5, sampled),
        "seed": (2, sampled),
        "stop": (plain.text[2], {}),
        "min_new_tokens": (3, ending),
        "repetition_penalty": (0.1, {}),
        "frequency_penalty": (-9, {}),
        "presence_penalty": (-9, {}),
        "stop_token_ids": ([second], {}),
        "stop_sequences": ([[first, second]], {}),
        "banned_token_ids": ([first], {}),
        "ignore_eos": (True, ending),
        "logprobs": (True, {}),
        "hidden_states": (True, {}),
        "think_end_id": (10, thought),
        "think_newline_id": (10, thought),
        "after_think_ids": ([6], thought),
        "logits_processors": ([lambda ids, scores: -scores], {}),
        "logit_bias": ({first: -99}, {}),
        "json_schema": ({"type": "boolean"}, {}),
        "regex": ("a+", {}),
        "choices": (["yes"], {}),
        "grammar": ('start: "no"', {}),
        "prompt_logprobs": (True, {}),
        "cache_salt": ("mine", {}),
        "adapter": ("mine", {}),
        "skip_special_tokens": (False, {"logit_bias": {1: 99}}),
    }
    assert cases.keys() == vars(gs.SamplingParams()).keys()
    assert [name for name, (value, rest) in cases.items() if outcome(**rest | {name: value}) == outcome(**rest)] == []
