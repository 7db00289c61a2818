"""Stand-in models for testing grammars, and the markups that they are tried in."""

import random

from localmla.chat.markups.dsml import MARK
from localmla.chat.request import GenerationRequest
from tests.support import chatting
from tests.support.chatting import MARKUP_TOKENS, USER, processor_for, stand_in_engine
from tests.support.tiny import CONTROLS, TEMPLATE

END = "<|im_end|>"
# `chatting.CALLS`, as each family writes them.
WRITTEN = {
    **chatting.WRITTEN,
    "Glm-4.5": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n"
    "<tool_call>clock.now\n</tool_call>",
    "MiniMax": '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo'
    '</parameter>\n<parameter name="days">2</parameter>\n</invoke>\n<invoke name="clock.now">\n'
    "</invoke>\n</minimax:tool_call>",
}
_TOKENS = (*CONTROLS, *MARKUP_TOKENS, "<minimax:tool_call>", "</minimax:tool_call>")
_CLOSERS = [
    *(
        '"',
        "}",
        "]",
        ")",
        "'",
        "=",
        ">",
        "</arg_key>",
        "</parameter>",
        "</arg_value>",
        "</tool_call>",
        "</function>",
    ),
    *(
        f"</{MARK}parameter>",
        f"</{MARK}invoke>",
        f"</{MARK}tool_calls>",
        f"</{MARK}function_calls>",
    ),
    *("</invoke>", "</minimax:tool_call>", "</think>", END, "<think>"),
]


def template_for(family, source=TEMPLATE):
    if family in chatting.WRITTEN:
        return chatting.template_for(family, source)
    return f"{{# {WRITTEN[family]} #}}{source}"


def family_processor(folder, family="Taught", source=TEMPLATE, spelled=False, kind="bytes"):
    """With `spelled`, the markup has no tokens of its own."""
    return processor_for(
        folder, template_for(family, source), kind, CONTROLS if spelled else _TOKENS
    )


def wilful(processor, said="", seed=0, closers=()):
    """An engine whose model writes `said` as far as it may, then anything, with many closers."""
    chance, queue = random.Random(seed), processor.encoder.encode_continuation(said)
    closers = list(map(processor.encoder.encode_continuation, [*_CLOSERS, *closers]))

    def choose(allowed):
        if not queue and chance.random() < 0.5:
            fitting = [tokens for tokens in closers if tokens[0] in allowed]
            queue.extend(chance.choice(fitting or closers))
        if queue and queue[0] in allowed:
            return queue.pop(0)
        queue.clear()
        return chance.choice(allowed)

    return stand_in_engine(choose)


def admits(processor, said, **fields):
    """Whether a model that wants to write this, as text or tokens, and stop there, is let be."""
    fields = fields if "prompt" in fields else {"messages": [USER], **fields}
    matcher = processor.prepare(GenerationRequest(**fields)).engine_request.grammar
    tokens = processor.encoder.encode_continuation(said) if isinstance(said, str) else said
    for token in (*tokens, processor.tokenizer.added[END]):
        if (mask := matcher.allowed()) is not None and not mask[token // 32] >> token % 32 & 1:
            return False
        matcher.accept(token)
    return True
