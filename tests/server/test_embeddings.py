"""A vector is what sentence-transformers' `encode` gives, and a score is what its `predict` gives."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import chatting
import openai
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from server.hosting import NAME, eventually, hosted
from transformers import AutoTokenizer, BertModel, PreTrainedModel

import graphswitch as gs
from graphswitch.server.retrieval.encoders import Embedder, EncoderOptions, Reranker
from graphswitch.server.retrieval.loading import retrieval_task

MINI = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
OPTIONS = EncoderOptions("replay", "cpu")


def test_embeddings_are_sentence_transformers_own():
    name, texts = MINI, ["A cat sat.", "Quite another matter, and a longer one."]
    assert list(map(retrieval_task, (name, MARCO, "openai-community/gpt2"))) == ["embeddings", "reranking", None]
    stock = SentenceTransformer(name, device="cpu")
    with hosted(Embedder(name, OPTIONS)) as server:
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
        for fields in ({"input": "word " * 300}, {"input": ""}, {"input": [10**6]}, {"input": "a", "dimensions": 385}):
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
    with hosted(Embedder(str(tmp_path), OPTIONS)) as server:
        (tmp_path / "model.safetensors").write_bytes(b"")
        answer = server.api.embeddings.create(model=NAME, input="Where is Oslo")
        torch.testing.assert_close(torch.tensor(answer.data[0].embedding), expected)
        assert answer.usage.total_tokens == 8
        with pytest.raises(openai.BadRequestError, match="from 1 to 8 tokens"):
            server.api.embeddings.create(model=NAME, input="Where is Oslo?")


def test_dimensions_and_truncation_are_the_library_s():
    stock, long = SentenceTransformer(MINI, device="cpu"), "Many words. " * 50_000
    with hosted(Embedder(MINI, OPTIONS), others={"cuts": Embedder(MINI, OPTIONS._replace(truncates=True))}) as server:
        embed = server.api.embeddings.create
        vector = embed(model=NAME, input="Oslo", dimensions=32).data[0].embedding
        expected = stock.encode("Oslo", truncate_dim=32, normalize_embeddings=True, convert_to_tensor=True)
        torch.testing.assert_close(torch.tensor(vector), expected)
        for answer in (embed(model=NAME, input=long, extra_body={"truncate": True}), embed(model="cuts", input=long)):
            torch.testing.assert_close(
                torch.tensor(answer.data[0].embedding), stock.encode(long, convert_to_tensor=True)
            )
            assert answer.usage.total_tokens == 256
        with pytest.raises(openai.BadRequestError, match="--truncate"):
            embed(model="cuts", input=long, extra_body={"truncate": False})
        tokens = server.http.post("/tokenize", json={"model": NAME, "prompt": long[:3000]}).json()
        assert (tokens["tokens"], tokens["max_model_len"]) == (stock.tokenizer.encode(long[:3000]), 256)


def test_a_static_embedding(tmp_path):
    table = StaticEmbedding(AutoTokenizer.from_pretrained(MINI), embedding_dim=16)
    SentenceTransformer(modules=[table], device="cpu").save(str(tmp_path))
    texts = ["Where is Oslo?", "Here."]
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(texts, convert_to_tensor=True)
    with hosted(Embedder(str(tmp_path), OPTIONS)) as server:
        answer = server.api.embeddings.create(model=NAME, input=texts)
    torch.testing.assert_close(torch.tensor([each.embedding for each in answer.data]), expected)
    assert answer.usage.total_tokens == 6


def test_a_reranker_beside_a_chat_model():
    query, texts = "Where is Oslo?", ["Cats sleep.", "Oslo is the capital of Norway.", "Bergen is in Norway. " * 200]
    expected = CrossEncoder(MARCO, device="cpu").predict([(query, text) for text in texts])
    engine = gs.Engine(chatting.model(), chatting.tokenizer())
    with engine, hosted(engine, others={"marco": Reranker(MARCO, OPTIONS)}) as server:
        body = {"model": "marco", "query": query, "documents": [texts[0], {"text": texts[1]}, texts[2]]}
        assert "documents[2] must have from 1 to 512" in server.http.post("/v1/rerank", json=body).text
        answer = server.http.post("/v1/rerank", json=body | {"truncate": True, "top_n": 2, "return_documents": True})
        assert answer.json()["results"] == [
            {"index": i, "relevance_score": pytest.approx(expected[i], abs=1e-4), "document": {"text": texts[i]}}
            for i in (1, 2)
        ]
        assert "use 'marco'" in server.http.post("/v2/rerank", json=body | {"model": NAME}).text
        assert [model.id for model in server.api.models.list()] == [NAME, "marco"]
        assert server.api.completions.create(model=NAME, prompt="a").choices


def test_clients_share_batches_and_get_the_bits_that_they_get_alone(monkeypatch):
    def ask(text):
        return server.api.embeddings.create(model=NAME, input=text).data[0].embedding

    texts, sizes, real = [f"{n} " + "and so on " * (n * 7 % 80) for n in range(32)], [], Embedder._compute
    monkeypatch.setattr(Embedder, "_compute", lambda self, inputs: sizes.append(len(inputs)) or real(self, inputs))
    with hosted(Embedder(MINI, OPTIONS)) as server, ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, texts)) == list(map(ask, texts))
    assert max(sizes) > 1


def test_a_model_that_is_not_whole_is_refused(tmp_path):
    SentenceTransformer(MINI, device="cpu").save(str(folder := tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 5}))
    with pytest.raises(ValueError, match="no place for"):
        Embedder(str(folder), OPTIONS)
    kept = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items() if ".4." not in name}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="it lacks"):
        Embedder(str(folder), OPTIONS)


def test_the_model_is_loaded_once_and_transformers_is_left_as_it_was(monkeypatch):
    made, post_init, stock = [], BertModel.post_init, vars(PreTrainedModel)["from_pretrained"]
    monkeypatch.setattr(BertModel, "post_init", lambda model: made.append(model) or post_init(model))
    Embedder(MINI, OPTIONS).close()
    assert len(made) == 1
    assert vars(PreTrainedModel)["from_pretrained"] is stock


def test_a_long_request_takes_turns_with_others_and_ends_when_its_client_leaves(monkeypatch):
    def compute(self, inputs):
        encoded.extend(inputs)
        threading.Event().wait(0.02)
        return real(self, inputs)

    encoded, real = [], Embedder._compute
    monkeypatch.setattr(Embedder, "_compute", compute)
    body = json.dumps({"model": NAME, "input": ["long " * 200] * 2048}).encode()
    with hosted(Embedder(MINI, OPTIONS), most=2) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(
                b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
            )
            eventually(lambda: len(encoded) > 1)
            assert server.api.embeddings.create(model=NAME, input="short").data
        eventually(lambda: 'status="499"' in server.http.get("/metrics").text)
    assert len(encoded) < 1000
