"""`speculate_verify` on cases worked by hand."""

import pytest
import torch

import graphswitch as gs
from graphswitch.ops import Finish, Reasoning

RANKED = torch.tensor([0.5, 0.3, 0.15, 0.05]).log()  # at every place; the sampled token is 2


@pytest.fixture(autouse=True, params=["eager", "reference"])
def scope(request, no_trace):
    with gs.mode(request.param, strict=True):
        yield


def verify(drafts, *, rows=1, output=(3,), logits=RANKED, sampled=None, ends=(), limit=99, top_p=0.7, **options):
    def each(value, dtype=torch.int64):
        return torch.tensor([value], dtype=dtype).repeat_interleave(rows, 0)

    length, places = 1 + len(output), rows * (len(drafts) + 1)
    arguments = {
        "logits": logits.expand(places, -1),
        "sampled": torch.full((places,), 2) if sampled is None else sampled,
        "starts": torch.arange(rows) * (len(drafts) + 1),
        "drafts": each(drafts),
        "history": each([3, *output, *[-1] * 9]),
        "lengths": each(length),
        "computed": each(length - 1),
        "query_lens": each(options.pop("query", 1)),
        "finish": each(options.pop("finish", 0)),
        "prompt_lens": each(1),
        "max_lengths": each(length + limit),
        "end_ids": each(ends),
        "stops": each([[-1]]),
        "reasoning": each(options.pop("reasoning", 0)),
        "reasoning_ids": each(options.pop("reasoning_ids", (-1, -1))),
        "temperature": each(1, torch.float32),
        "top_p": each(top_p, torch.float32),
    }
    tokens, counts = gs.ops.speculate_verify(**arguments, **options)
    return tokens[0, : counts[0]].tolist(), arguments | {"tokens": tokens}


@pytest.mark.parametrize(
    ("drafts", "options", "emitted"),
    [
        ([2, 2, 0, 2], {}, [2, 2, 2]),
        ([0, 0, 1, 0], {"rule": "top1"}, [0, 0, 2]),
        ([1, 0, 3, 0], {"rule": "top_p"}, [1, 0, 2]),
        ([1, 3], {"rule": "top_p", "top_p": 1, "max_candidates": 2}, [1, 2]),
        ([0, 1, 0, 0, 0], {"rule": "top_p", "top_p": 0.1}, [0, 1, 0, 0, 2]),
        ([0, 1, 0, 1], {"rule": "top_p", "top_p": 0.1}, [0, 2]),
        ([3, 1], {"rule": "all"}, [3, 1, 2]),
        ([2, 2], {"rule": "none"}, [2]),
        ([3, 1, 0], {"rule": "all", "ends": [1]}, [3, 1]),
        ([2, 2, 2], {"limit": 2}, [2, 2]),
        ([2, 2], {"one_step_stop": True}, [2]),
        ([2, 2], {"output": ()}, [2]),
        ([2, 2], {"query": 0}, []),
        ([2, 2], {"finish": Finish.LENGTH}, []),
    ],
)
def test_each_rule_and_each_way_of_stopping(drafts, options, emitted):
    assert verify(drafts, **options)[0] == emitted


@pytest.mark.parametrize(
    ("output", "before", "emitted", "after"),
    [
        ([3, 3], Reasoning.THINKING, [0, 1, 2], Reasoning.ENDING),
        ([2, 1, 2], Reasoning.ENDING, [2], Reasoning.ENDED),
        ([1, 3, 3, 3], Reasoning.ENDING, [2], Reasoning.ANSWERING),
        ([2, 1, 2, 2], Reasoning.ENDED, [0, 1, 0, 2], Reasoning.ANSWERING),
    ],
)
def test_no_draft_is_accepted_while_the_thinking_ends(output, before, emitted, after):
    tokens, state = verify([0, 1, 0], rule="all", output=output, reasoning=before, reasoning_ids=(1, 2))
    assert (tokens, state["reasoning"].item()) == (emitted, after)


def test_bad_drafts_leave_the_target_s_distribution():
    target, trials = torch.tensor([0.5, 0.3, 0.2]), 20_000
    seeds, positions = torch.arange(trials).repeat_interleave(2), torch.tensor([2, 3]).repeat(trials)
    sampled = gs.ops.sample_tokens(target.log().expand(2 * trials, 3), torch.ones(2 * trials), seeds, positions)
    tokens = verify([2], rows=trials, logits=target.log(), sampled=sampled)[1]["tokens"]
    assert (tokens[:, 0].bincount() / trials - target).abs().max() < 0.015
    assert torch.equal(tokens[:, 1] >= 0, tokens[:, 0] == 2)
