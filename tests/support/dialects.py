"""The families that reason between their calls: what they write, and templates for each.

The small templates are our own, with the habits of the published ones that localmla must allow for.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from localmla.chat.markups.dsml import MARK
from localmla.chat.markups.dsml_templates import TEMPLATES
from tests.support.chatting import WRITTEN, processor_for
from tests.support.tiny import CONTROLS

END = "<|im_end|>"
_LAST_USER = """
{%- set seen = namespace(user=-1) %}
{%- for m in messages if m.role == 'system' and m is not sameas messages[0] %}LATE{% endfor %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index0 %}{% endif %}
{%- endfor %}"""
_QWEN = (
    _LAST_USER.replace("LATE", "{{ raise_exception('A late system message.') }}")
    + """
{%- if reasoning_effort | default('xhigh') not in ('low', 'medium', 'xhigh') %}
{{ raise_exception('No such effort.') }}{% endif %}Effort: {{ reasoning_effort | default('xhigh') }}
{%- for tool in tools or [] %} {{ tool | tojson }}{% endfor %}
{%- for m in messages %}<|im_start|>{{ m.role ~ '\\n' }}
{%- if m.role == 'assistant' and loop.index0 > seen.user %}
{{- '<think>\\n' ~ m.reasoning_content | trim ~ '\\n</think>\\n\\n' }}{% endif %}
{{- m.content.split('</think>')[-1] | trim }}
{%- for call in m.tool_calls %}{{ '\\n' if not loop.first else '\\n\\n' if m.content }}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>
{{ value if value is string else value | tojson }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
<think>
{{ '\\n</think>\\n\\n' if enable_thinking is false }}{% endif %}"""
)
_HARMONY = (
    _LAST_USER.replace("LATE", "")
    + """<|start|>system<|message|>Effort: {{ reasoning_effort | default('medium') }}
{{- ' ' ~ messages[0].content if messages[0].role == 'system' }}
{%- for tool in tools or [] %} {{ tool | tojson }}{% endfor %}<|end|>
{%- for m in messages %}
{%- if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>
{%- elif m.role == 'tool' %}<|start|>functions.{{ loop.previtem.tool_calls[0].function.name
}} to=assistant<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>
{%- elif m.tool_calls %}{{ raise_exception('Not both.') if m.content and m.thinking }}
{%- if m.thinking and loop.index0 > seen.user
%}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
{%- set call = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ call.name
}}<|channel|>commentary json<|message|>{{ call.arguments | tojson }}<|call|>
{%- elif m.role == 'assistant' %}{{ raise_exception('No tags.') if '<|channel|>' in m.content
}}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
{%- endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""
)
_GEMMA = (
    _LAST_USER.replace("LATE", "")
    + """{{ '<|think|>' if enable_thinking }}
{%- for tool in tools or [] %} {{ tool | tojson }}{% endfor %}
{%- for m in messages %}
{%- if m.role == 'tool' %}<|tool_response>{{ m.content }}<tool_response|>{% else %}
{%- if m.role != 'assistant' %}<|turn>{{ m.role ~ '\\n' }}
{%- elif messages[loop.index0 - 1].role != 'tool' %}<|turn>model{{ '\\n' }}{% endif %}
{%- if m.reasoning_content and loop.index0 > seen.user
%}<|channel>thought{{ '\\n' ~ m.reasoning_content ~ '\\n' }}<channel|>{% endif %}
{%- for call in m.tool_calls %}<|tool_call>call:{{ call.function.name ~ '{' }}
{%- for key, value in call.function.arguments | dictsort %}{{ ',' if not loop.first }}{{ key }}:
{{- '<|"|>' ~ value ~ '<|"|>' if value is string else value }}{% endfor %}}<tool_call|>{% endfor %}
{{- m.content ~ '<turn|>\\n' if m.content or not m.tool_calls }}{% endif %}{% endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model
{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}{% endif %}"""
)
_FIRST_GEMMA = """{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}<|turn>{{ m.role | replace('assistant', 'model') ~ '\\n' }}
{%- for call in m.tool_calls %}<|tool_call>call:{{ call.function.name ~ '{' }}
{%- for key, value in call.function.arguments | dictsort %}{{ ',' if not loop.first }}{{ key }}:
{{- '<|"|>' ~ value ~ '<|"|>' if value is string else value }}{% endfor %}}<tool_call|>{% endfor %}
{%- for r in m.tool_responses
%}<|tool_response>response:{{ r.name }}{value:<|"|>{{ r.response }}<|"|>}<tool_response|>
{%- endfor %}{{ m.content | trim ~ '<turn|>\\n' if m.content or not m.tool_responses }}{% endfor %}
{{- '<|turn>model\\n' if add_generation_prompt and not messages[-1].tool_responses }}"""
_INKLING = """
{%- set level = reasoning_effort | default('high') %}
{%- if level not in ('none', 'minimal', 'low', 'medium', 'high', 'max') %}
{{ raise_exception('No such effort.') }}{% endif %}Effort: {{ level }}
{%- for tool in tools or [] %} {{ tool | tojson }}{% endfor %}
{%- for m in messages %}
{%- set start = '<|message_' ~ m.role | replace('assistant', 'model') ~ '|>' %}
{%- if m.reasoning_content
%}<|message_model|><|content_thinking|>{{ m.reasoning_content }}<|end_message|>{% endif %}
{%- if m.content %}{{ start }}<|content_text|>{{ m.content }}<|end_message|>{% endif %}
{%- for call in m.tool_calls %}{{ start ~ call.function.name }}<|content_invoke_tool_json|>
{{- {'name': call.function.name, 'args': dict(call.function.arguments)} | tojson }}<|end_message|>
{%- endfor %}{{ '<|content_model_end_sampling|>' if m.role == 'assistant' }}{% endfor %}"""


class Dialect(NamedTuple):
    template: str
    tokens: list[str]
    thought: str  # with a place for the reasoning, from where the prompt ends
    call: str  # the first of `chatting.CALLS`, and the token that ends the reply
    answer: str  # with a place for the text, and the token that ends the reply


QWEN = Dialect(
    _QWEN,
    ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"],
    "{}\n</think>\n\n",
    WRITTEN["Qwen3Coder"].partition("\n<tool_call>")[0] + "<|im_end|>",
    "{}<|im_end|>",
)
HARMONY = Dialect(
    _HARMONY,
    [f"<|{name}|>" for name in "start channel constrain message end call return".split()],  # noqa: SIM905
    "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
    "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
    '{"city": "Oslo", "days": 2}<|call|>',
    "<|channel|>final<|message|>{}<|return|>",
)
_PAIRED = ("turn", "channel", "tool", "tool_call", "tool_response")
GEMMA = Dialect(
    _GEMMA,
    ['<|"|>', "<|think|>", *(f"<|{name}>" for name in _PAIRED), *(f"<{n}|>" for n in _PAIRED)],
    "<|channel>thought\n{}\n<channel|>",
    '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|><|tool_response>',
    "{}<turn|>",
)
_BLOCK_END, _REPLY_END = "<|end_message|>", "<|content_model_end_sampling|>"
INKLING = Dialect(
    _INKLING,
    [
        *(f"<|message_{role}|>" for role in ("system", "user", "model", "tool")),
        *(f"<|content_{kind}|>" for kind in ("text", "thinking", "invoke_tool_json", "xml")),
        *(_BLOCK_END, _REPLY_END),
    ],
    "<|content_thinking|>{}<|end_message|><|message_model|>",
    'weather<|content_invoke_tool_json|>{"name":"weather","args":{"city": "Oslo", "days": 2}}'
    + _BLOCK_END
    + _REPLY_END,
    "<|content_text|>{}" + _BLOCK_END + _REPLY_END,
)
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DSML_END = f"<{_BAR}end\N{LOWER ONE EIGHTH BLOCK}of\N{LOWER ONE EIGHTH BLOCK}sentence{_BAR}>"
DSML = Dialect(
    TEMPLATES["deepseek_v4"],
    [MARK, f"<{_BAR}User{_BAR}>", f"<{_BAR}Assistant{_BAR}>", _DSML_END],
    "{}</think>",
    "\n\n"
    + re.sub(f'<{MARK}invoke name="clock.*?invoke>\n', "", WRITTEN["Dsml"], flags=re.S)
    + END,
    "{}" + END,
)
_DSML_3_2 = DSML._replace(
    template=TEMPLATES["deepseek_v32"], call=DSML.call.replace("tool_calls", "function_calls")
)
_LIGHTNING = QWEN._replace(thought="{}</think>")
_OWN = {"qwen": QWEN, "harmony": HARMONY, "gemma": GEMMA, "inkling": INKLING}
_OWN |= {"deepseek-v3.2": _DSML_3_2, "deepseek-v4": DSML}
_LLAMA_CPP, _MODELS = "LOCALMLA_TEST_LLAMA_CPP", "LOCALMLA_TEST_MODELS"
_TRL = "LOCALMLA_TEST_TRL"
_PUBLISHED = {
    "qwen3.5": (QWEN, _MODELS, "Qwen--Qwen3.5-35B-A3B/chat_template.jinja"),
    "qwen3.6": (QWEN, _TRL, "chat_templates/qwen3_6.jinja"),
    "qwen3.8": (QWEN, _MODELS, "Qwen--Qwen3.8-Flash-Next/chat_template.jinja"),
    "nemotron": (QWEN, _MODELS, "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16/chat_template.jinja"),
    "nemotron-super": (QWEN, _TRL, "chat_templates/nemotron_3_super.jinja"),
    "nemotron-3.5": (_LIGHTNING, _TRL, "chat_templates/nemotron_3_5_lightning.jinja"),
    "gpt-oss": (HARMONY, _MODELS, "openai--gpt-oss-20b/chat_template.jinja"),
    "gemma-4": (GEMMA, _MODELS, "google--gemma-4-26B-A4B-it/chat_template.jinja"),
    "gemma-4-latest": (GEMMA, _TRL, "chat_templates/gemma4_v10.jinja"),
    "deepseek-v3.2-gguf": (
        *(_DSML_3_2, _MODELS),
        "deepseek-ai--DeepSeek-V3.2/chat_template.llama_cpp.jinja",
    ),
    "deepseek-v4-gguf": (
        *(DSML, _MODELS),
        "deepseek-ai--DeepSeek-V4-Flash-0731/chat_template.llama_cpp.jinja",
    ),
    "inkling-1": (INKLING, _LLAMA_CPP, "models/templates/thinkingmachines-Inkling.jinja"),
    "inkling-2": (INKLING, _LLAMA_CPP, "models/templates/thinkingmachines-Inkling-2-Small.jinja"),
}
NAMES = [*_OWN, *_PUBLISHED]
# These drop all reasoning, so the tests of every dialect are not for them.
_OWN["gemma-first"] = GEMMA._replace(template=_FIRST_GEMMA)
_PUBLISHED["gemma-4-first"] = GEMMA, _TRL, "chat_templates/gemma4_v6.jinja"


def dialect_of(name):
    """With our own template, or a published one. The test is skipped if that is not at hand."""
    if name in _OWN:
        return _OWN[name]
    dialect, variable, path = _PUBLISHED[name]
    if variable not in os.environ:
        pytest.skip(f"{variable} does not name the folder with {path}")
    return dialect._replace(template=Path(os.environ[variable], path).read_text())


def rest_of(said, prompt):
    """Some templates open the reasoning themselves after a result."""
    opener = GEMMA.thought.partition("{}")[0]
    return said.removeprefix(opener) if prompt.endswith(opener) else said


def processor_with(dialect, folder):
    return processor_for(folder, dialect.template, controls=[*CONTROLS, *dialect.tokens])
