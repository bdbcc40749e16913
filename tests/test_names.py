"""The package imports each public name when it is first used."""

import pytest

import graphswitch as gs


def test_the_names_and_the_version_are_known_without_torch(python):
    script = """
        import sys
        import graphswitch as gs
        assert {"Engine", "inference", "ops", "__version__"} <= set(dir(gs)) and gs.__version__
        assert not hasattr(gs, "no_such_name")
        print("torch" in sys.modules)
    """
    assert python(script) == "False\n"


def test_an_op_has_its_kernels_whichever_name_comes_first_and_only_testing_needs_hypothesis(python):
    script = """
        import sys
        sys.modules["hypothesis"] = None
        import graphswitch as gs
        gs.Report
        linear = sys.modules["graphswitch.ops"].linear
        print(sorted({kernel.device for kernel in linear.kernels}), linear.opaque is not None)
        from graphswitch import *
        try:
            gs.testing
        except ModuleNotFoundError as error:
            print(error.name)
    """
    assert python(script) == "['cpu', 'cuda'] True\nhypothesis\n"


@pytest.mark.parametrize("name", [*gs.__all__, "testing"])
def test_each_name_is_the_object_of_that_name(name):
    assert getattr(gs, name).__name__.rpartition(".")[2] == name
