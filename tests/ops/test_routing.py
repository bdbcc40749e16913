import pytest
import torch

import graphswitch as gs

pytestmark = pytest.mark.parametrize("name", ["eager", "reference"])


def test_groups_are_chosen_by_biased_scores_even_negative_ones_and_weights_are_unbiased(name):
    scores = torch.tensor([[0.9, 0.1, 0.6, 0.5, 0.2, 0.3]])
    with gs.mode(name):
        bias = torch.tensor([0, 0, 0, 0.2, 0, 0]) - 5
        experts, weights = gs.ops.route_experts(scores.logit(), 2, "sigmoid", True, 2.2, bias, 3, 1)
    assert experts.tolist() == [[3, 2]]
    assert weights[0].tolist() == pytest.approx([1.0, 1.2])


def test_the_load_is_that_of_the_unbiased_choice(name):
    probabilities = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.6, 0.3]])
    with gs.mode(name):
        experts, _ = gs.ops.route_experts(probabilities.log(), 1, bias=torch.tensor([0, 0, 1.0]))
        counts, sums = gs.ops.expert_load(probabilities.log(), 1)
    assert (experts.tolist(), counts.tolist()) == ([[2], [2]], [1, 1, 0])
    assert sums.tolist() == pytest.approx([0.6, 0.9, 0.5])


def test_an_expert_that_is_not_chosen_has_no_effect(name):
    stack = torch.stack([torch.eye(2), torch.full((2, 2), torch.nan), -torch.eye(2)])
    with gs.mode(name):
        y = gs.ops.routed_linear(torch.ones(1, 1, 2), [gs.ops.Dense(stack)], torch.tensor([[2, 0]]))
    assert y.tolist() == [[[-1, -1], [1, 1]]]
