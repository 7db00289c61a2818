"""Chat templates for DeepSeek V3.2 and V4, whose makers publish a Python program in place of one.

The tokens, tags and white space are the makers'. The words that introduce the tools are not.
"""

from localmla.chat.markups.dsml import MARK

_BAR, _LOW = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_TOKENS = {
    "USER": f"<{_BAR}User{_BAR}>",
    "ASSISTANT": f"<{_BAR}Assistant{_BAR}>",
    "END": f"<{_BAR}end{_LOW}of{_LOW}sentence{_BAR}>",
    "DSML": MARK,
}
_TEMPLATE = """
{%- set thinks = thinking | default(enable_thinking | default(false)) %}
{%- set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list %}
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list %}
{%- set last = namespace(user=-1, has_results=false) %}
{%- for m in turns %}
{%- if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}
{%- if m.role == 'tool' %}{% set last.has_results = true %}{% endif %}
{%- endfor %}
{%- macro lead(before) %}$LEAD{% endmacro %}
{{- bos_token ~ system | join('\\n\\n') }}
{%- if tools %}{{ '\\n\\n' if system }}## Tools

To call tools, write a block like this one, with an invoke tag for each call:

<$DSML$BLOCK>
<$DSMLinvoke name="NAME">
<$DSMLparameter name="KEY" string="true|false">VALUE</$DSMLparameter>
</$DSMLinvoke>
</$DSML$BLOCK>

Write a string as it is, with string="true". Write any other value as JSON, with string="false".
Finish any reasoning before you call a tool. Keep to these names and schemas:

{% for tool in tools %}{{ tool.function | tojson ~ '\\n' }}{% endfor %}{% endif %}
{%- for m in turns %}
{%- set before = turns[loop.index0 - 1].role if not loop.first %}
{%- if m.role != 'assistant' %}$TURN{% else %}{{ lead(before) }}
{%- if thinks and ($KEEPS) %}<think>{{ m.reasoning_content }}{% endif %}</think>{{ m.content }}
{%- if m.tool_calls %}{{ '\\n\\n<$DSML$BLOCK>\\n' }}
{%- for call in m.tool_calls %}{{ '<$DSMLinvoke name="' ~ call.function.name ~ '">\\n' }}
{%- for key, value in call.function.arguments.items() %}<$DSMLparameter name="{{ key }}" string="
{{- 'true">' ~ value if value is string else 'false">' ~ value | tojson }}
{{- '</$DSMLparameter>\\n' }}{% else %}$NO_ARGUMENTS{% endfor %}{{ '</$DSMLinvoke>\\n' }}
{%- endfor %}</$DSML$BLOCK>{% endif %}$END{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ lead(turns[-1].role if turns) }}
{{- '<think>' if thinks else '</think>' }}{% endif %}"""
# In V3.2, results continue the assistant's turn, and only the last turn keeps its reasoning.
_V3_2 = {
    "LEAD": "{{ '\\n\\n' if before == 'tool' else '$ASSISTANT' }}",
    "TURN": """{% if m.role != 'tool' %}$USER{{ m.content }}{% else %}
{{- '\\n\\n<function_results>' if before != 'tool' }}{{ '\\n<result>' ~ m.content ~ '</result>' }}
{{- '\\n</function_results>' if loop.last or loop.nextitem.role != 'tool' }}{% endif %}""",
    "KEEPS": "loop.index0 > last.user",
    "NO_ARGUMENTS": "",
    "BLOCK": "function_calls",
}
# In V4, results are the user's turn, and a chat with tools keeps all of its reasoning.
_V4 = {
    "LEAD": "$ASSISTANT",
    "TURN": """{{ '\\n\\n' if before in ('user', 'tool') else '$USER' }}
{{- '<tool_result>' ~ m.content ~ '</tool_result>' if m.role == 'tool' else m.content }}""",
    "KEEPS": "tools or last.has_results or loop.index0 > last.user",
    "NO_ARGUMENTS": "{{ '\\n' }}",
    "BLOCK": "tool_calls",
}


def _filled(parts: dict[str, str]) -> str:
    template = _TEMPLATE
    for name, text in (parts | _TOKENS).items():
        template = template.replace(f"${name}", text)
    return template


TEMPLATES = {"deepseek_v32": _filled(_V3_2), "deepseek_v4": _filled(_V4)}  # by `model_type`
