"""`/v1/models`, which both APIs have, each in its own shape."""

from datetime import UTC, datetime

from localmla.server.apis.fields import Json
from localmla.server.names import Model


def card(name: str, model: Model, context: int | None, anthropic: bool) -> Json:
    """The context is known once the model is loaded."""
    if anthropic:
        return {
            "id": name,
            "type": "model",
            "display_name": model.name,
            "created_at": datetime.fromtimestamp(model.created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": context,
        }
    origin = {"created": model.created, "owned_by": "localmla"}
    return {"id": name, "object": "model", **origin, "max_model_len": context}


def page(cards: list[Json], anthropic: bool) -> Json:
    if not anthropic:
        return {"object": "list", "data": cards}
    first, last = (cards[0]["id"], cards[-1]["id"]) if cards else (None, None)
    return {"data": cards, "has_more": False, "first_id": first, "last_id": last}
