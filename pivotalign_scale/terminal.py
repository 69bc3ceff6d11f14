"""What the user sees while a command runs: a bar at a terminal, plain lines in a batch log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_TO_FIRST_PLAIN_LINE, SECONDS_BETWEEN_PLAIN_LINES = 5, 30


def printable(text: str) -> str:
    """Escape control characters, so that a file or class name cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def say(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a batch job's locale may lack a class's letters
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextmanager
def progress(title: str, total: int | None, *, done: int = 0, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`."""
    at_terminal = sys.stdout.isatty()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    console = Console(markup=False, highlight=False)
    with Progress(*columns, console=console, transient=True, disable=not (show and at_terminal)) as bar:
        task = bar.add_task(printable(title), total=total, completed=done)
        next_line = time.monotonic() + SECONDS_TO_FIRST_PLAIN_LINE

        def advance(count: int) -> None:
            nonlocal done, next_line
            done += count
            bar.advance(task, count)
            if show and not at_terminal and time.monotonic() > next_line:
                next_line = time.monotonic() + SECONDS_BETWEEN_PLAIN_LINES
                say(f"{title}: {done:,}" + (f" of {total:,}" if total else ""))

        yield advance
