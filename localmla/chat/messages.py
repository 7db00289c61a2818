"""What a chat's messages must look like."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from localmla.errors import InputError

Message = Mapping[str, Any]
MAX_PROMPT_CHARACTERS = 2**22  # about a million tokens


def check_messages(messages: Sequence[Message]) -> None:
    example = 'Pass a list like [{"role": "user", "content": "Hello"}].'
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(f"There are no messages. {example}")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise InputError(f"Message {number} needs a role and a content, both text. {example}")
        if message["role"] not in ("system", "user", "assistant", "tool"):
            raise InputError(
                f"Message {number} has the role {message['role']!r}. "
                "Choose system, user, assistant or tool."
            )
        if re.search("[\ud800-\udfff]", message["content"]):
            raise InputError(f"Message {number} is not valid Unicode. Give it as UTF-8.")
    if sum(len(message["content"]) for message in messages) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"The messages are over {MAX_PROMPT_CHARACTERS} characters. Shorten them.")
