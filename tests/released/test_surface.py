"""What a release made public is still there, unchanged. `record.py` says how to add a release."""

import enum
import json
from collections import namedtuple
from dataclasses import make_dataclass

import pytest
import typer
from released import surface
from released.compatibility import breaks
from released.formats import RELEASES

import graphswitch as gs

DESCRIBE = """
import json, torch
from released import surface

torch.set_num_threads(1)
print(json.dumps(surface.describe()))
"""


def test_every_release_keeps_its_public_interface(python):
    today = json.loads(python(DESCRIBE))
    found = {folder.name: breaks(json.loads((folder / "surface.json").read_text()), today) for folder in RELEASES}
    assert "v0.1.0" in found
    assert not any(found.values()), json.dumps(found, indent=2)


def test_what_users_receive_is_of_the_exported_types():
    objects = surface.received()
    for name in ("Result", "Piece", "Job", "Stream", "Stats", "Report", "Scope", "Verification"):
        assert name in gs.__all__
        assert isinstance(objects[name], getattr(gs, name))
    assert isinstance(objects["gs.compare_logits()"], gs.Verification)
    assert isinstance(objects["gs.warm_up()"], gs.Report)


def function(value):
    return {"f": {"parameters": surface.parameters(value)}}


def result(value):
    return surface.result_type("Made", value)


def public(kind):
    return surface.public_class("Made", kind)


def command(callback):
    app = typer.Typer(add_completion=False)
    app.command()(callback)
    return surface.command_line(typer.main.get_command(app), "tool")


def pair(fields, defaults=()):
    return namedtuple("Pair", fields, defaults=defaults)


def record(*fields):
    return make_dataclass("Record", fields)(*fields)


def holding(**members):
    return type("Holder", (), members)


def tool(size=1): ...


SIGNATURE = function(lambda a, b=1, *, c=2: None)
BREAKING = {
    "a removed name": (SIGNATURE, {}),
    "a removed parameter": (SIGNATURE, function(lambda a, b=1: None)),
    "a renamed parameter": (SIGNATURE, function(lambda x, b=1, *, c=2: None)),
    "reordered parameters": (function(lambda a, b: None), function(lambda b, a: None)),
    "an inserted parameter": (SIGNATURE, function(lambda a, new=0, b=1, *, c=2: None)),
    "a parameter before *args": (function(lambda *args: None), function(lambda new=0, *args: None)),
    "a changed default": (SIGNATURE, function(lambda a, b=1, *, c=3: None)),
    "a new required parameter": (SIGNATURE, function(lambda a, b=1, *, c=2, new: None)),
    "now keyword-only": (SIGNATURE, function(lambda a, *, b=1, c=2: None)),
    "now positional-only": (SIGNATURE, function(lambda a, /, b=1, *, c=2: None)),
    "a removed method": (public(holding(close=lambda self: None)), public(holding())),
    "a lost setter": (public(holding(mode=property(id, setattr))), public(holding(mode=property(id)))),
    "a longer result tuple": (result(pair("a b")(1, 2)), result(pair("a b c", [3])(1, 2))),
    "reordered fields": (result(record("a", "b")), result(record("b", "a"))),
    "a changed enum value": (public(enum.IntEnum("E", "A B")), public(enum.IntEnum("E", "B A"))),
    "another base": (public(type("E", (RuntimeError,), {})), public(type("E", (ValueError,), {}))),
    "a renamed flag": (command(tool), command(lambda length=1: None)),
    "a flag's changed default": (command(tool), command(lambda size=2: None)),
    "a new required argument": (command(tool), command(lambda new, size=1: None)),
    "a narrower range": ({"--n": {"range": [1, None]}}, {"--n": {"range": [1, 8]}}),
}
COMPATIBLE = {
    "a new name": (SIGNATURE, SIGNATURE | {"g": {"kind": "module"}}),
    "a new keyword": (SIGNATURE, function(lambda a, b=1, *, new=0, c=2: None)),
    "a new last parameter": (SIGNATURE, function(lambda a, b=1, new=0, *, c=2: None)),
    "a new last field": (result(record("a")), result(record("a", "b"))),
    "a longer tuple that users construct": (public(pair("a b")), public(pair("a b c", [3]))),
    "an attribute that is now a property": (public(holding(rank=0)), public(holding(rank=property(id)))),
    "a new enum member": (public(enum.IntEnum("E", "A")), public(enum.IntEnum("E", "A B"))),
    "a narrower base": (public(type("E", (OSError,), {})), public(type("E", (ConnectionError,), {}))),
    "a new flag": (command(tool), command(lambda new=0, size=1: None)),
}


@pytest.mark.parametrize("change", BREAKING)
def test_a_breaking_change_is_caught(change):
    assert breaks(*BREAKING[change])


@pytest.mark.parametrize("change", COMPATIBLE)
def test_a_compatible_change_is_accepted(change):
    assert breaks(*COMPATIBLE[change]) == []
