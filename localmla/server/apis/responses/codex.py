"""Makes Codex compact a conversation that has outgrown the context.

Codex compacts when the last reply's `total_tokens` passes its limit. After a failure with the code
`context_length_exceeded` it means to set that count to full, but subtracts all that the session has
used. So in any but a new session it never compacts, and every later turn fails too.
"""

import contextlib
import json

from localmla.server.apis.fields import Json
from localmla.server.apis.history.parts import as_object, as_text

_REMEMBERED_TURNS = 256
# A response that ends so makes Codex compact, whatever context it assumes, and resume its turn.
INTERRUPTION: Json = {
    "incomplete_details": {"reason": "interrupted"},
    "usage": {"input_tokens": 0, "output_tokens": 0, "total_tokens": 2**24},
}


def turn_id(client_metadata: object) -> str:
    """Empty unless this is an ordinary turn of Codex's. Its request for a summary is not."""
    with contextlib.suppress(ValueError, RecursionError):
        described = as_text(as_object(client_metadata).get("x-codex-turn-metadata"))
        if (turn := as_object(json.loads(described))).get("request_kind") == "turn":
            return as_text(turn.get("turn_id"))[:100]
    return ""


class InterruptedTurns:
    """A turn that is still too long after an interruption must fail, or it would never end."""

    def __init__(self) -> None:
        self._turns: list[str] = []

    def interrupt(self, turn: str) -> bool:
        if not turn or turn in self._turns:
            return False
        self._turns = [*self._turns, turn][-_REMEMBERED_TURNS:]
        return True

    def resume(self, turn: str) -> None:
        """Its prompt fits now. It may outgrow the context again."""
        if turn in self._turns:
            self._turns.remove(turn)
