"""`model.generate` in a scope against the same call on stock, in float32."""

import signal

import cores
import pytest
import tiny
import torch
import transformers as hf
from sweeps import graph_is_long

import graphswitch as gs

ENDS = list(range(10, 22))  # enough that rows finish at different steps
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


class Recorder:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append((tokens.dtype, tokens.tolist()))

    def end(self):
        self.events.append("end")


def blocks_in_use(model):
    return cores.shared(model).cache.pool.in_use


@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eos_token_id": ENDS, "max_new_tokens": 30},
        {"eos_token_id": ENDS, "min_new_tokens": 6, "max_new_tokens": 30},
        {"eos_token_id": ENDS, "min_length": 16, "max_new_tokens": None, "max_length": 25},
        {"repetition_penalty": 1.7, "suppress_tokens": list(range(40, 70))},
        {"no_repeat_ngram_size": 1, "bad_words_ids": [[5], [6, 7]], "repetition_penalty": 0.5},
        {"sequence_bias": [[[9], 3.0]], "repetition_penalty": 1.3, "forced_eos_token_id": 2},
        {"prefix_allowed_tokens_fn": lambda row, ids: [row + 4, row + 20], "eos_token_id": 4},
        {"use_cache": False},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"max_new_tokens": 1},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_tokens_and_streaming_equal_stock(make, mode, options):
    model, inputs, ours, theirs = make(), tiny.prompts(2, 11, 7), Recorder(), Recorder()
    result = tiny.generate(model, inputs, mode, streamer=ours, **options)
    expected = tiny.generate(model, inputs, "stock", streamer=theirs, **options)
    assert type(result) is torch.Tensor
    assert result.dtype == expected.dtype
    assert torch.equal(result, expected)
    assert ours.events == theirs.events
    assert blocks_in_use(model) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": ENDS, "repetition_penalty": 1.4, "min_new_tokens": 2},
        {"do_sample": True, "temperature": 0.6, "top_k": 30, "top_p": 0.8, "min_p": 0.05},
        {"do_sample": True, "top_k": 0, "top_p": 0.95, "repetition_penalty": 1.1},
        {"do_sample": True, "temperature": 2.0, "typical_p": 0.7, "renormalize_logits": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_scores_and_logits_equal_stock_including_finished_rows(model, mode, options, monkeypatch):
    inputs = tiny.prompts(2, 11, 7)
    result = tiny.generate(model, inputs, mode, **EVERYTHING, **options)
    columns = iter(result.sequences[:, 11:].T)
    monkeypatch.setattr(torch, "multinomial", lambda *args, **kwargs: next(columns)[:, None])
    expected = tiny.generate(model, inputs, "stock", **EVERYTHING, **options)
    assert type(result) is type(expected)
    assert result.keys() == expected.keys()
    assert torch.equal(result.sequences, expected.sequences)
    torch.testing.assert_close(result.logits, expected.logits, atol=2e-5, rtol=0)
    torch.testing.assert_close(result.scores, expected.scores, atol=5e-5, rtol=0)


def test_finished_rows_are_padded(model, mode):
    output = tiny.generate(model, tiny.prompts(2, 11, 7), mode, eos_token_id=ENDS, max_new_tokens=30)[:, 11:]
    assert (output[:, -1] == tiny.PAD).any()
    assert (output[:, -1] != tiny.PAD).any()


def test_the_mask_decides_what_is_padding_not_the_id(model, mode):
    rows = [[5, 6], [7, 8, 9, tiny.EOS, 10, 11, 12, 13, 14, 15, 16]]
    options = {"pad_token_id": tiny.EOS, "eos_token_id": tiny.EOS, "min_new_tokens": 8}
    together = tiny.generate(model, tiny.padded(rows, pad=tiny.EOS), mode, **options)
    for row, result in zip(rows, together, strict=True):
        assert torch.equal(result[-8:], tiny.generate(model, tiny.padded([row]), "stock", **options)[0, -8:])


def test_a_hole_in_the_mask_is_skipped_as_stock_skips_it(model):
    inputs = tiny.prompts(9, 6)
    inputs["attention_mask"][0, 3] = 0
    ours, theirs = (tiny.generate(model, inputs, m, repetition_penalty=2.0, **EVERYTHING) for m in ("eager", "stock"))
    torch.testing.assert_close(ours.scores, theirs.scores, atol=5e-5, rtol=0)


def test_sampling_follows_torch_manual_seed_in_every_mode(model, mode):
    def sample(seed, mode, **options):
        torch.manual_seed(seed)
        return tiny.generate(model, tiny.prompts(4), mode, do_sample=True, num_return_sequences=3, **options)

    first = sample(1, mode)
    assert len({tuple(row) for row in first.tolist()}) == 3
    assert not torch.equal(sample(2, mode), first)
    assert torch.equal(sample(1, "eager"), first)
    assert torch.equal(sample(1, mode, **EVERYTHING).sequences, first)


def test_greedy_decoding_leaves_the_random_state_alone(model):
    state = torch.get_rng_state()
    tiny.generate(model, tiny.prompts(4))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_checkpoints_generation_config_applies(model):
    plain = tiny.generate(model, tiny.prompts(6))
    model.generation_config.update(repetition_penalty=0.3, max_new_tokens=5)
    with gs.mode(strict=True):
        result = model.generate(**tiny.prompts(6))
    assert torch.equal(result, model.generate(**tiny.prompts(6)))
    assert not torch.equal(result, plain[:, :11])


@pytest.mark.parametrize("ends", [None, [96]])
def test_users_processors_and_criteria_see_what_stock_shows_them(model, mode, ends):
    def run(mode):
        seen = []

        def process(input_ids, scores):
            seen.append((input_ids.clone(), scores.clone()))
            return scores.roll(1, dims=1)

        def stop(input_ids, scores):
            return torch.tensor([3, 6]) <= len(scores)

        options = {"logits_processor": [process], "stopping_criteria": [stop], "repetition_penalty": 1.5}
        return tiny.generate(model, tiny.prompts(1, 600), mode, eos_token_id=ends, **EVERYTHING, **options), seen

    (result, seen), (expected, expected_seen) = run(mode), run("stock")
    assert result.sequences.shape == (2, 606)
    assert torch.equal(result.sequences, expected.sequences)
    torch.testing.assert_close(seen, expected_seen, atol=2e-4, rtol=0)


def test_a_processor_may_itself_generate_on_the_same_model(model, mode):
    def process(input_ids, scores):
        model.generate(**tiny.prompts(200), max_new_tokens=2)
        return scores

    with gs.mode(mode, strict=True) as scope:
        result = model.generate(**tiny.prompts(5), max_new_tokens=8, logits_processor=[process], **EVERYTHING)
    assert scope.report.accelerated == 9
    assert torch.equal(torch.stack(result.logits, 1), tiny.logits(model, tiny.prompts(5), mode))


def test_inference_mode_and_a_default_device_change_nothing(model, mode):
    inputs = tiny.prompts(5)
    with torch.inference_mode():
        first = tiny.generate(model, inputs, mode)
    assert torch.equal(tiny.generate(model, inputs, mode), first)
    with torch.device("meta"):
        assert torch.equal(tiny.generate(model, inputs, mode, repetition_penalty=1.0001), first)


@graph_is_long
def test_changed_weights_and_dtype_take_effect(model, mode):
    inputs = tiny.prompts(5)
    tiny.generate(model, inputs, mode)
    model.model.layers[0].mlp.up_proj.weight.data += 0.1
    torch.testing.assert_close(tiny.logits(model, inputs, mode), tiny.logits(model, inputs, "stock"))
    model.half()
    first_step = [tiny.logits(model, inputs, m, max_new_tokens=1) for m in (mode, "stock")]
    torch.testing.assert_close(*first_step, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 0},
        {"do_sample": True, "temperature": -1.0},
        {"do_sample": True, "temperature": float("nan")},
        {"do_sample": True, "top_p": -0.5},
        {"num_return_sequences": 2},
        {"stop_strings": ["x"]},
        {"no_such_option": 1},
    ],
    ids=str,
)
def test_bad_arguments_raise_what_stock_raises(model, options):
    errors = []
    for mode in ("stock", "eager"):
        with pytest.raises(ValueError) as caught:
            tiny.generate(model, tiny.prompts(3), mode, **options)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (torch.tensor([[3, 97]]), IndexError, "token id 97 is out of range.*0 to 96"),
        (torch.tensor([[-1, 3]]), IndexError, "token id -1 is out of range"),
        (torch.zeros(1, 0, dtype=torch.long), ValueError, "prompt is empty"),
        (torch.tensor([[3.0]]), ValueError, "must be integers"),
    ],
)
def test_a_bad_prompt_is_a_clear_error_and_the_next_call_works(model, mode, ids, error, message):
    with pytest.raises(error, match=message):
        tiny.generate(model, {"input_ids": ids}, mode)
    assert torch.equal(tiny.generate(model, tiny.prompts(3), mode), tiny.generate(model, tiny.prompts(3), "stock"))


def test_sampling_with_every_token_ruled_out_raises_as_stock_does(model, mode):
    with pytest.raises(RuntimeError, match="every token is ruled out"):
        tiny.generate(model, tiny.prompts(3), mode, do_sample=True, suppress_tokens=list(range(tiny.VOCAB)))
    assert blocks_in_use(model) == 0


@graph_is_long
def test_past_the_context_llama_goes_on_and_gpt2_raises_as_stock_does(mode):
    llama, gpt2, inputs = tiny.llama(max_position_embeddings=8), tiny.gpt2(n_positions=8), tiny.prompts(6)
    assert torch.equal(tiny.generate(llama, inputs, mode), tiny.generate(llama, inputs, "stock"))
    for each in ("stock", mode):
        assert tiny.generate(gpt2, inputs, each, max_new_tokens=3).shape == (1, 9)
        with pytest.raises(IndexError):
            tiny.generate(gpt2, inputs, each, max_new_tokens=4)


def test_a_huge_token_limit_reserves_nothing(model):
    tiny.generate(model, tiny.prompts(3), max_new_tokens=10**12, eos_token_id=ENDS)
    assert cores.shared(model).cache.pool.capacity <= 128


def test_ctrl_c_stops_generation_and_the_next_call_works(model, mode):
    expected = tiny.generate(model, tiny.prompts(3), mode)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            tiny.generate(model, tiny.prompts(3), mode, max_new_tokens=10**9)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert blocks_in_use(model) == 0
    assert torch.equal(tiny.generate(model, tiny.prompts(3), mode), expected)


def test_a_second_repetition_penalty_is_not_lost(model):
    twice = [hf.RepetitionPenaltyLogitsProcessor(1.5), hf.RepetitionPenaltyLogitsProcessor(2.0)]
    ours, theirs = (
        tiny.generate(model, tiny.prompts(9), m, logits_processor=twice, **EVERYTHING) for m in ("eager", "stock")
    )
    torch.testing.assert_close(ours.scores, theirs.scores, atol=5e-5, rtol=0)
