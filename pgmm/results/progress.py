"""A progress bar that appears only once the work has proved long."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from threading import Timer

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, TimeElapsedColumn

DELAY = 1.0  # seconds


@contextmanager
def progress(
    text: str, total: float | None = None, show: bool = True
) -> Iterator[Callable[..., None]]:
    """Yields ``advance(steps=1)``. With no ``total``, the bar pulses and shows the time spent."""
    console = Console(stderr=True)
    if not (show and (console.is_terminal or console.is_jupyter)):
        yield lambda steps=1: None
        return
    columns = *Progress.get_default_columns(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(escape(text), total=total)
    timer = Timer(DELAY, bar.start)
    timer.start()
    try:
        yield lambda steps=1: bar.advance(task, steps)
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()


def track[T](items: Collection[T], text: str, show: bool = True) -> Iterator[T]:
    """The items, with a step of the bar for each."""
    with progress(text, len(items), show) as advance:
        for item in items:
            yield item
            advance()
