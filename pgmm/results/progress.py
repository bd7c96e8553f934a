"""A progress bar that appears only once the work has proved long."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from threading import Event, Thread

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, TimeElapsedColumn

DELAY, _REFRESH = 1.0, 0.25  # seconds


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
    done = Event()
    thread = Thread(target=_in_notebook if console.is_jupyter else _in_terminal, args=(bar, done))
    thread.start()
    try:
        yield lambda steps=1: bar.advance(task, steps)
    finally:
        done.set()
        thread.join()


def _in_terminal(bar: Progress, done: Event) -> None:
    if not done.wait(DELAY):
        with bar:
            done.wait()


def _in_notebook(bar: Progress, done: Event) -> None:
    """rich's own display would need ipywidgets."""
    from IPython.display import display

    if not done.wait(DELAY):
        shown = display(bar.get_renderable(), display_id=True)
        while not done.wait(_REFRESH):
            shown.update(bar.get_renderable())
        shown.update({"text/plain": ""}, raw=True)


def track[T](items: Collection[T], text: str, show: bool = True) -> Iterator[T]:
    """The items, with a step of the bar for each."""
    with progress(text, len(items), show) as advance:
        for item in items:
            yield item
            advance()
