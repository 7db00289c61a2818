"""`cache`: the prefix cache on disk."""

import shutil
from typing import TYPE_CHECKING, Annotated

import typer

from localmla.cli.common import Json, print_json
from localmla.cli.completion import one_of
from localmla.engine.cache.disk.settings import CacheSettings
from localmla.errors import InputError
from localmla.files import nearest_existing
from localmla.sizes import parse_size, show_file_size
from localmla.tui.terminal import write

if TYPE_CHECKING:
    from localmla.engine.cache.disk.store import Store


def cache(
    action: Annotated[
        str | None,
        typer.Argument(
            help="clear, limit SIZE, off (which also clears) or on.",
            autocompletion=one_of(("clear", "limit", "off", "on")),
        ),
    ] = None,
    size: Annotated[str | None, typer.Argument(help="20GB, 8GiB, or 5% of the disk.")] = None,
    as_json: Json = False,
) -> None:
    """Show or change the cache of long prompts on disk."""
    from localmla.engine.cache.disk.store import Store

    store = Store()
    match action, size:
        case None, None:
            pass
        case "clear", None:
            store.clear()
        case "limit", str(text):
            _set_limit(store, text)
        case "on" | "off", None:
            _switch(store, action == "on")
        case _:
            raise InputError("After `localmla cache`, write nothing, clear, limit SIZE, off or on.")
    _show(store, as_json)


def _set_limit(store: "Store", text: str) -> None:
    limit = max(1, parse_size(text, shutil.disk_usage(nearest_existing(store.folder)).total))
    store.settings._replace(limit_bytes=limit).write(store.settings_file)
    store.trim()


def _switch(store: "Store", enabled: bool) -> None:
    try:
        settings = store.settings
    except InputError:  # damaged, and this is how it is mended
        settings = CacheSettings()
    try:
        settings._replace(enabled=enabled).write(store.settings_file)
    finally:
        if not enabled:
            store.clear()


def _show(store: "Store", as_json: bool) -> None:
    settings, usage = store.settings, store.usage()
    if as_json:
        print_json({**settings._asdict(), **usage._asdict(), "path": str(store.folder)})
    elif settings.enabled:
        write(
            f"The prefix cache holds {usage.tokens:,} tokens: {show_file_size(usage.size_bytes)} "
            f"of at most {show_file_size(settings.limit_bytes)}, in {store.folder}\n"
        )
    else:
        write("The prefix cache is off. `localmla cache on` switches it on.\n")
