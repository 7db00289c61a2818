"""The bar of `chat_many`."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(total: int, is_wanted: bool) -> Iterator[Callable[[int], None]]:
    """On standard error, if that is a terminal or a notebook. Yields what takes the count done."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    bar = progress.Progress(
        "Replies",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        refresh_per_second=2,  # its thread takes a core from the model
        redirect_stdout=False,
        disable=not (is_wanted and (console.is_terminal or console.is_jupyter)),
    )
    with bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done)
