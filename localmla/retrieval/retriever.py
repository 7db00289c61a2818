"""A loaded embedder or reranker. It runs on the CPU, which leaves the VRAM to the chat model."""

import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from localmla.errors import InputError, LocalmlaError, ModelError, ResourceError, refusing_because
from localmla.retrieval.extra import missing_extra
from localmla.retrieval.layout import RetrievalKind, retrieval_kind
from localmla.retrieval.request import RetrievalRequest, Retrieved
from localmla.retrieval.staging import stage

_BATCH_TOKENS = 2048  # with padding. It bounds the memory, and another request's wait
_COUNTED_AT_ONCE = 64  # texts
_UNCUT = {"text": {"truncation": False}}


class Retriever:
    """For one thread at a time. It uses as many threads as torch is set to."""

    def __init__(self, folder: Path) -> None:
        if (kind := retrieval_kind(folder)) is None:
            raise ModelError(f"{folder} is no embedder and no reranker. Name one that is.")
        if advice := missing_extra():
            raise ResourceError(advice)
        self.kind: RetrievalKind = kind
        try:
            self._model = _load(folder, kind)
            self.context: int = self._model.max_seq_length  # tokens, of a text or of a pair
            trial = self.run(RetrievalRequest(["a"], "a" if kind == "reranker" else None, True))
        except LocalmlaError:
            raise
        except Exception as error:  # the libraries raise nothing narrower
            cause = str(error).strip().partition("\n")[0][:300]
            raise ModelError(
                f"sentence-transformers cannot run {folder} ({type(error).__name__}: {cause}). "
                "Download the model again, or choose another."
            ) from None
        self.dimensions = len(trial.vectors[0]) if trial.vectors else 0

    def run(self, request: RetrievalRequest) -> Retrieved:
        [result] = deque(self.steps(request), maxlen=1)
        assert result is not None
        return result

    def steps(self, request: RetrievalRequest) -> Iterator[Retrieved | None]:
        """Yields after each piece of work, so that requests can take turns. The result is last."""
        prompt = self._checked_prompt(request)
        query = request.query
        inputs: list[Any] = [text if query is None else (query, text) for text in request.texts]
        counts: list[int] = []
        for each in inputs:
            features = self._model.preprocess([each], prompt=prompt, processing_kwargs=_UNCUT)
            counts.append(features["input_ids"].shape[-1])
            if counts[-1] > self.context and not request.truncates:
                raise self._too_long(len(counts) - 1, counts[-1])
            if len(counts) % _COUNTED_AT_ONCE == 0:
                yield None
        read = [min(count, self.context) for count in counts]
        results: dict[int, Any] = {}
        for batch in _batches(read):
            rows = self._compute([inputs[index] for index in batch], request, prompt)
            results.update(zip(batch, rows.tolist(), strict=True))
            yield None
        ordered = [results[index] for index in range(len(inputs))]
        vectors, scores = (ordered, []) if query is None else ([], ordered)
        cut = [index for index, count in enumerate(counts) if count > self.context]
        yield Retrieved(vectors, scores, sum(read), cut)

    def _checked_prompt(self, request: RetrievalRequest) -> str | None:
        if (request.query is None) != (self.kind == "embedder"):
            wanted = "embedder" if request.query is None else "reranker"
            raise InputError(f"This model is no {wanted}. Load one that is.")
        with refusing_because("the model has no such prompt, or fewer dimensions"):
            if request.dimensions and request.dimensions > self.dimensions:
                raise InputError(
                    f"dimensions is {request.dimensions}. Choose at most {self.dimensions}."
                )
            prompts: dict[str, str] = self._model.prompts
            if (name := request.prompt_name) is not None and name not in prompts:
                known = f"Choose from {', '.join(prompts)}." if prompts else "Leave it out."
                raise InputError(f"This model has no prompt {name[:100]!r}. {known}")
        return prompts.get(name or self._model.default_prompt_name)

    def _compute(
        self, inputs: list[Any], request: RetrievalRequest, prompt: str | None
    ) -> torch.Tensor:
        settings = {"prompt": prompt, "batch_size": len(inputs), "convert_to_tensor": True}
        rows: torch.Tensor
        if self.kind == "reranker":
            rows = self._model.predict(inputs, activation_fn=torch.nn.Sigmoid(), **settings)
        else:
            rows = self._model.encode(inputs, **settings)[:, : request.dimensions]
            if request.normalizes or request.dimensions:
                rows = torch.nn.functional.normalize(rows)
        if not rows.isfinite().all():
            raise ModelError("The model's result is not finite. Its weights may be damaged.")
        return rows

    def _too_long(self, index: int, count: int) -> InputError:
        subject = f"Text {index}" + (", with the query," if self.kind == "reranker" else "")
        error = InputError(
            f"{subject} has {count} tokens, and this model reads {self.context}. Split it, or set "
            "`truncate` to true to have its end cut off."
        )
        error.reason = f"a text has {count} tokens, and the model reads {self.context}"
        return error


def _load(folder: Path, kind: RetrievalKind) -> Any:
    import sentence_transformers
    import transformers

    transformers.logging.disable_progress_bar()
    opener = (
        sentence_transformers.CrossEncoder
        if kind == "reranker"
        else sentence_transformers.SentenceTransformer
    )
    with tempfile.TemporaryDirectory() as staged:
        stage(folder, Path(staged), dir(transformers))
        model = opener(
            staged,
            device="cpu",
            trust_remote_code=False,
            local_files_only=True,
            model_kwargs={"use_safetensors": True, "dtype": torch.float32},
        )
    if not {"text", "message"}.issuperset(model.modalities):
        raise ModelError("This model reads more than text. Choose one that reads only text.")
    if kind == "reranker" and model.num_labels != 1:
        raise ModelError(
            f"This model sorts texts into {model.num_labels} classes, and a reranker gives one "
            "score. Choose another."
        )
    # The lengths are checked here, so the tokenizer need not warn of them.
    model.tokenizer.deprecation_warnings["sequence-length-is-longer-than-the-specified-maximum"] = 1
    return model


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Indexes, of texts of like length together."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while order:
        size = max(1, _BATCH_TOKENS // max(1, lengths[order[0]]))
        yield order[:size]
        del order[:size]
