"""Turns a chat request into an engine request: checks, template, tokens, sampling and grammar.

`run`, Python, the app and the port all come through here.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from localmla.chat.branch_points import find_branch_points
from localmla.chat.budget import ReasoningBudget
from localmla.chat.checks import check_request, check_size, check_unicode
from localmla.chat.defaults import choose_sampling
from localmla.chat.encoder import Encoder
from localmla.chat.generation import Generation
from localmla.chat.grammar import Grammars
from localmla.chat.infill import infill_ends, infill_prompt
from localmla.chat.markups import choose_markup
from localmla.chat.markups.blocks import BlockMarkup
from localmla.chat.matcher import Vocabulary
from localmla.chat.presets import Presets
from localmla.chat.prompt import PromptRenderer
from localmla.chat.reply import Outline
from localmla.chat.request import NO_LIMIT, ChatMessage, GenerationRequest, PromptTooLongError
from localmla.chat.stops import checked_stops
from localmla.checkpoint.architecture import Architecture
from localmla.engine.engine import Engine
from localmla.engine.request import MAX_BIAS, GrammarMatcher, Request, Sampling, check_length
from localmla.errors import InputError, LocalmlaError, ModelError, refusing_because

_SLICE_CHARACTERS = 2**15
_CUT_TOKENS = 64  # more than cutting a text in two adds to its count
_USUAL_CHARACTERS_PER_TOKEN = 6  # at most, so that a prompt that fits is seldom tokenized twice


class ChatTemplateError(ModelError, InputError):
    """The template is missing or broken. The port blames the request, since raw prompts work."""

    reason = "the model has no chat template that works"


class ChatProcessor:
    """Several threads may use it at once."""

    def __init__(
        self,
        path: Path,
        architecture: Architecture,
        preferred_sampling: Mapping[str, Any] | None = None,
        presets: Presets | None = None,
    ) -> None:
        """`path` is a model's folder, or a GGUF file.

        `preferred_sampling` holds the user's settings, which replace the checkpoint's.
        """
        self.encoder = Encoder(path)
        self.end_tokens = self.encoder.end_tokens
        self._generation_config = self.encoder.source.generation_config()
        self._presets = presets or Presets()
        self._preferred_sampling = {**self._presets.sampling, **(preferred_sampling or {})}
        self._architecture = architecture

    @property
    def default_sampling(self) -> Sampling:
        return self._sampling({})

    @property
    def has_thinking_switch(self) -> bool:
        hello = GenerationRequest(messages=[ChatMessage("user", "Hello")], effort="low")
        on, off = (self.tokenize(replace(hello, thinking=each)) for each in (True, False))
        return on != off

    @property
    def has_effort_dial(self) -> bool:
        return self._renderer.has_effort_dial

    def warm_up(self) -> None:
        """Has llguidance read the vocabulary now: while it does, no other thread can run."""
        _ = self._vocabulary

    def tokenize(self, request: GenerationRequest, bos: bool = True) -> list[int]:
        return self._tokens(request, self._text(request, self._architecture.max_context), bos)

    def detokenize(self, tokens: Sequence[int]) -> str:
        size = self._architecture.vocabulary
        with refusing_because("a token id is out of range"):
            for token in tokens:
                if type(token) is not int or not 0 <= token < size:
                    raise InputError(
                        f"{token!r:.40} is no token id. They run from 0 to {size - 1}."
                    )
        return self.encoder.tokenizer.decode(tokens)

    def prepare_for(self, engine: Engine, request: GenerationRequest) -> Generation:
        """Reads only what never changes in the engine, so any thread may call it."""
        generation = self.prepare(request, engine.plan.context)
        if engine.takes_snapshots and request.prompt is None:
            points = find_branch_points(request, generation.engine_request.prompt, self.tokenize)
            # Templates write a call in a way of their own, but keep the reasoning before it.
            closer = self.encoder.tokenizer.added.get(self._renderer_for(request).markup.thought[1])
            generation.engine_request = replace(
                generation.engine_request, branch_points=points, branch_token=closer
            )
        return generation

    def prepare(self, request: GenerationRequest, context: int | None = None) -> Generation:
        """`context` is the engine's, or the model's longest while no engine has chosen one."""
        context = context or self._architecture.max_context
        request = self._presets.limits(request)
        gap_ends = set() if request.suffix is None else infill_ends(self.encoder.controls)
        with refusing_because("a sampling setting, a limit or a stop string is out of range"):
            stops = checked_stops(request.stop)
            engine_request = Request(
                (),
                _engine_limit(request.max_tokens),
                self._sampling(request.sampling),
                self.end_tokens | gap_ends,
                keep_routing=request.keep_routing,
                logprobs=request.logprobs,
                scores_prompt=request.echo and request.logprobs is not None,
                logit_bias=request.logit_bias,
                chat_id=request.chat_id,
            )
        self._refuse_if_far_too_long(request, text := self._text(request, context), context)
        prompt = self._tokens(request, text)
        self._check_length(len(prompt), context)
        outline = self._outline(request, text)._replace(stops=stops)
        bias = dict(request.logit_bias)
        if outline.markup and outline.calls == "none":
            openers = filter(None, map(self.encoder.controls.get, outline.markup.openers))
            bias.update(dict.fromkeys(openers, -MAX_BIAS))
        grammar = self._with_budget(self._grammar(request, outline, text), request, outline, text)
        engine_request = replace(engine_request, prompt=prompt, logit_bias=bias, grammar=grammar)
        hidden = self._stray_controls(outline) if request.hides_controls else frozenset()
        return Generation(request, engine_request, self.encoder.tokenizer, outline, hidden)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.encoder, self._architecture.vocabulary, self.end_tokens)

    @cached_property
    def _renderer(self) -> PromptRenderer:
        try:
            return PromptRenderer(self.encoder.template, self.encoder.strict_guard)
        except ModelError as error:
            raise ChatTemplateError(str(error)) from None

    @cached_property
    def _tool_renderer(self) -> PromptRenderer:
        """By the template for tools, if it is sound and asks for calls that localmla can read."""
        with contextlib.suppress(LocalmlaError):
            if template := self.encoder.tool_template:
                renderer = PromptRenderer(template, self.encoder.strict_guard)
                if renderer.capabilities.tools:
                    return renderer
        return self._renderer

    def _renderer_for(self, request: GenerationRequest) -> PromptRenderer:
        return self._tool_renderer if request.offered_tools else self._renderer

    def _sampling(self, chosen: Mapping[str, Any]) -> Sampling:
        """The request's settings, then the user's, then the checkpoint's. None is no choice."""
        preferred = self._preferred_sampling.items()
        unchosen = {name: value for name, value in preferred if chosen.get(name) is None}
        return choose_sampling(self._generation_config, {**chosen, **unchosen})

    def _text(self, request: GenerationRequest, context: int) -> str:
        """The prompt's text, which is empty if the prompt is given as token ids."""
        with refusing_because("its prompt, tools or format are not valid, or do not go together"):
            check_request(request)
        request = self._presets.conversation(request)
        check_size(request.characters, context)
        if (prompt := request.prompt) is None:
            with refusing_because("the chat template does not take its messages"):
                prompt = self._renderer_for(request).render(request)
        elif request.suffix is not None:
            prompt = infill_prompt(request, self.encoder.controls, self.encoder.strict_guard)
        text = prompt if isinstance(prompt, str) else ""
        check_size(len(text), context)
        check_unicode(text)
        return text

    def _tokens(self, request: GenerationRequest, text: str, bos: bool = True) -> list[int]:
        if request.prompt is None or request.suffix is not None:
            return self.encoder.encode(text)
        if not isinstance(request.prompt, str):
            return list(request.prompt)
        tokens = self.encoder.tokenizer.encode(text)
        return self.encoder.with_bos(tokens) if bos else tokens

    def _refuse_if_far_too_long(self, request: GenerationRequest, text: str, context: int) -> None:
        """Counts slice by slice and stops early: the longest text takes seconds to tokenize."""
        if len(text) <= _USUAL_CHARACTERS_PER_TOKEN * context:
            return
        count = 0
        for cuts, end in enumerate(range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS), 1):
            count += len(self._tokens(request, text[end - _SLICE_CHARACTERS : end]))
            if count - cuts * _CUT_TOKENS > context:
                estimate = count * len(text) // end
                message = (
                    f"The prompt has about {estimate} tokens, and the context holds "
                    f"{context}. Shorten the prompt, or raise --context."
                )
                raise PromptTooLongError(message, estimate, context, is_estimate=True)

    def _check_length(self, count: int, context: int) -> None:
        try:
            check_length(count, context, self._architecture.max_context)
        except InputError as error:
            if count <= context:  # it is empty
                error.reason = "the prompt is empty"
                raise
            raise PromptTooLongError(str(error), count, context) from None

    def _outline(self, request: GenerationRequest, text: str) -> Outline:
        if request.prompt is not None:
            return Outline(start="text", schema=request.schema)
        markup = self._renderer_for(request).markup
        outline = Outline(markup=markup, schema=request.schema)
        if request.is_continued:
            outline = outline._replace(start="text")
        elif text.rstrip().endswith(markup.thought[0]):
            outline = outline._replace(start="reasoning")
        elif request.brings_grammar and not isinstance(markup, BlockMarkup):
            # With no reasoning to look for, white space at the answer's start is kept.
            outline = outline._replace(
                start="open" if _may_reason(request, outline, text) else "text"
            )
        forced = request.forced_tool
        if tools := [tool for tool in request.offered_tools if forced in (None, tool.name)]:
            many = request.parallel_calls and forced is None
            return outline._replace(calls="many" if many else "one", tools=tools)
        return outline._replace(calls="none") if request.tool_choice == "none" else outline

    def _stray_controls(self, outline: Outline) -> frozenset[int]:
        """The control tokens that are no part of the markup for reasoning and calls."""
        needed = outline.markup.sample if outline.markup else ""
        return frozenset(n for text, n in self.encoder.controls.items() if text not in needed)

    def _grammar(
        self, request: GenerationRequest, outline: Outline, text: str
    ) -> GrammarMatcher | None:
        if request.schema is None and not (outline.tools or request.brings_grammar):
            return None
        markup = outline.markup or choose_markup("")
        grammars = Grammars(self.encoder, self._vocabulary, markup)
        with refusing_because("its schema, regex or grammar cannot be enforced"):
            return grammars.matcher(request, outline, _may_reason(request, outline, text))

    def _with_budget(
        self,
        grammar: GrammarMatcher | None,
        request: GenerationRequest,
        outline: Outline,
        text: str,
    ) -> GrammarMatcher | None:
        budget, markup = request.reasoning_budget, outline.markup
        if budget is None or markup is None or not _may_reason(request, outline, text):
            return grammar
        opener, closer = markup.thought
        return ReasoningBudget(
            grammar,
            self.encoder.tokenizer.piece,
            opener=b"" if outline.start == "reasoning" else opener.encode(),
            closer=closer.encode(),
            closer_tokens=self.encoder.encode_continuation(closer),
            tokens_left=budget,
        )


def _engine_limit(max_tokens: int | None) -> int | None:
    if max_tokens == 0:
        return 1  # the engine always samples a token, and `Generation` discards it
    return None if max_tokens == NO_LIMIT else max_tokens


def _may_reason(request: GenerationRequest, outline: Outline, text: str) -> bool:
    if outline.start != "open" or outline.markup is None:
        return outline.start == "reasoning"
    opener, closer = outline.markup.thought
    is_closed = text.rstrip().endswith(closer)
    return opener in outline.markup.template and request.thinks is not False and not is_closed
