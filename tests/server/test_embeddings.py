"""A vector is what sentence-transformers' `encode` gives."""

import json
import socket
import threading

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from server.hosting import NAME, eventually, hosted
from transformers import BertModel, PreTrainedModel

from graphswitch.server.embeddings import Embedder, is_embedding_model

MINI = "sentence-transformers/all-MiniLM-L6-v2"


def test_embeddings_are_sentence_transformers_own():
    name, texts = MINI, ["A cat sat.", "Quite another matter, and a longer one."]
    assert is_embedding_model(name) and not is_embedding_model("openai-community/gpt2")
    stock = SentenceTransformer(name, device="cpu")
    with hosted(Embedder(name, "replay", "cpu", None, None)) as server:
        packed = server.api.embeddings.create(model=NAME, input=texts)
        vectors = [each.embedding for each in packed.data]
        torch.testing.assert_close(torch.tensor(vectors), stock.encode(texts, convert_to_tensor=True))
        ids = stock.tokenizer(texts)["input_ids"]
        assert (
            server.api.embeddings.create(model=NAME, input=ids[1], encoding_format="float").data[0].embedding
            == vectors[1]
        )
        assert packed.usage.total_tokens == sum(map(len, ids))
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):  # as tiktoken spells a sentence
            server.api.embeddings.create(model=NAME, input=[[4438, 1790, 1587, 433, 2853, 30]])
        for fields in ({"input": "word " * 300}, {"input": ""}, {"input": [10**6]}, {"input": "a", "dimensions": 8}):
            with pytest.raises(openai.BadRequestError, match=list(fields)[-1]):
                server.api.embeddings.create(model=NAME, **fields)
        with pytest.raises(openai.BadRequestError, match="only makes embeddings"):
            server.api.completions.create(model=NAME, prompt="a")


def test_all_that_a_model_was_saved_with_applies_and_its_prompt_counts_towards_the_limit(tmp_path):
    saved = SentenceTransformer(
        MINI, device="cpu", prompts={"q": "Find this: "}, default_prompt_name="q", truncate_dim=16
    )
    saved.max_seq_length = 8
    saved.set_pooling_include_prompt(False)
    saved.save(str(tmp_path))
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode("Where is Oslo", convert_to_tensor=True)
    with hosted(Embedder(str(tmp_path), "replay", "cpu", None, None)) as server:
        (tmp_path / "model.safetensors").write_bytes(b"")
        answer = server.api.embeddings.create(model=NAME, input="Where is Oslo")
        torch.testing.assert_close(torch.tensor(answer.data[0].embedding), expected)
        assert answer.usage.total_tokens == 8
        with pytest.raises(openai.BadRequestError, match="from 1 to 8 tokens"):
            server.api.embeddings.create(model=NAME, input="Where is Oslo?")


def test_a_reranker_and_a_model_that_is_not_whole_are_refused(tmp_path):
    CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu").save(str(tmp_path / "reranker"))
    with pytest.raises(ValueError, match="made for reranking"):
        is_embedding_model(tmp_path / "reranker")
    SentenceTransformer(MINI, device="cpu").save(str(folder := tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 5}))
    with pytest.raises(ValueError, match="no place for"):
        Embedder(str(folder), "replay", "cpu", None, None)
    kept = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items() if ".4." not in name}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="it lacks"):
        Embedder(str(folder), "replay", "cpu", None, None)


def test_the_model_is_loaded_once_and_transformers_is_left_as_it_was(monkeypatch):
    made, post_init, stock = [], BertModel.post_init, vars(PreTrainedModel)["from_pretrained"]
    monkeypatch.setattr(BertModel, "post_init", lambda model: made.append(model) or post_init(model))
    Embedder(MINI, "replay", "cpu", None, None)
    assert len(made) == 1
    assert vars(PreTrainedModel)["from_pretrained"] is stock


def test_a_long_request_takes_turns_with_others_and_ends_when_its_client_leaves(monkeypatch):
    def encode(self, text):
        encoded.append(text)
        threading.Event().wait(0.02)
        return real(self, text)

    encoded, real = [], Embedder._encode
    monkeypatch.setattr(Embedder, "_encode", encode)
    body = json.dumps({"model": NAME, "input": ["long"] * 2048}).encode()
    with hosted(Embedder(MINI, "replay", "cpu", None, None), most=2) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(
                b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
            )
            eventually(lambda: encoded)
            assert server.api.embeddings.create(model=NAME, input="short").data
        eventually(lambda: 'status="499"' in server.http.get("/metrics").text)
    assert len(encoded) < 1000
