"""Requests answered by the real engine and chat code, around a stand-in for the network."""

import base64
import re
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from localmla.chat.generation import merged
from localmla.chat.markups.dsml import MARK
from localmla.chat.request import Call, ChatMessage, GenerationRequest, Tool
from localmla.chat.updates import Arguments, CallStart, Reasoning, Text
from localmla.engine.engine import Engine
from localmla.engine.planning.plan import Plan
from localmla.engine.runner.runner import StepOutput
from tests.support.scripted import ScriptedProcessor, ScriptedRequest
from tests.support.tiny import CONTROLS, TEMPLATE, write_json

VOCABULARY, CONTEXT = 640, 8192  # more than any tokenizer here has
ARCHITECTURE = SimpleNamespace(cache_specs=(), vocabulary=VOCABULARY, max_context=CONTEXT)
USER = ChatMessage("user", "What is it like in Oslo and in 東京?")
WEATHER = Tool(
    "weather",
    "Looks at the sky.",
    {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city"],
    },
)
CLOCK = Tool("clock.now")
CALLS = [("weather", '{"city": "Oslo", "days": 2}'), ("clock.now", "{}")]


def _deepseek(text):
    bar, low = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return re.sub("<(.*?)>", lambda m: f"<{bar}tool{low}{m[1].replace(' ', low)}{bar}>", text)


_OSLO = CALLS[0][1]
_OBJECTS = f'{{"name": "weather", "arguments": {_OSLO}}}', '{"name": "clock.now", "arguments": {}}'
_TAGGED = "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in _OBJECTS)
# CALLS, as each family writes them.
WRITTEN = {
    "DeepSeekR1": _deepseek(
        f"<calls begin><call begin>function<sep>weather\n```json\n{_OSLO}\n```<call end>\n"
        "<call begin>function<sep>clock.now\n```json\n{}\n```<call end><calls end>"
    ),
    "DeepSeekV31": _deepseek(
        f"<calls begin><call begin>weather<sep>{_OSLO}<call end>"
        "<call begin>clock.now<sep>{}<call end><calls end>"
    ),
    "Dsml": re.sub(
        "</?",
        lambda start: start[0] + MARK,
        '<tool_calls>\n<invoke name="weather">\n<parameter name="city" string="true">Oslo'
        '</parameter>\n<parameter name="days" string="false">2</parameter>\n</invoke>\n'
        '<invoke name="clock.now">\n</invoke>\n</tool_calls>',
    ),
    "Kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
    f"<|tool_call_argument_begin|>{_OSLO}<|tool_call_end|><|tool_call_begin|>functions.clock.now:1"
    "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    "Glm": "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>days"
    "</arg_key><arg_value>2</arg_value></tool_call><tool_call>clock.now</tool_call>",
    "Qwen3Coder": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=clock.now>\n</function>\n</tool_call>",
    "MiniCpm3": '<|tool_call_start|>\n```python\nweather(city="Oslo",days=2)\nclock.now()\n```\n'
    "<|tool_call_end|>",
    "Granite": f"<tool_call>[{', '.join(_OBJECTS)}]",
    "Mistral": f"[TOOL_CALLS][{', '.join(_OBJECTS)}]",
    "Qwen3": _TAGGED,
    "Taught": _TAGGED,
}
_HINTS = {"Granite": "<|tool_call|><|start_of_role|>", "Mistral": '"id"'}
_TOKEN = rf"{MARK}|<(?!{MARK})[|\uff5c].*?>|</?(?:tool_call|arg_key|arg_value)>|\[TOOL_CALLS\]"
MARKUP_TOKENS = sorted(set(re.findall(_TOKEN, "".join([*WRITTEN.values(), *_HINTS.values()]))))
# Some reach across the ends of markers.
_PAIRS = ["</", ">[", ">\n", ">x", '":', '",', '"}', "}}", '{"', "th", "in", "am", "  ", "\n\n"]


def template_for(family, source=TEMPLATE):
    """One that shows the family's markup, and has no place for tools or calls."""
    shown = "" if family == "Taught" else WRITTEN[family] + _HINTS.get(family, "")
    return f"{{# {shown} #}}{source}"


def processor_for(folder, template, kind="bytes", controls=(*CONTROLS, *MARKUP_TOKENS)):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": template}
    if kind == "tiktoken":
        pieces = [bytes([n]) for n in range(256)] + [pair.encode() for pair in _PAIRS]
        lines = (f"{base64.b64encode(piece).decode()} {n}\n" for n, piece in enumerate(pieces))
        (folder / "tiktoken.model").write_text("".join(lines))
        numbered = enumerate(controls, len(pieces))
        config["added_tokens_decoder"] = {str(n): {"content": text} for n, text in numbered}
    else:
        tokenizer = {"bytes": _byte_level, "sentencepiece": _sentencepiece}[kind]()
        tokenizer.add_special_tokens(list(controls))
        tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", config)
    write_json(folder / "config.json", {})
    return processor_of(folder)


def processor_of(folder):
    """For `stand_in_engine`, or for no engine at all."""
    processor = ScriptedProcessor(folder, ARCHITECTURE)
    processor.tokenizer = processor.encoder.tokenizer
    return processor


def _merging(letters, pairs, **options):
    vocabulary = {piece: n for n, piece in enumerate([*letters, *pairs])}
    return Tokenizer(models.BPE(vocabulary, [tuple(pair) for pair in pairs], **options))


def _byte_level():
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pairs = [splitter.pre_tokenize_str(pair)[0][0] for pair in _PAIRS]
    tokenizer = _merging(sorted(splitter.alphabet()), pairs)
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    return tokenizer


def _sentencepiece():
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    letters = [*(f"<0x{n:02X}>" for n in range(256)), space, *map(chr, range(33, 127))]
    pairs = [pair for pair in _PAIRS if not re.search(r"\s", pair)]
    tokenizer = _merging(letters, pairs, byte_fallback=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def stand_in_engine(choose=lambda allowed: allowed[0]):
    """`choose` picks each token from those that are allowed."""

    def sample(sequence):
        if sequence.grammar_mask is None:
            return choose(np.arange(VOCABULARY))
        return choose(
            np.unpackbits(sequence.grammar_mask.view(np.uint8), bitorder="little").nonzero()[0]
        )

    def launch(step):
        return lambda: StepOutput(
            [int(sample(e.sequence)) for e in step.entries if e.params], {}, None
        )

    plan = Plan(CONTEXT, 1, CONTEXT, "float32", 0)
    model = SimpleNamespace(
        decoder=SimpleNamespace(architecture=ARCHITECTURE),
        storage=SimpleNamespace(layout=plan.cache_layout(ARCHITECTURE)),
    )
    runner = SimpleNamespace(model=model, plan=plan, runs_ahead=False, sampler=None, launch=launch)
    runner.recover = lambda: None
    return Engine(runner)


class Reply(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[str, str]]
    updates: list

    @classmethod
    def of(cls, updates):
        whole, calls = list(merged(updates)), []
        for number, update in enumerate(whole):
            if isinstance(update, CallStart):
                arguments = whole[number + 1]
                assert isinstance(arguments, Arguments)
                assert update.index == arguments.index == len(calls)
                calls.append((update.name, arguments.text))
        assert len(calls) == sum(isinstance(update, Arguments) for update in whole)
        texts = ("".join(u.text for u in whole if type(u) is kind) for kind in (Reasoning, Text))
        return cls(*texts, calls, updates)

    @property
    def done(self):
        return self.updates[-1]

    @property
    def message(self):
        calls = [Call(f"id-{number}", *call) for number, call in enumerate(self.calls)]
        return ChatMessage("assistant", self.text, self.reasoning, calls)


def answer(processor, engine=None, **fields):
    engine = engine or stand_in_engine()
    fields = fields if "prompt" in fields else {"messages": [USER], **fields}
    prepared = processor.prepare_for(engine, ScriptedRequest(**fields))
    updates = prepared.begin(engine)
    while not prepared.sequence.ended:
        engine.step()
        updates += prepared.read(engine)
    return Reply.of(updates)


def tokens_of(folder, content):
    """The prompt that a model's folder makes of one message from a user."""
    return processor_of(folder).tokenize(GenerationRequest(messages=[ChatMessage("user", content)]))


def prompt_of(processor, *messages, **fields):
    return processor.tokenizer.decode(
        processor.tokenize(GenerationRequest(messages=messages, **fields))
    )


def results_for(message):
    return [ChatMessage("tool", f"Result {call.id}.", call_id=call.id) for call in message.calls]
