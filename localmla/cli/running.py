"""`ps` and `stop`: the models that the server has loaded."""

from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from localmla.cli.client import ApiKey, Client, Port
from localmla.cli.common import Json, print_json
from localmla.cli.completion import models_at_hand
from localmla.cli.settings import Settings
from localmla.sizes import show_memory
from localmla.tui.terminal import Terminal, write, write_table

_FOR_EVER_S = 50 * 365 * 24 * 3600  # Ollama's API has a date even for a model that stays


def ps(port: Port = None, api_key: ApiKey = None, as_json: Json = False) -> None:
    """Show the models that the server has loaded."""
    terminal = Terminal()
    client = Client.of(Settings.read(terminal), port, api_key)
    is_running = client.is_running()
    models = _loaded(client) if is_running else []
    if as_json:
        print_json({"url": client.url if is_running else None, "models": models})
    elif models:
        write_table(("Model", "VRAM", "RAM", "Context", "Unloads"), map(_row, models))
    else:
        terminal.notice(_nothing_loaded(client, is_running))


def stop(
    model: Annotated[
        str | None,
        typer.Argument(help="Default: all that are loaded.", autocompletion=models_at_hand),
    ] = None,
    port: Port = None,
    api_key: ApiKey = None,
    as_json: Json = False,
) -> None:
    """Unload a model from the server, which goes on running."""
    terminal = Terminal()
    client = Client.of(Settings.read(terminal), port, api_key)
    is_running = client.is_running()
    before = list(dict.fromkeys(each["name"] for each in _loaded(client))) if is_running else []
    for name in [model] if model and is_running else before:
        client.ask("/api/generate", {"model": name, "keep_alive": 0}, patience_s=None)
    after = _loaded(client) if before else []
    unloaded = [name for name in before if name not in (each["name"] for each in after)]
    leaving = [each["name"] for each in after if each["unloads_in_s"] == 0]
    if as_json:
        print_json({"unloaded": unloaded, "leaving": leaving})
        return
    if unloaded:
        write(f"Unloaded {', '.join(unloaded)}.\n")
    if leaving:
        write(f"Still answering, and unloaded when that is done: {', '.join(leaving)}.\n")
    if unloaded or leaving:
        return
    if not before:
        terminal.notice(_nothing_loaded(client, is_running))
    else:
        terminal.notice(f"{model} is not loaded." if model else "Requests have loaded them again.")


def _loaded(client: Client) -> list[dict[str, Any]]:
    return [
        {
            "name": each["name"].removesuffix(":latest"),
            "vram_bytes": each["size_vram"],
            "ram_bytes": each["size"] - each["size_vram"],
            "context": each.get("context_length"),
            "unloads_in_s": _seconds_until(each["expires_at"]),
        }
        for each in client.ask("/api/ps")["models"]
    ]


def _seconds_until(moment: str) -> int | None:
    left_s = round((datetime.fromisoformat(moment) - datetime.now(UTC)).total_seconds())
    return max(0, left_s) if left_s < _FOR_EVER_S else None


def _row(model: dict[str, Any]) -> list[str]:
    sizes = (show_memory(n) if n else "" for n in (model["vram_bytes"], model["ram_bytes"]))
    when = "when its room is needed"
    if (left_s := model["unloads_in_s"]) is not None:
        unit, unit_s = ("s", 1) if left_s < 100 else ("min", 60) if left_s < 6000 else ("h", 3600)
        when = f"in {left_s / unit_s:.0f} {unit}, if idle"
    return [model["name"], *sizes, str(model["context"] or ""), when]


def _nothing_loaded(client: Client, is_running: bool) -> str:
    if is_running:
        return f"The server at {client.url} has no model loaded."
    return f"No server is running at {client.url}. `localmla serve` starts one."
