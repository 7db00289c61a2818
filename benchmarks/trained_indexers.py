"""What `benchmarks.trained` adds for sparse attention: a task for the indexer, and its training."""

import contextlib
import copy
import inspect
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import Module, functional

# Tokens past ASCII are questions, one for each name, and then facts, which give a name a value.
QUESTIONS, NAMES, VALUES, FACT_TOKENS, SHARE_OF_QUESTIONS = 128, 8, 4, 16, 0.5
INDEX_QUERIES = re.compile(r"indexer\.(index_qk_proj|wq_b|q_b_proj)\.weight$")


def with_questions(text: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs and labels for rows of bytes, with facts, and questions in the last quarter.

    A minute of Python teaches a model to read little but the last few lines. A question's answer
    is its name's fact. That is only a label, never the next input, so it must come from far back.
    """
    (rows, length), labels = text.shape, text.long() % QUESTIONS
    facts = QUESTIONS + NAMES * (1 + torch.randint(VALUES, (rows, NAMES))) + torch.arange(NAMES)
    first_question = length * 3 // 4
    starts = torch.rand(rows, first_question // FACT_TOKENS).argsort()[:, :NAMES] * FACT_TOKENS
    for offset in range(FACT_TOKENS):
        labels.scatter_(1, starts + offset, facts)
    asks, names = torch.rand(text.shape) < SHARE_OF_QUESTIONS, torch.randint(NAMES, text.shape)
    asks[:, :first_question] = asks[:, -1] = False
    inputs = labels.where(~asks, QUESTIONS + names)
    labels[asks.roll(1, 1)] = facts.gather(1, names)[asks]
    return inputs, labels


def answer_loss(logits: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
    """Of the questions alone, which the text would outweigh."""
    answers = labels.roll(-1, 1).masked_fill(~_asks(inputs), -100)
    return functional.cross_entropy(logits.flatten(0, 1), answers.flatten())


def index_queries(model: Module) -> list[Tensor]:
    return [tensor for name, tensor in model.state_dict().items() if INDEX_QUERIES.search(name)]


def with_other_keys(model: Module) -> Module:
    """A copy in which each indexer reads its input backwards."""
    other = copy.deepcopy(model)
    for matrix in index_queries(other):
        matrix.copy_(matrix.flip(1))
    return other


@contextlib.contextmanager
def indexer_losses(model: Any, inputs: Tensor) -> Iterator[list[Tensor]]:
    """Meanwhile a pass over `inputs` lists two losses for each layer that chooses its keys.

    One draws a question's attention to its fact, which recurrent layers would otherwise recall
    first. The other teaches the indexer, whose choice has no gradient, to foresee that attention,
    as DeepSeek's was taught.
    """
    losses: list[Tensor] = []
    if not index_queries(model):
        yield losses
        return
    source, scores = sys.modules[type(model).__module__], []
    select = source.select_topk_indices

    def note_scores(found: Tensor, budget: int) -> Tensor:
        scores[:] = [found]
        return select(found.detach(), budget)

    def add_losses(attention: Module, _: Any, outputs: tuple[Tensor, ...]) -> None:
        weights = _by_group(outputs[1].mean(1), scores[0].shape[2])
        losses.extend((_recall_loss(weights, inputs), _foresight_loss(scores[0], weights.detach())))

    model.set_attn_implementation("eager")  # which returns its weights
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(source, "select_topk_indices", note_scores))
        for name, module in model.named_modules():
            if name.endswith(".indexer"):
                stack.enter_context(mock.patch.object(module, "forward", partial(_apart, module)))
            elif name.endswith(".self_attn") and _chooses(module):
                stack.enter_context(module.register_forward_hook(add_losses))
        yield losses


def _asks(inputs: Tensor) -> Tensor:
    return (inputs >= QUESTIONS) & (inputs < QUESTIONS + NAMES)


def _chooses(attention: Module) -> bool:
    return getattr(attention, "skip_topk", False) or bool(index_queries(attention))


def _apart(indexer: Module, *arguments: Any, **named: Any) -> Tensor:
    """With gradients, which transformers turns off, but none for its inputs."""

    def detached(value: Any) -> Any:
        return value.detach() if isinstance(value, Tensor) else value

    named = {name: detached(value) for name, value in named.items()}
    return inspect.unwrap(type(indexer).forward)(indexer, *map(detached, arguments), **named)


def _by_group(weights: Tensor, groups: int) -> Tensor:
    """Attention's weights, `[rows, tokens, keys]`, for the groups that an indexer scores."""
    if weights.shape[2] > (tokens := weights.shape[1]):  # DeepSeek-V4's follow its window's
        return weights[..., tokens:]
    return weights.unflatten(2, (groups, -1)).sum(3)


def _recall_loss(weights: Tensor, inputs: Tensor) -> Tensor:
    keys = inputs[:, None, :: inputs.shape[1] // weights.shape[2]]
    is_its_fact = (keys >= QUESTIONS + NAMES) & ((keys - inputs[..., None]) % NAMES == 0)
    surprise = -((weights * is_its_fact).sum(2) + 1e-6).log()
    return (surprise * _asks(inputs)).mean()


def _foresight_loss(scores: Tensor, weights: Tensor) -> Tensor:
    """`scores` are -inf for groups that are out of sight."""
    is_hidden = scores.isinf()
    foreseen = scores.masked_fill(is_hidden, -1e4).log_softmax(2)
    return -(weights.masked_fill(is_hidden, 0) * foreseen).sum(2).mean()
