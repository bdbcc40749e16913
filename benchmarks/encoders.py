"""Embeddings and classifiers, as whole calls from text to result, beside transformers and ONNX Runtime."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers as hf
from command_line import run_parts
from exports import for_onnx_runtime
from inputs import passages
from sentence_transformers import CrossEncoder, SentenceTransformer
from tables import print_against
from timing import fastest, time_settled

import graphswitch as gs

BATCH_SIZES = (1, 4, 32)  # that ONNX Runtime tries. sentence-transformers uses 32.


def onnx_embedder(name: str, model: Any, is_int8: bool) -> Callable[[list[str], int], Any]:
    """It sorts the texts by their exact lengths, and pools and normalises as these models do."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    body = hf.AutoModel.from_pretrained(name, attn_implementation="eager")
    session = onnxruntime.InferenceSession(for_onnx_runtime(name, body, is_int8), options)

    def embed(texts: list[str], batch_size: int) -> Any:
        tokens = model.tokenizer(texts, truncation=True, max_length=model.max_seq_length)["input_ids"]
        order = np.argsort([len(each) for each in tokens])
        vectors = np.empty((len(texts), body.config.hidden_size), np.float32)
        for rows in np.split(order, range(batch_size, len(order), batch_size)):
            mask = np.arange(len(tokens[rows[-1]])) < np.array([len(tokens[row]) for row in rows])[:, None]
            ids = np.full(mask.shape, model.tokenizer.pad_token_id)
            ids[mask] = np.concatenate([tokens[row] for row in rows])
            (hidden,) = session.run(None, {"input_ids": ids, "attention_mask": mask.astype(np.int64)})
            vectors[rows] = (hidden * mask[..., None]).sum(1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def embeddings(name: str, rounds: int) -> None:
    model, texts = SentenceTransformer(name), passages(256)
    encode = partial(model.encode, texts)
    expected = encode()
    for quantize in (None, "int8"):
        onnx = onnx_embedder(name, model, is_int8=quantize is not None)
        best = fastest({size: partial(onnx, texts, size) for size in BATCH_SIZES[:-1]})
        runs = {"graphswitch": gs.inference(quantize=quantize, strict=True)(encode)}
        runs |= {f"ONNX Runtime, batches of {size}": partial(onnx, texts, size) for size in sorted({best, 32})}
        for label, run in runs.items():
            print(f"{label}: the lowest cosine with stock's vector is {(run() * expected).sum(1).min():.6f}")
        if quantize is None:
            runs["stock"] = encode
        print_against(f"{name}, 256 passages, {quantize or 'float32'}", time_settled(runs, rounds), "graphswitch")


def minilm(rounds: int) -> None:
    embeddings("sentence-transformers/all-MiniLM-L6-v2", rounds)


def mpnet(rounds: int) -> None:
    embeddings("sentence-transformers/all-mpnet-base-v2", rounds)


def beside_stock(title: str, run: Callable[[], object], rounds: int) -> None:
    runs = {"graphswitch": gs.inference(strict=True)(run), "stock": run}
    print_against(title, time_settled(runs, rounds), "graphswitch")


def queries(rounds: int) -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, texts = SentenceTransformer(name), passages(100, fewest=3, most=16)
    beside_stock(f"{name}, 100 queries, one at a time", lambda: [model.encode(text) for text in texts], rounds)


def reranker(rounds: int) -> None:
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [("May I sell copies of the work?", text) for text in passages(100)]
    beside_stock(f"{name}, 100 pairs", partial(CrossEncoder(name).predict, pairs), rounds)


def pipeline(rounds: int) -> None:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify = partial(hf.pipeline("text-classification", name), passages(64), batch_size=16)
    beside_stock(f"{name}, unsorted batches of 16", classify, rounds)


if __name__ == "__main__":
    run_parts(__doc__, minilm, mpnet, queries, reranker, pipeline)
