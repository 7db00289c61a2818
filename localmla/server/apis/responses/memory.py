"""The conversations of recent responses, for `previous_response_id`. They never reach the disk."""

import json
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from localmla.server.errors import ApiError
from localmla.sizes import MIB

MAX_RESPONSES, MAX_BYTES = 1024, 64 * MIB
MAX_CONVERSATION_BYTES = 16 * MIB  # as for a request's body


class ResponseMemory:
    """Each response has its whole conversation, so forgetting one breaks no later one."""

    def __init__(self) -> None:
        self._conversations: OrderedDict[str, bytes] = OrderedDict()  # the last used is last
        self._bytes = 0

    def keep(self, response_id: str, items: Sequence[Any]) -> bool:
        """False if the conversation is too large."""
        data = json.dumps(items, ensure_ascii=False).encode()
        if len(data) > MAX_CONVERSATION_BYTES:
            return False
        self._bytes += len(data) - len(self._conversations.pop(response_id, b""))
        self._conversations[response_id] = data
        while len(self._conversations) > MAX_RESPONSES or self._bytes > MAX_BYTES:
            self._bytes -= len(self._conversations.popitem(last=False)[1])
        return True

    def recall(self, response_id: str) -> list[Any]:
        if response_id not in self._conversations:
            raise ApiError(
                400,
                f"previous_response_id: {response_id[:100]!r} is not found. Only recent responses "
                "are kept, until the server stops, and none with `store: false`. Send the whole "
                "conversation.",
                "previous_response_not_found",
                "previous_response_id",
                reason="the previous response is not kept",
            )
        self._conversations.move_to_end(response_id)
        return list(json.loads(self._conversations[response_id]))
