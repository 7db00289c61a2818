"""Makes a front end's request ready for the engine. Several threads may do so at once."""

from dataclasses import replace
from functools import cached_property

from localmla.chat.answer import Answer
from localmla.chat.ask import Ask, ChatMessage, PromptTooLongError
from localmla.chat.chat import Chat
from localmla.chat.checks import check_ask, check_text, checked_stops
from localmla.chat.grammar import Grammars
from localmla.chat.guide import ScriptGuide, Vocabulary
from localmla.chat.markups import choose_markup
from localmla.chat.prompt import Prompter
from localmla.chat.reply import Outline
from localmla.checkpoint.architecture import Architecture
from localmla.engine.request import MAX_BIAS, Guide, Request, Sampling, check_length
from localmla.errors import InputError, ModelError

_SLICE_CHARACTERS = 2**15
_CUT_TOKENS = 64  # more than cutting a text in two adds to its count
_USUAL_CHARACTERS_PER_TOKEN = 6  # at most, so that a prompt that fits is seldom tokenized twice


class Asker:
    def __init__(self, chat: Chat, architecture: Architecture, context: int) -> None:
        self._chat, self._encoder = chat, chat.encoder
        self._architecture, self._context = architecture, context
        # Now, because llguidance keeps every other thread waiting while it reads a vocabulary.
        self._vocabulary = Vocabulary(chat.encoder, architecture.vocabulary, chat.end_tokens)

    @property
    def default_sampling(self) -> Sampling:
        return self._chat.sampling({})

    @property
    def has_thinking_switch(self) -> bool:
        hello = [ChatMessage("user", "Hello")]
        on, off = (self.tokenize(Ask(messages=hello, thinking=each)) for each in (True, False))
        return on != off

    def tokenize(self, ask: Ask, bos: bool = True) -> list[int]:
        return self._tokens(ask, self._text(ask), bos)

    def prepare(self, ask: Ask) -> Answer:
        stops = checked_stops(ask.stop)
        request = Request(
            (),
            1 if ask.max_tokens == 0 else ask.max_tokens,
            self._chat.sampling(ask.sampling),
            frozenset(self._chat.end_tokens),
            logprobs=ask.logprobs,
            scores_prompt=ask.echo and ask.logprobs is not None,
            logit_bias=ask.logit_bias,
            chat_id=ask.chat_id,
        )
        self._refuse_if_far_too_long(ask, text := self._text(ask))
        prompt = self._tokens(ask, text)
        self._check_length(len(prompt))
        outline = self._outline(ask, text)._replace(stops=stops)
        bias = dict(ask.logit_bias)
        if outline.markup and outline.calls == "none":
            openers = filter(None, map(self._encoder.controls.get, outline.markup.openers))
            bias.update(dict.fromkeys(openers, -MAX_BIAS))
        guide = self._guide(ask, outline, text)
        request = replace(request, prompt=prompt, logit_bias=bias, guide=guide)
        return Answer(ask, request, self._encoder.tokenizer, outline)

    @cached_property
    def _prompter(self) -> Prompter:
        try:
            return Prompter(self._encoder.template, self._encoder.strict_guard)
        except ModelError as error:  # a base model, which can still take raw prompts
            raise InputError(str(error)) from None

    def _text(self, ask: Ask) -> str:
        """A prompt of token ids has none."""
        check_ask(ask)
        prompt = self._prompter.render(ask) if ask.prompt is None else ask.prompt
        check_text(text := prompt if isinstance(prompt, str) else "")
        return text

    def _tokens(self, ask: Ask, text: str, bos: bool = True) -> list[int]:
        if ask.prompt is None:
            return self._encoder.encode(text)
        if not isinstance(ask.prompt, str):
            return list(ask.prompt)
        tokens = self._encoder.tokenizer.encode(text)
        return self._encoder.led(tokens) if bos else tokens

    def _refuse_if_far_too_long(self, ask: Ask, text: str) -> None:
        """Slice by slice, since the longest text would take seconds and a gigabyte at once."""
        if len(text) <= _USUAL_CHARACTERS_PER_TOKEN * self._context:
            return
        count = 0
        for cuts, end in enumerate(range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS), 1):
            count += len(self._tokens(ask, text[end - _SLICE_CHARACTERS : end]))
            if count - cuts * _CUT_TOKENS > self._context:
                estimate = count * len(text) // end
                message = (
                    f"The prompt has about {estimate} tokens, and the context holds "
                    f"{self._context}. Shorten the prompt, or raise --context."
                )
                raise PromptTooLongError(message, estimate, self._context, is_estimate=True)

    def _check_length(self, count: int) -> None:
        try:
            check_length(count, self._context, self._architecture.max_context)
        except InputError as error:
            if count <= self._context:  # it is empty
                raise
            raise PromptTooLongError(str(error), count, self._context) from None

    def _outline(self, ask: Ask, text: str) -> Outline:
        if ask.prompt is not None:
            return Outline(start="text")
        markup = self._prompter.markup
        outline = Outline(markup=markup, is_json=ask.schema is not None)
        if ask.is_continued:
            outline = outline._replace(start="text")
        elif text.rstrip().endswith(markup.thought[0]):
            outline = outline._replace(start="reasoning")
        if tools := [tool for tool in ask.offered_tools if ask.forced_tool in (None, tool.name)]:
            many = ask.parallel_calls and ask.forced_tool is None
            return outline._replace(calls="many" if many else "one", tools=tools)
        return outline._replace(calls="none") if ask.tool_choice == "none" else outline

    def _guide(self, ask: Ask, outline: Outline, text: str) -> Guide | None:
        markup = outline.markup or choose_markup("")
        opener, closer = markup.thought
        may_reason = outline.start == "reasoning" or (
            outline.start == "open"
            and opener in markup.template
            and ask.thinking is not False
            and not text.rstrip().endswith(closer)
        )
        guide = Grammars(self._encoder, self._vocabulary, markup).guide(ask, outline, may_reason)
        if ask.script is None:
            return guide
        return ScriptGuide([*self._encoder.encode_continuation(ask.script), self._vocabulary.end])
