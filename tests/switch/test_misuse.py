"""A newcomer's likely mistakes get an error that names the way out."""

import pytest

import graphswitch as gs


def test_gs_mode_as_a_decorator_points_to_gs_inference():
    with pytest.raises(TypeError, match=r"use @gs\.inference\(mode="):
        gs.mode("eager")(print)


def test_verify_refuses_a_tokenizers_name_before_it_runs_anything():
    with pytest.raises(TypeError, match="a loaded tokenizer, not str"):
        gs.verify(pytest.fail, tokenizer="gpt2")


def test_a_flag_must_be_true_or_false_and_an_op_a_function():
    with pytest.raises(TypeError, match="strict must be True or False, but is 'no'"):
        gs.mode(strict="no")
    with pytest.raises(TypeError, match=r"gs\.op decorates a function, not 3"):
        gs.op(3)
