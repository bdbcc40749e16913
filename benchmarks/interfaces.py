"""One feature's work through each interface that users call."""

import json
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import exports
import torch
import transformers as hf
from contenders import Work
from features import Feature
from hosting import complete, listening

import graphswitch as gs

DECORATOR, DIRECT, ENGINE, SERVER, COMMAND = INTERFACES = "decorator", "direct calls", "engine", "server", "command"
STOCK = "stock"
_IMAGE_TOKENS, _IMAGE_SIDE = 64, 512
_first_ids = count(2000)


def loaded(feature: Feature) -> Any:
    kind = hf.AutoModelForImageTextToText if feature.has_image else hf.AutoModelForCausalLM
    model = kind.from_pretrained(exports.checkpoint(feature.model), dtype=feature.engine.get("dtype", "bfloat16"))
    if not feature.has_adapter:
        return model
    import peft

    lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(model, lora).eval()


@contextmanager
def ways_to_run(feature: Feature, model: Any, wanted: Collection[str]) -> Iterator[dict[str, Callable[[Work], Any]]]:
    """Stock, and those of the wanted interfaces that have the feature, all in the default mode."""
    lossy = {name: value for name, value in feature.engine.items() if name != "dtype"}
    switched = gs.inference(strict=True, **lossy)
    stock = partial(by_hand if feature.generate is None else _generate, feature, model)
    ways: dict[str, Callable[[Work], Any]] = {STOCK: stock}
    if feature.generate is not None:
        ways[DECORATOR] = switched(stock)
    if not feature.generate:
        ways[DIRECT] = switched(partial(by_hand, feature, model))
    with ExitStack() as stack:
        if ENGINE in wanted and feature.params is not None:
            engine = stack.enter_context(gs.Engine(model, strict=True, **lossy))
            ways[ENGINE] = partial(_on_engine, feature, engine)
        if SERVER in wanted and feature.fields is not None:
            port, _ = stack.enter_context(listening(*_command("serve", feature), "--strict"))
            ways[SERVER] = partial(_on_server, feature, port)
        if feature.fields is not None and not feature.scores_prompts:
            ways[COMMAND] = partial(_on_command_line, feature)
        yield {name: way for name, way in ways.items() if name in wanted}


def _new_prompts(work: Work) -> list[list[int]]:
    """No two rows or calls share a prefix."""
    return [[next(_first_ids), *prompt[1:]] for prompt in work.prompts]


def _inputs(feature: Feature, model: Any, work: Work) -> dict[str, Any]:
    ids = torch.tensor(_new_prompts(work))
    if not feature.has_image:
        return {"input_ids": ids}
    ids = torch.cat([ids, ids.new_full((work.rows, _IMAGE_TOKENS), model.config.image_token_id), ids[:, :1]], 1)
    return {"input_ids": ids, "pixel_values": torch.rand(work.rows, 1, 3, _IMAGE_SIDE, _IMAGE_SIDE, dtype=model.dtype)}


def _generate(feature: Feature, model: Any, work: Work) -> None:
    inputs = _inputs(feature, model, work)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    model.generate(**inputs, max_new_tokens=work.new_tokens, eos_token_id=None, **(feature.generate or {}))


@torch.no_grad()
def by_hand(feature: Feature, model: Any, work: Work) -> None:
    inputs = _inputs(feature, model, work)
    if feature.scores_prompts:
        model(**inputs, use_cache=False).logits.log_softmax(-1).gather(2, inputs["input_ids"].roll(-1, 1)[..., None])
        return
    for _ in range(work.new_tokens):
        output = model(**inputs, use_cache=True, logits_to_keep=1)
        inputs = {"input_ids": output.logits.argmax(-1), "past_key_values": output.past_key_values}


def _on_engine(feature: Feature, engine: gs.Engine, work: Work) -> None:
    engine.generate(_new_prompts(work), gs.SamplingParams(work.new_tokens, ignore_eos=True, **(feature.params or {})))


def _on_server(feature: Feature, port: int, work: Work) -> None:
    body = {"prompt": _new_prompts(work), "max_tokens": work.new_tokens, "ignore_eos": True, "temperature": 0}
    complete(port, model=exports.checkpoint(feature.model), **body | dict(feature.fields or {}))


def _on_command_line(feature: Feature, work: Work) -> None:
    fields = {"max_new_tokens": work.new_tokens, "ignore_eos": True, **(feature.params or {})}
    lines = "".join(json.dumps({"input_ids": prompt} | fields) + "\n" for prompt in _new_prompts(work))
    command = *_command("generate", feature), "--input", "-"
    if (done := subprocess.run(command, input=lines, text=True, capture_output=True)).returncode:
        raise SystemExit(f"the command failed on {feature.name}: {done.stderr}")


def _command(name: str, feature: Feature) -> list[str]:
    flags = (f"--{option.replace('_', '-')}={value}" for option, value in feature.engine.items())
    return [sys.executable, "-m", "graphswitch", name, "--model", exports.checkpoint(feature.model), *flags]
