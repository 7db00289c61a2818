"""For a template with no markup that we know: the prompt teaches Qwen3's."""

from localmla.chat.markups.qwen3 import Qwen3


class Taught(Qwen3):
    is_known = False
