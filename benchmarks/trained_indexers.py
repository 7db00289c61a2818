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
from torch.nn import Module

# Tokens past ASCII are questions, one for each name, and then facts, which give a name a value.
QUESTIONS, NAMES, VALUES, FACT_TOKENS, SHARE_OF_QUESTIONS = 128, 8, 4, 16, 0.25
INDEX_QUERIES = re.compile(r"indexer\.(index_qk_proj|wq_b|q_b_proj)\.weight$")


def with_questions(text: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs and labels for rows of bytes, with facts in one half and questions in the next.

    A minute of Python teaches a model to read little but the last few lines. A question's answer
    is its name's fact. That is only a label, never the next input, so it must come from far back.
    """
    (rows, length), labels = text.shape, text.long() % QUESTIONS
    inputs, values = labels.clone(), torch.randint(VALUES, (rows, NAMES))
    facts = QUESTIONS + NAMES * (1 + values) + torch.arange(NAMES)
    starts = torch.rand(rows, length // 2 // FACT_TOKENS).argsort()[:, :NAMES] * FACT_TOKENS
    for offset in range(FACT_TOKENS):
        inputs.scatter_(1, starts + offset, facts)
    asks, names = torch.rand(text.shape) < SHARE_OF_QUESTIONS, torch.randint(NAMES, text.shape)
    asks[:, : length // 2] = asks[:, -1] = False
    inputs[asks] = QUESTIONS + names[asks]
    labels[asks.roll(1, 1)] = facts.gather(1, names)[asks]
    return inputs, labels


def index_queries(model: Module) -> list[Tensor]:
    return [tensor for name, tensor in model.state_dict().items() if INDEX_QUERIES.search(name)]


def with_other_keys(model: Module) -> Module:
    """A copy in which each indexer reads its input backwards."""
    other = copy.deepcopy(model)
    for matrix in index_queries(other):
        matrix.copy_(matrix.flip(1))
    return other


@contextlib.contextmanager
def indexer_losses(model: Any) -> Iterator[list[Tensor]]:
    """Meanwhile a forward pass adds a loss to the list for each layer that chooses its keys.

    A choice has no gradient. So, as DeepSeek's was, an indexer is taught to foresee the weights of
    the attention that it serves, and that loss reaches no other part of the model.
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

    def add_loss(attention: Module, inputs: Any, outputs: tuple[Tensor, ...]) -> None:
        losses.append(_cross_entropy(scores[0], outputs[1].detach().mean(1)))

    model.set_attn_implementation("eager")  # which returns its weights
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(source, "select_topk_indices", note_scores))
        for name, module in model.named_modules():
            if name.endswith(".indexer"):
                stack.enter_context(mock.patch.object(module, "forward", partial(_apart, module)))
            elif name.endswith(".self_attn") and _chooses(module):
                stack.enter_context(module.register_forward_hook(add_loss))
        yield losses


def _chooses(attention: Module) -> bool:
    return getattr(attention, "skip_topk", False) or bool(index_queries(attention))


def _apart(indexer: Module, *arguments: Any, **named: Any) -> Tensor:
    """With gradients, which transformers turns off, but none for its inputs."""

    def detached(value: Any) -> Any:
        return value.detach() if isinstance(value, Tensor) else value

    named = {name: detached(value) for name, value in named.items()}
    return inspect.unwrap(type(indexer).forward)(indexer, *map(detached, arguments), **named)


def _cross_entropy(scores: Tensor, weights: Tensor) -> Tensor:
    """`scores` are of groups, and -inf for those out of sight."""
    tokens, groups = scores.shape[1:]
    if weights.shape[2] > tokens:  # DeepSeek-V4 attends to its groups, after its window
        wanted = weights[..., tokens:]
    else:
        wanted = weights.unflatten(2, (groups, -1)).sum(3)
    is_hidden = scores.isinf()
    foreseen = scores.masked_fill(is_hidden, -1e4).log_softmax(2)
    return -(wanted.masked_fill(is_hidden, 0) * foreseen).sum(2).mean()
