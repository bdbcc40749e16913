"""Changes that a later transformers might make. Each is made in a forked child, before graphswitch is first used."""

import importlib
import multiprocessing
import sys
import tempfile
import types
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
import transformers as hf

import graphswitch as gs


def remove(module, name):
    """transformers' own code keeps it, as it would if the name had moved."""
    twin = types.ModuleType(module := f"transformers.{module}")
    vars(twin).update({key: value for key, value in vars(sys.modules[module]).items() if key != name})
    sys.modules[module] = twin


def remove_public(name):
    def lookup(wanted):
        if wanted == name:
            raise AttributeError(name)
        return getattr(hf, wanted)

    sys.modules["transformers"] = twin = types.ModuleType("transformers")
    twin.__getattr__, twin.__path__, twin.__spec__ = lookup, hf.__path__, hf.__spec__


def rename_a_processor_s_setting():
    hf.TemperatureLogitsWarper.__init__ = lambda self, temperature: setattr(self, "heat", temperature)


def remove_module(module):
    sys.modules[f"transformers.{module}"] = None


def add_an_argument():
    hf.cache_utils.DynamicLayer.crop = lambda self, tokens, side: None


def hide_the_attention_table():
    table = hf.modeling_utils.ALL_ATTENTION_FUNCTIONS
    remove("modeling_utils", "ALL_ATTENTION_FUNCTIONS")
    sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS = dict(table)


def rename_the_mark_on_a_caller_s_cache(folder):
    utils = sys.modules["transformers.generation.utils"]
    (path := Path(folder, "utils.py")).write_text(Path(utils.__file__).read_text().replace("_is_user_defined", "_kept"))
    utils.__file__ = str(path)


CHANGES = {
    **{
        name: partial(remove, *name.rsplit(".", 1))
        for name in (
            "cache_utils.DynamicLayer",
            "cache_utils.DynamicSlidingWindowLayer",
            "cache_utils.LinearAttentionLayer",
            "generation.utils.GenerateDecoderOnlyOutput",
            "masking_utils.causal_mask_function",
            "modeling_outputs.CausalLMOutputWithPast",
        )
    },
    **{name: partial(remove_public, name) for name in ("AttentionMaskInterface", "DynamicCache", "MinPLogitsWarper")},
    "TemperatureLogitsWarper.temperature": rename_a_processor_s_setting,
    "modeling_rope_utils.ROPE_INIT_FUNCTIONS": partial(remove_module, "modeling_rope_utils"),
    "cache_utils.DynamicLayer.crop": add_an_argument,
    "modeling_utils.ALL_ATTENTION_FUNCTIONS._global_mapping": hide_the_attention_table,
}


def generate(model):
    return model.generate(**tiny.prompts(4, 6), max_new_tokens=4)


def generate_falls_back(name, model, expected):
    reason = f"transformers {hf.__version__} lacks or has changed its {name};"
    with pytest.warns(gs.FallbackWarning, match=reason) as caught, gs.mode() as scope:
        assert torch.equal(gs.inference(mode="replay")(generate)(model), expected)
    assert (len(caught), scope.report.kernels) == (1, {})
    with pytest.raises(gs.FallbackError, match=reason):
        gs.inference(strict=True)(generate)(model)
    return reason


def everything_falls_back_or_says_why(name, model, expected, folder):
    CHANGES[name]()
    reason = generate_falls_back(name, model, expected)
    with torch.no_grad(), pytest.warns(gs.FallbackWarning, match=reason):
        assert torch.equal(gs.inference(model)(expected).logits, model(expected).logits)
    with pytest.warns(gs.FallbackWarning, match=reason):
        gs.warm_up(model)
    for given in (model, folder):
        with pytest.raises(ValueError, match=reason):
            gs.Engine(given)


def only_generate_falls_back(model, expected, folder):
    rename_the_mark_on_a_caller_s_cache(folder)
    generate_falls_back("_is_user_defined", model, expected)
    assert gs.Engine(model).generate(expected[1, :6].tolist(), gs.SamplingParams(4))[0].token_ids == [*expected[1, 6:]]


def only_loading_fails(model, expected, folder):
    remove_module("utils.peft_utils")
    remove("utils.hub", "cached_file")
    assert torch.equal(tiny.generate(model, tiny.prompts(4, 6), max_new_tokens=4), expected)
    with pytest.raises(
        ValueError, match=f"cannot load .*{hf.__version__} .* utils.peft_utils.find_adapter_config_file"
    ):
        gs.Engine(folder)


def a_missing_dependency_is_not_taken_for_a_change(model, expected, folder):
    Path(folder, "masking_utils.py").write_text("import not_installed")
    del sys.modules["transformers.masking_utils"]
    sys.modules["transformers"].__path__.insert(0, folder)
    importlib.invalidate_caches()
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        gs.inference(generate)


def main():
    """Prints the name of each case that passes."""
    torch.set_num_threads(1)
    for module in ("eager.cpu", "eager.cuda", "graphs.capture"):  # slow to import, and free of transformers
        importlib.import_module(f"graphswitch.{module}")
    for name in ("AutoTokenizer", "AutoProcessor"):  # they would import the very names that are then removed
        getattr(hf, name)
    cases = {name: partial(everything_falls_back_or_says_why, name) for name in CHANGES}
    others = only_generate_falls_back, only_loading_fails, a_missing_dependency_is_not_taken_for_a_change
    with tempfile.TemporaryDirectory() as folder:
        tiny.llama().save_pretrained(folder)
        model = hf.AutoModelForCausalLM.from_pretrained(folder)
        expected = generate(model)
        assert "graphswitch.models" not in sys.modules
        for name, case in (cases | {case.__name__: case for case in others}).items():
            child = multiprocessing.get_context("fork").Process(target=case, args=(model, expected, folder))
            child.start(), child.join()
            assert child.exitcode == 0, name
            print(name, flush=True)
