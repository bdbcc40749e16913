"""`revision` and `subfolder`, on a repository in a cache of the test's own."""

import chatting
import huggingface_hub
import pytest
from typer.testing import CliRunner

import graphswitch as gs
from graphswitch.checkpoints.revisions import resolved
from graphswitch.cli import app
from graphswitch.models import internals

NAME, COMMIT = "owner/model", "a" * 40


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    repository = tmp_path / "models--owner--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/old").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    chatting.saved(repository / "snapshots" / COMMIT / "small", max_position_embeddings=77)
    chatting.saved(repository / "snapshots" / COMMIT, max_position_embeddings=99)
    return repository / "snapshots" / COMMIT


def test_each_picks_its_checkpoint(snapshot):
    for name, where, context in [
        (NAME, {"revision": "old"}, 99),
        (NAME, {"revision": COMMIT, "subfolder": "small"}, 77),
        (snapshot, {"subfolder": "small"}, 77),
    ]:
        with gs.Engine(name, **where) as engine:
            assert engine.context_length == context and engine.tokenizer is not None


def test_a_command_takes_them_and_another_template(snapshot):
    (template := snapshot / "other.jinja").write_text("{{ 'x' * 70 }}{{ messages[0].content }}")
    flags = "--model", NAME, "--revision", "old", "--subfolder", "small", "--chat-template", str(template)
    for mode in ("eager", "stock"):
        result = CliRunner().invoke(app, ["generate", "Hi", *flags, "--mode", mode])
        assert "context of 77 tokens" in result.output and "72" in result.output


def test_what_is_not_there_is_named(snapshot):
    for name, where, message in [
        (NAME, {"revision": "old", "subfolder": "large"}, "large/config.json at the revision old"),
        (snapshot, {"subfolder": "large"}, "has no folder large"),
        (snapshot, {"revision": "old"}, "is on this machine"),
        (chatting.model(), {"revision": "old"}, "given by name"),
    ]:
        with pytest.raises(ValueError, match=message):
            gs.Engine(name, **where)


def test_a_revisions_named_templates_are_fetched_too(snapshot, monkeypatch):
    asked, fetch = [], internals.cached_file
    monkeypatch.setattr(internals, "list_repo_templates", lambda *_, **__: ["tool_use.jinja"], raising=False)
    monkeypatch.setattr(
        internals, "cached_file", lambda *given, **more: asked.append(given[1]) or fetch(*given, **more)
    )
    assert resolved(NAME, "old", None) == str(snapshot)
    assert "additional_chat_templates/tool_use.jinja" in asked
