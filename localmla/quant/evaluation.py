"""How far a model's predictions have moved from its original's."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from localmla.chat.encoder import Encoder
from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.reader import Checkpoint, WeightSource
from localmla.engine.kernels.reference import normalize
from localmla.errors import ModelError
from localmla.quant.backends import (
    Backend,
    choose_device,
    exact_backend,
    explained_memory,
    real_backend,
    torch_threads,
)
from localmla.quant.passages import Passage, read_passages
from localmla.quant.results import fingerprint, remembered
from localmla.quant.walk import Walk, load_outer
from localmla.reporting import Reporter

MOST_TOKENS = 32768
_LOGIT_ROWS = 256  # at a time


class Quality(NamedTuple):
    tokens: int  # that were scored
    kernels: str
    kl_mean: float
    kl_p99: float
    top_token_agreement: float
    perplexity: float
    original_perplexity: float


def evaluate_model(
    model: Checkpoint,
    original: Checkpoint,
    text: Path,
    device: str,
    reporter: Reporter,
    threads: int | None = None,
) -> Quality:
    # What a GGUF file's metadata fails to say of the maths is part of what is measured.
    has_gguf = bool(model.gguf or original.gguf)
    compare = _different_sizes if has_gguf else _differences
    if differing := compare(model.architecture, original.architecture):
        raise _unrelated(f"their configs differ in {', '.join(differing)}")
    passages, model_passages = (
        read_passages(text, Encoder(each.folder), original.architecture, MOST_TOKENS)
        for each in (original, model)
    )
    if passages != model_passages:
        cause = "their tokenizers or chat templates make different tokens of this text"
        if not has_gguf:  # such files often have a template of their own
            raise _unrelated(cause)
        reporter.notice(f"Both models get the original's tokens: {cause}.")
    if sum(map(len, passages)) >= MOST_TOKENS - 1:
        reporter.notice(f"Taking {MOST_TOKENS:,} tokens, from all over {text.name}.")
    if any(original.format(entry).quantized for entry in original.inventory):
        reporter.notice("The original is quantized itself. What that has cost is not counted.")
    backend = real_backend(model, choose_device(device, reporter), threads)
    with torch_threads(threads):
        return summarize(score_tokens(model, original, passages, backend, reporter), backend)


def _differences(first: Architecture, second: Architecture) -> list[str]:
    """The names of the fields that differ, in the models or in the first layer that does."""
    pairs: list[tuple[Any, Any]] = [(first, second)]
    pairs += [(a, b) for a, b in zip(first.layers, second.layers, strict=False) if a != b][:1]
    names = (
        field.name
        for ours, theirs in pairs
        for field in dataclasses.fields(ours)
        if getattr(ours, field.name) != getattr(theirs, field.name)
    )
    return [name for name in dict.fromkeys(names) if name not in ("max_context", "layers")]


def _different_sizes(first: Architecture, second: Architecture) -> list[str]:
    def sizes(architecture: Architecture) -> dict[str, object]:
        layers, mixture = architecture.layers, architecture.mixture
        return {
            "vocabulary": architecture.vocabulary,
            "hidden": architecture.hidden,
            "layers": [(type(layer.mixer), layer.mlp.dense_width) for layer in layers],
            "experts": mixture and (mixture.experts, mixture.width),
        }

    return [name for name, size in sizes(first).items() if size != sizes(second)[name]]


@explained_memory()
def score_tokens(
    model: WeightSource,
    original: WeightSource,
    passages: Sequence[Passage],
    backend: Backend,
    reporter: Reporter,
    context: int | None = None,
) -> list[Tensor]:
    """For each passage, `[KL, same top token and both losses, scored tokens]`.

    Its first `context` tokens, or else its first half as in llama.cpp's measure, are not scored.
    The original runs in float32, and its last residual is kept for the next model.
    """
    exact = exact_backend(backend.device)
    order = sorted(range(len(passages)), key=lambda number: len(passages[number]))
    passages = [passages[number] for number in order]
    wanted = remembered(
        "residual",
        (fingerprint(original, reporter), passages),
        lambda: _last_residual(original, passages, exact, "original", reporter),
        reporter,
    )
    found = _last_residual(model, passages, backend, "model", reporter)
    following = [_to_predict(passage, context) for passage in passages]
    table = _compare(model, found, original, wanted, torch.cat(following), backend, reporter)
    parts = table.split([int((tokens >= 0).sum()) for tokens in following], 1)
    return [parts[place] for place in sorted(range(len(order)), key=order.__getitem__)]


def divergences(
    models: Iterable[WeightSource],
    original: WeightSource,
    passages: Sequence[Passage],
    backend: Backend,
) -> Iterator[float]:
    """Each model's mean KL over all tokens. The original runs on the same kernels."""
    passages, quiet = sorted((each for each in passages if len(each) > 1), key=len), Reporter()
    wanted = _last_residual(original, passages, backend, "original", quiet)
    following = torch.cat([_to_predict(passage, 0) for passage in passages])
    for model in models:
        found = _last_residual(model, passages, backend, "model", quiet)
        yield float(_compare(model, found, original, wanted, following, backend, quiet)[0].mean())


def summarize(scores: Sequence[Tensor], backend: Backend) -> Quality:
    kl, same, model_loss, original_loss = torch.cat(list(scores), 1).double()
    return Quality(
        tokens=len(kl),
        kernels=backend.kernels().name,
        kl_mean=float(kl.mean()),
        kl_p99=float(kl.quantile(0.99)),
        top_token_agreement=float(same.mean()),
        perplexity=_perplexity(model_loss),
        original_perplexity=_perplexity(original_loss),
    )


def _last_residual(
    source: WeightSource,
    passages: Sequence[Passage],
    backend: Backend,
    title: str,
    reporter: Reporter,
) -> Tensor:
    with reporter.task(f"Running the {title}", len(source.architecture.visits)) as advance:
        walk = Walk(source, passages, backend)
        for number in source.architecture.visits:
            walk.run_layer(number)
            advance(1)
    return walk.hidden().cpu()


def _compare(
    model: WeightSource,
    found: Tensor,
    original: WeightSource,
    wanted: Tensor,
    following: Tensor,
    backend: Backend,
    reporter: Reporter,
) -> Tensor:
    """`[KL, same top token and both losses, predicted tokens]`."""
    device, kernels = backend.device, backend.kernels()
    ours, theirs = load_outer(model, device), load_outer(original, device)
    head, norm = theirs.head.expand(), theirs.final_norm
    cap = original.architecture.logit_cap
    del theirs
    scored = torch.where(following >= 0)[0]
    scores = []
    with reporter.task("Comparing", len(scored)) as advance:
        for rows in scored.split(_LOGIT_ROWS):
            measured = ours.head_logits(kernels, found[rows].to(device)).log_softmax(1)
            true = normalize(wanted[rows].to(device), norm) @ head.T
            true = (true.div_(cap).tanh_().mul_(cap) if cap else true).log_softmax(1)
            tokens = following[rows, None].to(device)
            losses = (-logs.gather(1, tokens)[:, 0] for logs in (measured, true))
            kl = (true.exp() * (true - measured)).sum(1).clamp_(min=0)
            same = (measured.argmax(1) == true.argmax(1)).float()
            scores.append(torch.stack([kl, same, *losses]))
            advance(len(rows))
    if not (table := torch.cat(scores, 1).cpu()).isfinite().all():
        raise ModelError("A logit is NaN or infinite. Check both models with `localmla verify`.")
    return table


def _to_predict(passage: Passage, context: int | None) -> Tensor:
    """The token after each, or -1 where that is not scored."""
    skipped = min(len(passage) // 2 if context is None else context, len(passage) - 2)
    return torch.tensor([-1] * skipped + passage[skipped + 1 :] + [-1])


def _perplexity(losses: Tensor) -> float:
    return math.exp(min(float(losses.mean()), 700))  # JSON has no infinity


def _unrelated(cause: str) -> ModelError:
    return ModelError(
        f"These are not versions of one model: {cause}. Give --against the original that the "
        "model was made from; `localmla show MODEL` names it."
    )
