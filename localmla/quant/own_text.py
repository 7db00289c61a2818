"""Has the data-free int4 model write its own calibration text."""

import gc
import itertools
import tomllib
from collections.abc import Sequence
from importlib import resources

import torch
from torch import Tensor

from localmla.chat.encoder import Encoder
from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.reader import WeightSource
from localmla.engine.engine import Engine
from localmla.engine.options import MAX_SEQUENCES, Options
from localmla.engine.planning.budget import Budget
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.planner import PlanRequest, make_plan
from localmla.engine.request import Request, Sampling
from localmla.engine.startup import start_engine
from localmla.errors import LocalmlaError, ModelError, ResourceError
from localmla.quant.corpus import Document
from localmla.quant.passages import Passage, encode
from localmla.quant.recipe import Recipe
from localmla.quant.results import fingerprint, remembered
from localmla.quant.rounded import Rounded
from localmla.reporting import Reporter
from localmla.sizes import ceil_div, show_memory

_PASSAGE_TOKENS = 256  # many short passages cover more subjects than a few long ones


def write_passages(
    source: WeightSource,
    encoder: Encoder,
    tokens: int,
    device: torch.device,
    reporter: Reporter,
    threads: int | None = None,
) -> list[Passage]:
    """The text is cached, since a GPU that shares work with the CPU may not repeat itself."""
    architecture = source.architecture
    length = min(_PASSAGE_TOKENS, architecture.max_context)
    seeds = (prompt[: length - 1] for prompt in _seeds(encoder, architecture))
    prompts = list(itertools.islice(itertools.cycle(seeds), ceil_div(tokens, length)))

    def write() -> Tensor:
        rounded = Rounded(source, Recipe(), device)
        engine = start_engine(rounded, _options(rounded, length, device, threads), reporter)
        try:
            return torch.tensor(_continue(engine, prompts, length, reporter), dtype=torch.int32)
        finally:
            engine.close()
            gc.collect()  # the walk that follows needs the model's memory

    key = fingerprint(source, reporter), prompts, length
    return remembered("text", key, write, reporter).tolist()


def _seeds(encoder: Encoder, architecture: Architecture) -> list[Passage]:
    seeds = tomllib.loads(resources.files(__package__).joinpath("seeds.toml").read_text("utf-8"))

    def ask(question: str) -> Passage:
        chat: Document = [{"role": "user", "content": question}]
        try:
            return encode(chat, encoder, architecture, to_answer=True)
        except ModelError:  # a base model has no template
            return encode(f"{question}\n\n", encoder, architecture)

    texts = [encode(text, encoder, architecture) for text in seeds["texts"]]
    return [*texts, *map(ask, seeds["questions"])]


def _options(
    source: WeightSource, length: int, device: torch.device, threads: int | None = None
) -> Options:
    """Refuses a model that would read its experts from disk, and so round them at every pick."""
    options = Options(
        device.type,
        threads,
        context=length,
        max_sequences=MAX_SEQUENCES,
        speculate="off",
        keeps_history=False,
    )
    footprint = Footprint.of(source.architecture, source.format)
    plan = make_plan(footprint, Budget.of(options), PlanRequest(length, options.max_sequences))
    if plan.experts_on_disk(footprint):
        raise ResourceError(
            f"To write its own calibration text, this model must fit into memory, and it takes "
            f"{show_memory(footprint.weight_bytes)}. Close other programs, or give text with "
            "--calibration-data."
        )
    return options


def _continue(
    engine: Engine, prompts: Sequence[Passage], length: int, reporter: Reporter
) -> list[Passage]:
    """Samples the model's own distribution, and goes on past the end of a text or a turn."""
    sequences = [
        engine.submit(Request(prompt, length - len(prompt), Sampling(1.0, seed=number)))
        for number, prompt in enumerate(prompts)
    ]
    total = sum(sequence.max_tokens for sequence in sequences)
    with reporter.task("Writing calibration text", total) as advance:
        written = 0
        while not all(sequence.ended for sequence in sequences):
            engine.step()
            before, written = written, sum(len(sequence.output) for sequence in sequences)
            advance(written - before)
    for sequence in sequences:
        if isinstance(error := sequence.events[-1], LocalmlaError):
            raise error
    return [[*sequence.request.prompt, *sequence.output] for sequence in sequences]
