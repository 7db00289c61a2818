"""Granite 3: an opener and a JSON list."""

from localmla.chat.markups.objects import ListMarkup

_TOKEN, _SPELLED = "<|tool_call|>", "<tool_call>"


class Granite(ListMarkup):
    signs = (_TOKEN, "<|start_of_role|>")
    answer = ("<response>", "</response>")
    reminder = f"To use the tools below, respond with {_TOKEN} followed by a JSON list of calls."

    def __init__(self, template: str) -> None:
        super().__init__(template)
        # 3.1, the last version that cannot think, is told of the token and writes the other.
        self.opener, other = (_TOKEN, _SPELLED) if "thinking" in template else (_SPELLED, _TOKEN)
        self.other_openers = (other,)
