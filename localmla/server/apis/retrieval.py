"""`/v1/embeddings` as OpenAI has it, and `/v1/rerank` as Cohere and Jina have it."""

import base64
import struct
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, field_validator

from localmla.retrieval.request import RetrievalRequest, Retrieved
from localmla.server.apis.fields import Fields, Json, Many, ModelName
from localmla.server.apis.unsupported import RETRIEVAL_RULES, refuse_unsupported
from localmla.server.apis.writer import new_id


class Retrieval(Fields):
    model: ModelName = ""
    truncate: bool = False  # Ollama and Text Embeddings Inference
    truncate_prompt_tokens: Literal[-1] | None = None  # vLLM, for the model's own length
    prompt_name: str | None = None

    @classmethod
    def prepared(cls, given: Json) -> Json:
        refuse_unsupported(fields := super().prepared(given), RETRIEVAL_RULES)
        return fields

    def request_for(self, texts: Sequence[str], **fields: Any) -> RetrievalRequest:
        truncates = self.truncate or self.truncate_prompt_tokens is not None
        return RetrievalRequest(texts, truncates=truncates, prompt_name=self.prompt_name, **fields)


class Embedding(Retrieval):
    dimensions: int = Field(0, ge=0)  # 0 keeps all

    def request_for(self, texts: Sequence[str], **fields: Any) -> RetrievalRequest:
        return super().request_for(texts, dimensions=self.dimensions or None, **fields)


class EmbeddingsRequest(Embedding):
    input: str | Many[str]
    encoding_format: Literal["float", "base64"] = "float"

    @field_validator("input", mode="before")
    @classmethod
    def _is_text(cls, given: Any) -> Any:
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise ValueError(
                "Send text, since token ids would be those of another model. LangChain's "
                "OpenAIEmbeddings does with `check_embedding_ctx_length=False`."
            )
        return given

    def to_request(self) -> RetrievalRequest:
        return self.request_for([self.input] if isinstance(self.input, str) else self.input)

    def reply(self, model: str, result: Retrieved) -> Json:
        written = _packed if self.encoding_format == "base64" else list
        data = [
            {"object": "embedding", "index": index, "embedding": written(vector)}
            for index, vector in enumerate(result.vectors)
        ]
        return {"object": "list", "data": data, "model": model, **_usage(result)}


class Document(Fields):
    text: str


class RerankRequest(Retrieval):
    query: str
    documents: Many[str | Document]
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = False

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def to_request(self) -> RetrievalRequest:
        return self.request_for(self.texts, query=self.query)

    def reply(self, model: str, result: Retrieved) -> Json:
        ranked, texts = sorted(enumerate(result.scores), key=lambda pair: -pair[1]), self.texts
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": texts[index]}} if self.return_documents else {})
            for index, score in ranked[: self.top_n or None]
        ]
        return {"id": new_id("rerank-"), "model": model, "results": results, **_usage(result)}


def truncation_mark(result: Retrieved) -> Json:
    return {"truncated": result.truncated} if result.truncated else {}


def _usage(result: Retrieved) -> Json:
    usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
    return {"usage": usage, **truncation_mark(result)}


def _packed(vector: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
