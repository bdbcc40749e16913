"""OpenAI's embeddings, and reranking as Cohere and Jina have it."""

import secrets
from base64 import b64encode
from collections.abc import Sequence
from typing import Any, Literal

from .fields import Body, Count, Fields, Json, List, Texts


class EmbeddingBody(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    truncate: bool | None = None
    user: str = ""

    def answer(self, vectors: Sequence[Any], tokens: int) -> Json:
        data = (
            {"object": "embedding", "index": index, "embedding": self._written(v)} for index, v in enumerate(vectors)
        )
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self.model, "usage": usage}

    def _written(self, vector: Any) -> Any:
        if self.encoding_format == "base64":
            return b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class _Document(Fields):
    text: str


class RerankBody(Body):
    query: str
    documents: List[str | _Document]
    top_n: Count | None = None
    return_documents: bool = False
    truncate: bool | None = None
    priority: int = 0  # which changes no answer

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def answer(self, scores: Sequence[float], tokens: int) -> Json:
        texts, results = self.texts, []
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n]:
            document = {"document": {"text": texts[index]}} if self.return_documents else {}
            results.append({"index": index, "relevance_score": scores[index], **document})
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"id": f"rerank-{secrets.token_hex(12)}", "model": self.model, "results": results, "usage": usage}
