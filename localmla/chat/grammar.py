"""Which grammar a request's reply is held to, if any."""

import contextlib
from collections.abc import Iterator, Sequence

from localmla.chat.ask import Ask, Tool
from localmla.chat.encoder import Encoder
from localmla.chat.guide import GrammarGuide, Stretch, Vocabulary, compiles
from localmla.chat.markups.base import Markup
from localmla.chat.reply import Outline
from localmla.chat.rules import Rules
from localmla.chat.schemas import check_enforceable
from localmla.errors import InputError

_GAP = r"/[ \n]{1,4}/?"  # between reasoning and the answer


class Grammars:
    def __init__(self, encoder: Encoder, vocabulary: Vocabulary, markup: Markup) -> None:
        self._controls, self._vocabulary, self._markup = encoder.controls, vocabulary, markup

    def guide(self, ask: Ask, outline: Outline, may_reason: bool) -> GrammarGuide | None:
        if ask.schema is not None or ask.must_call:
            return self._enforce(ask, outline, may_reason)
        if outline.tools and self._markup.needs_guiding and not may_reason:
            for tools in self._ever_looser(outline.tools):
                with contextlib.suppress(InputError):
                    return self._once_opened(outline._replace(tools=tools))
        return None

    def _ever_looser(self, tools: Sequence[Tool]) -> Iterator[Sequence[Tool]]:
        """For a guide that nobody asked for, a schema past enforcing is no reason to refuse."""
        yield tools
        yield [tool if self._can_enforce(tool) else Tool(tool.name) for tool in tools]
        yield [Tool(tool.name) for tool in tools]

    def _can_enforce(self, tool: Tool) -> bool:
        rules = Rules(self._controls)
        try:
            return compiles(rules.grammar(self._calls(rules, Outline(tools=[tool]))))
        except InputError:
            return False

    def _enforce(self, ask: Ask, outline: Outline, may_reason: bool) -> GrammarGuide:
        rules, choices = Rules(self._controls), []
        if outline.tools:
            choices.append(f"{rules.literal(self._markup.opener)} {self._calls(rules, outline)}")
        if ask.schema is not None and not ask.must_call:
            choices.append(rules.json(ask.schema))
        start, stretch = rules.rule(*choices), None
        if may_reason:
            opener, closer = self._markup.thought
            thought = f"{rules.text_through(closer)} {_GAP}"
            if outline.start == "reasoning":
                start, opener = f"{thought} {start}", ""
            else:
                start = f"({rules.literal(opener)} {thought})? {start}"
            stretch = Stretch(opener, (closer,), may_end=False)
        return self._vocabulary.guide(rules.grammar(start), stretch)

    def _once_opened(self, outline: Outline) -> GrammarGuide:
        """Any text; but a call, once begun, is a sound one."""
        rules, openers = Rules(self._controls), self._markup.openers
        calls = f"{rules.text_through(*openers)} {self._calls(rules, outline)}"
        grammar = rules.grammar(f"{rules.text_without(*openers)} | {calls}")
        return self._vocabulary.guide(grammar, Stretch("", openers, may_end=True))

    def _calls(self, rules: Rules, outline: Outline) -> str:
        for tool in outline.tools:
            check_enforceable(tool.parameters)
        return self._markup.calls_rule(rules, outline.tools, outline.calls == "many")
