"""MiniMax-M2's tags."""

from localmla.chat.constraints.rules import Rules, spelled
from localmla.chat.markups.invokes import NAME_END, InvokeMarkup


class MiniMax(InvokeMarkup):
    opener, end = "<minimax:tool_call>", "</minimax:tool_call>"
    invoke, invoke_end = '<invoke name="', "</invoke>"
    parameter, key_end, value_end = '<parameter name="', NAME_END, "</parameter>"
    signs = (opener, invoke)
    after_text, after_thought = ("\n",), "\n"

    def key_rule(self, rules: Rules, key: str) -> str:
        return f"{rules.spaced(self.parameter)} {key} {spelled(self.key_end)}"
