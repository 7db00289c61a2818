"""`run`: one prompt, one answer."""

import contextlib
import dataclasses
import os
import select
import stat
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from localmla.chat.efforts import EFFORTS, read_effort
from localmla.chat.messages import read_messages
from localmla.chat.request import NO_LIMIT, GenerationRequest
from localmla.cli import common
from localmla.cli.chat import has_terminal, local_choices, open_app
from localmla.cli.settings import Settings, given
from localmla.engine.events import Event, Finished, PromptProgress, Token
from localmla.engine.request import check_whole
from localmla.errors import InputError
from localmla.platform.gpu_check import GpuFacts
from localmla.platform.head_start import head_start
from localmla.store.install import runnable
from localmla.text import decode_text
from localmla.tui.chats.knobs import knobs_for_effort
from localmla.tui.terminal import Terminal, write

MAX_PIPED_BYTES = 16 * 2**20
_PATIENCE_S = 2  # with a silent pipe, which a script may have left open by mistake


def run(
    model: common.Model,
    prompt: Annotated[
        str, typer.Argument(help="Piped input is added after it. With neither, the chat opens.")
    ] = "",
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 picks the likeliest token.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Keep this much of the chance.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Keep so many tokens; 0 keeps all.")] = None,
    min_p: Annotated[float | None, typer.Option(help="Cut below this share of the best.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    reasoning_effort: Annotated[
        str | None, typer.Option(help=f"How hard the model reasons: {', '.join(EFFORTS)}.")
    ] = None,
    device: common.Device = None,
    threads: common.Threads = None,
    vram: common.Vram = None,
    ram: common.Ram = None,
    context: common.Context = None,
    kv_cache: common.KvCache = None,
    speculate: common.Speculate = None,
    base: common.Base = None,
    yes: common.Yes = False,
    as_json: common.Json = False,
) -> None:
    """Answer a prompt, pulling the model first if need be."""
    terminal = Terminal()
    settings = Settings.read(terminal)
    memory = {"vram": vram, "ram": ram, "context": context, "kv_cache": kv_cache}
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "min_p": min_p}
    flags = {"device": device, "threads": threads, "speculate": speculate, **memory}
    options = settings.options(model, **flags, **sampling)
    reply = settings.values(model, system=system, max_tokens=max_tokens)
    system, max_tokens, context = reply.get("system"), reply.get("max_tokens"), options.context
    if max_tokens not in (None, NO_LIMIT):  # a mistake is refused before a download, not after it
        check_whole("max_tokens", max_tokens, 1)
    if not (prompt or as_json) and has_terminal():
        knobs = {**given(sampling), **knobs_for_effort(read_effort(reasoning_effort))}
        counts = given({"seed": seed, "max_tokens": max_tokens})
        knobs |= {name: count for name, count in counts.items() if count != -1}  # -1 is none
        backend, finder = local_choices(model, settings, flags, base)
        open_app(model, backend, finder, yes, system=system or "", knobs=knobs)
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": _whole_prompt(prompt, terminal)})
    request = GenerationRequest(
        messages=read_messages(messages),
        effort=read_effort(reasoning_effort),
        max_tokens=max_tokens,
        sampling={"seed": seed},
    )
    source = runnable(model, terminal, common.approver(terminal, yes), base)

    with head_start(options.device):
        from localmla.api.writing import events_of
        from localmla.engine.cache.disk.identity import Stamp
        from localmla.engine.startup import start_engine

        stamp, checkpoint = Stamp.of(source.path, source.base), source.open(terminal)
        processor = source.chat_processor(checkpoint.architecture, options.sampling)
        processor.prepare(request, context)  # a mistake in the request is refused before the load
        engine = start_engine(checkpoint, options, terminal, stamp)
    with contextlib.closing(engine):
        if options.device == "auto" and not as_json and not (gpu := GpuFacts.gather()).card:
            terminal.aside(f"Running on the CPU: {gpu.problem}\n")  # an unused card has a notice
        if context is None and not as_json:
            terminal.aside(f"The context holds {engine.plan.context} tokens.\n")
        generation = processor.prepare_for(engine, request)
        events = _after_prompt(
            events_of(engine, generation), len(generation.engine_request.prompt), terminal
        )
        if as_json:
            _print_document(list(events), engine.runner.model.kernels.name)
        else:
            _stream(events, engine.runner.model.kernels.name, terminal)


def _whole_prompt(argument: str, terminal: Terminal) -> str:
    piped = "" if sys.stdin is None or sys.stdin.isatty() else _read_piped(terminal)
    prompt = "\n\n".join(part for part in (argument, piped) if part.strip() not in ("", "-"))
    if not prompt:
        raise InputError(
            'There is no prompt. Write `localmla run MODEL "PROMPT"`, or pipe it in. For a '
            "conversation, run `localmla chat`."
        )
    return prompt


def _read_piped(terminal: Terminal) -> str:
    if not select.select([sys.stdin], [], [], _PATIENCE_S)[0]:
        terminal.notice("Waiting for piped input. If there is none, add </dev/null.")
    data = sys.stdin.buffer.read(MAX_PIPED_BYTES + 1)
    if not data and sys.stderr.isatty() and stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode):
        terminal.notice("The piped input is empty.")
    if len(data) > MAX_PIPED_BYTES:
        raise InputError(f"The piped input is over {MAX_PIPED_BYTES // 2**20} MiB. Send less.")
    return decode_text(data, "The piped input").strip("\n")


def _after_prompt(
    events: Iterator[Event], prompt_tokens: int, terminal: Terminal
) -> Iterator[Token | Finished]:
    with terminal.task("Reading the prompt", prompt_tokens) as advance:
        done = 0
        while done < prompt_tokens and isinstance(event := next(events), PromptProgress):
            advance(event.done - done)
            done = event.done
    yield from (event for event in events if isinstance(event, Token | Finished))


def _print_document(events: list[Token | Finished], kernels: str) -> None:
    text, reasoning = "".join(e.text for e in events), "".join(e.reasoning for e in events)
    whole = dataclasses.replace(events[-1], text=text, reasoning=reasoning)
    document = dataclasses.asdict(whole)
    del document["routed_experts"]
    common.print_json({**document, "kernels": kernels})


def _stream(events: Iterator[Token | Finished], kernels: str, terminal: Terminal) -> None:
    for event in events:
        if event.reasoning:
            terminal.aside(event.reasoning)
        write(event.text)
        if isinstance(event, Finished):
            write("\n")
            speed = f" at {event.decode_tps:.1f}/s" if event.decode_tps else ""
            if event.drafted_tokens:
                speed += (
                    f", {event.accepted_tokens} of {event.drafted_tokens} draft tokens accepted"
                )
            cut = ""
            if event.finish_reason == "length":
                cut = ", cut because it kept repeating" if event.looped else ", cut at the limit"
            read = event.prompt_tokens - event.cached_tokens
            cached = f"{event.cached_tokens} from the cache; " if event.cached_tokens else ""
            terminal.aside(
                f"Tokens: {event.completion_tokens} written{speed}{cut}; {cached}"
                f"{read} read at {event.prefill_tps:.0f}/s. {kernels}\n"
            )
