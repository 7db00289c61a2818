"""Mistral: a token and a JSON list. The ids that the model gives its calls are passed over."""

from localmla.chat.markups.objects import ListMarkup


class Mistral(ListMarkup):
    opener = "[TOOL_CALLS]"
    other_fields = ("id",)
    signs = (opener, '"id"')  # later versions have the same token, and no list
