import chatting
import pytest
from server.hosting import hosted

import graphswitch as gs
from graphswitch.server.protocols.fields import Sampling


@pytest.fixture(scope="module")
def server():
    with (
        gs.Engine(chatting.model(), chatting.tokenizer(), mode="replay", strict=True) as engine,
        hosted(engine) as made,
    ):
        yield made


@pytest.fixture
def says(monkeypatch):
    """From then on, the model gives that reply to every request."""
    params = Sampling.params

    def script(text):
        def scripted(*args, **more):
            return params(*args, logits_processors=chatting.saying(text, chatting.tokenizer()), **more)

        monkeypatch.setattr(Sampling, "params", scripted)

    return script


@pytest.fixture
def prompts(monkeypatch):
    """The text of each conversation's prompt."""
    texts, chat_turn = [], gs.Engine.chat_turn

    def noting(engine, *args, **options):
        turn = chat_turn(engine, *args, **options)
        texts.append(engine.tokenizer.decode(turn.token_ids))
        return turn

    monkeypatch.setattr(gs.Engine, "chat_turn", noting)
    return texts
