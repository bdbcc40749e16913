import document_chat

import graphswitch as gs

DOCUMENT = "The lighthouse was built in 1821, and its lamp is 40 metres above the sea. " * 16


def test_a_later_question_reuses_the_document_and_is_answered_from_it(smol):
    chat = document_chat.DocumentChat(*smol, DOCUMENT)
    assert "1821" in chat.ask("When was the lighthouse built?", 16)
    with gs.mode(strict=True) as scope:
        assert "40" in chat.ask("How high is its lamp?", 24)
    assert scope.report.reused_tokens >= len(smol[1](DOCUMENT)["input_ids"])
