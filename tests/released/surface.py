"""Describes the public interface as {name: facts}, through public names and calls alone."""

import dataclasses
import enum
import importlib
import inspect
import tempfile
from importlib.metadata import entry_points
from pathlib import Path

import hypothesis
import tiny
import torch
import typer

import graphswitch as gs

MODULES = ("graphswitch", "graphswitch.ops", "graphswitch.models", "graphswitch.testing")
PROTOCOLS = (
    *("__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__next__", "__aiter__", "__anext__"),
    *("__await__", "__bool__", "__eq__", "__hash__"),
)

# Names with no underscore that neither the manual nor a docstring offers, and which are therefore free to change.
ONLY = {
    "Scope": {"mode", "strict", "invariant", "quantize", "quantize_cache", "report"},
    "Op": {"kernel", "check", "inputs"},
}
INTERNAL = {
    "graphswitch.ops.Quantised": {"matrices"},
    "Quantised": {"matrices"},
    "graphswitch.models.CacheShape": {"of_block"},
    "graphswitch.models.Decoder": {"device", "dtype", "vocab", "most_positions", "stretches_from"},
    "graphswitch.models.Description": {"keeps_no_cache"},
    "graphswitch.models.LlamaLike": {"keeps_no_cache", "body_name"},
}


def describe():
    """It registers an op, which cannot be undone, so give it a process of its own."""
    objects = received() | {"Draw": given_draw()}
    surface = command_line(typer.main.get_command(app()), "graphswitch")
    for name, value in objects.items():
        surface |= result_type(name, value)
    with gs.Engine(tiny.llama()) as engine, gs.OutputQueue() as queue:
        instances = {gs.Engine: engine, gs.OutputQueue: queue}
        for module in map(importlib.import_module, MODULES):
            for short in module.__all__:
                name, value = f"{module.__name__}.{short}", getattr(module, short)
                if inspect.ismodule(value):
                    surface[name] = {"kind": "module"}
                elif not inspect.isclass(value):
                    is_op = isinstance(value, type(objects["Op"]))
                    surface[name] = {"kind": "op" if is_op else "callable", "parameters": parameters(value)}
                elif module is gs and isinstance(objects.get(short), value):
                    surface[name] = {"kind": "class"}  # users receive these, so their constructors are not public
                else:
                    surface |= public_class(name, value, instances.get(value))
    for name, value in vars(gs.models.ForeignModel).items():
        if not name.startswith("_") and isinstance(value, int | str | tuple | None):
            surface[f"graphswitch.models.ForeignModel.{name}"]["default"] = repr(value)
    surface["graphswitch.testing"] = {"kind": "module" if inspect.ismodule(gs.testing) else "attribute"}
    surface["graphswitch.__version__"] = {"kind": type(gs.__version__).__name__}
    return dict(sorted(surface.items()))


def app():
    return entry_points(group="console_scripts")["graphswitch"].load()


def received():
    """One object of each type that a public call hands to the user."""
    model, params = tiny.llama(), gs.SamplingParams(2)
    with gs.Engine(model, tiny.tokenizer(), mode="eager") as engine, engine.stream("a", params) as stream:
        objects = {"Stream": stream, "Piece": next(stream), "Job": engine.submit("a", params)}
        objects |= {"Result": engine.generate("a", params)[0], "Stats": engine.stats, "Report": engine.report}
    with gs.mode("eager") as scope, gs.swap("math") as swap:
        objects |= {"Scope": scope, "gs.swap()": swap, "Op": gs.ops.rescale, "gs.capture()": gs.capture(_twice)}
    verification, comparison = gs.verify(gs.ops.rescale, torch.ones(2, 4), modes=["eager"]), _diverged_logits()
    actual = comparison.modes["actual"]
    objects |= {"Verification": verification, "gs.compare_logits()": comparison}
    objects |= {"ModeResult": verification.modes["eager"], "Flip": actual.flips[0], "Fault": actual.fault}
    return objects | {
        "ForeignStep": _foreign_step(),
        "Quantised": gs.ops.quantise(gs.ops.Dense(torch.ones(16, 32)), 8),
        "gs.models.linears()": gs.models.linears(model.lm_head),
        "gs.warm_up()": gs.warm_up(model, "stock"),
    }


def given_draw():
    draws = []

    @gs.op
    def unchanged(x):
        return x

    @unchanged.inputs
    def _(draw):
        draws.append(draw)
        return {"x": draw.floats(1)}

    hypothesis.find(
        gs.testing.arguments(unchanged), bool, settings=hypothesis.settings(database=None, phases=["generate"])
    )
    return draws[0]


def _twice(x, factor=2):
    return x * factor


def _diverged_logits():
    with tempfile.TemporaryDirectory() as expected, tempfile.TemporaryDirectory() as actual:
        torch.save(torch.tensor([[0.0, 1.0]]), Path(expected, "logits_0.pth"))
        torch.save(torch.tensor([[1.0, 0.0]]), Path(actual, "logits_0.pth"))
        return gs.compare_logits(expected, actual)


def _foreign_step():
    steps = []

    class Flat(gs.models.ForeignModel):
        layers, vocab_size, head_dim = 1, 8, 8

        def forward(self, step, cache):
            steps.append(step)
            return torch.zeros(len(step.seq_lens), self.vocab_size)

    with gs.Engine(Flat(), mode="eager") as engine:
        engine.generate([[1, 2]], gs.SamplingParams(1))
    return steps[0]


def parameters(function):
    """As Python writes them, with `/` and `*` but no annotations."""
    written = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in written):
            written.append("*")
        written.append(str(parameter.replace(annotation=parameter.empty)))
        if parameter.kind is parameter.POSITIONAL_ONLY:
            written = [*(text for text in written if text != "/"), "/"]
    return written


def public_class(name, kind, instance=None):
    """A class that users construct, subclass or catch."""
    facts = {"kind": "class", "bases": _bases(kind)}
    if issubclass(kind, enum.Enum):
        return {name: facts} | {f"{name}.{key}": {"value": member.value} for key, member in kind.__members__.items()}
    if not issubclass(kind, BaseException) and not getattr(kind, "_is_protocol", False):
        facts["parameters"] = parameters(kind)
    return {name: facts} | _members(name, kind, instance)


def result_type(name, value):
    facts = {"kind": "result", "bases": _bases(type(value))}
    if isinstance(value, tuple):
        facts["unpacks to"] = list(value._fields)
    elif dataclasses.is_dataclass(value):
        facts["fields"] = [field.name for field in dataclasses.fields(value)]
    if callable(value):
        facts["parameters"] = parameters(value)
    return {name: facts} | _members(name, type(value), value)


def _is_standard(kind):
    return kind.__module__ in ("builtins", "enum", "typing")


def _bases(kind):
    """Those that an `except` or an `isinstance` could name."""
    known = [getattr(module, name) for module in (gs, gs.models) for name in module.__all__]
    bases = [base for base in kind.__mro__[1:-1] if base.__module__ == "builtins" or base in known]
    return [base.__name__ for base in bases] + ["Enum"] * issubclass(kind, enum.Enum)


def _members(name, kind, instance):
    found = {}
    for owner in reversed(kind.__mro__):
        if not _is_standard(owner):
            found |= dict.fromkeys(inspect.get_annotations(owner)) | dict(vars(owner))
    found = dict.fromkeys(getattr(instance, "__dict__", ())) | found
    members = {}
    for key, value in found.items():
        is_hook = key == "__init_subclass__"
        if key in PROTOCOLS and value is not None:
            members[key] = {"kind": "method"}
        elif (key.startswith("_") and not is_hook) or key in INTERNAL.get(name, ()) or key not in ONLY.get(name, [key]):
            continue
        elif inspect.isfunction(value):
            members[key] = {"kind": "method", "parameters": parameters(value)[1:]}
        elif isinstance(value, classmethod):
            members[key] = {"kind": "class method", "parameters": parameters(value.__func__)[1:]}
        elif instance is None or hasattr(instance, key):
            # To a reader, a property and a plain attribute are the same.
            members[key] = {"kind": "attribute"} | ({"settable": True} if getattr(value, "fset", None) else {})
    return {f"{name}.{key}": facts for key, facts in members.items()}


def command_line(command, name):
    arguments = [param for param in command.params if param.param_type_name == "argument"]
    facts = {"kind": "command", "arguments": [param.name for param in arguments]}
    facts["required"] = sorted(param.opts[0] for param in command.params if param.required)
    if command.context_settings.get("allow_extra_args"):
        facts["passes on the rest"] = True
    surface = {f"$ {name}": facts}
    for param in command.params:
        facts = {"values": 0 if getattr(param, "is_flag", False) else param.nargs, "default": param.default}
        facts |= {"repeats": True} if param.multiple else {}
        facts["range"] = [getattr(param, "min", None), getattr(param, "max", None)]
        surface |= {f"$ {name} {spelling}": facts for spelling in (*param.opts, *param.secondary_opts)}
    for word, inner in getattr(command, "commands", {}).items():
        surface |= command_line(inner, f"{name} {word}")
    return surface
