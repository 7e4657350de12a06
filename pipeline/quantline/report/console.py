"""Progress bars and messages in the terminal."""

import errno
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import typer
from rich import progress as bars
from rich.console import Console, RenderableType
from rich.text import Text

from quantline.errors import QuantlineError
from quantline.progress import Item, Progress

BAD_INPUT, NOT_GOOD_ENOUGH = 2, 3  # exit statuses
_SECONDS_BETWEEN_LINES = 10
_REMEDIES: dict[int | None, str] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some space on its disk."),
    errno.EROFS: "Choose a folder that you may write to.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.EIO: "Check the disk or the network share.",
}
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def escaped(text: str) -> str:
    """Spell out what a terminal would take for a command, and bytes that are not UTF-8."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1].replace("udc", "x"), text)


def literal(text: str, style: str = "") -> Text:
    """Escape text, so that neither rich nor the terminal takes it for markup or a command."""
    return Text(escaped(text), style)


def print_block(console: Console, block: RenderableType) -> None:
    """Print a table or a paragraph, without the spaces that rich pads its lines with."""
    for segments in console.render_lines(block, pad=False):
        line = Text.assemble(*((part.text, part.style or "") for part in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def fail(console: Console, label: str, lines: Iterable[str]) -> NoReturn:
    """End with exit status 3, and with its reason as the last line."""
    print_labelled(console, label, "red", lines)
    raise typer.Exit(NOT_GOOD_ENOUGH)


def print_labelled(console: Console, label: str, colour: str, lines: Iterable[str]) -> None:
    for line in lines:
        text = Text.assemble((f"{label}: ", f"bold {colour}"), literal(line))
        console.print(text, soft_wrap=True)


class ConsoleProgress(Progress):
    """One line for each finished stage. Meanwhile a terminal shows a bar, and a log gets a line
    every few seconds."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self._bars = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeElapsedColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._stage, self._started, self._last_line = "", 0.0, 0.0
        self._where = ""  # the stage, and its step if it has steps

    def close(self) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def stage_started(self, name: str) -> None:
        self._stage = self._where = name
        self._started = self._last_line = self._bars.get_time()
        self._show(name, None)

    def step(self, number: int, steps: Sequence[str]) -> None:
        self._where = f"{self._stage}, step {number} of {len(steps)} ({steps[number - 1]})"
        self._show(self._where, None)

    def stage_finished(self, name: str, seconds: float, summary: str, cached: bool) -> None:
        self.close()
        duration = "cached" if cached else f"{seconds:.1f} s"
        columns = (f"  {name:<11}", "bold"), (f"{duration:>8}  ", "dim")
        self.console.print(Text.assemble(*columns, literal(summary)), soft_wrap=True)

    def note(self, text: str) -> None:
        print_labelled(self.console, "Note", "cyan", [text])

    def track(self, items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
        doing, begin = f"{self._where}: {description}", self._bars.get_time()
        task = self._show(doing, total)
        for done, item in enumerate(items, 1):
            self._bars.advance(task)
            now = self._bars.get_time()
            if not self.console.is_terminal and now - self._last_line >= _SECONDS_BETWEEN_LINES:
                self._last_line, left = now, (now - begin) / done * max(0, total - done)
                line = f"    {doing}, {done} of {total}" + f", about {left:.0f} s left" * (
                    left >= 1
                )
                self.console.print(literal(line), soft_wrap=True)
            yield item
        self._show(self._where, None)

    def _show(self, description: str, total: int | None) -> bars.TaskID:
        for task in self._bars.task_ids:
            self._bars.remove_task(task)
        self._bars.start()
        task = self._bars.add_task(description, total=total)
        self._bars.tasks[-1].start_time = self._started  # the clock shows the whole stage
        return task


@contextmanager
def terminal() -> Iterator[ConsoleProgress]:
    """Show a command's progress, and turn bad input into a message and exit status 2."""
    progress = ConsoleProgress(Console(highlight=False))
    try:
        yield progress
    except (QuantlineError, OSError) as error:
        progress.close()
        message = _about_path(error) if isinstance(error, OSError) else str(error)
        if message is None:
            raise
        print_labelled(Console(stderr=True), "Error", "red", message.splitlines())
        raise typer.Exit(BAD_INPUT) from None
    finally:
        progress.close()


def _about_path(error: OSError) -> str | None:
    """Word a refusal by the file system. Any other error of the system is a bug of ours."""
    paths = (error.filename, error.filename2)
    names = [os.fsdecode(path) for path in paths if isinstance(path, str | bytes | os.PathLike)]
    if not (names or error.errno in _REMEDIES):
        return None
    remedy = _REMEDIES.get(error.errno, "Check the path and its permissions.")
    return f"Cannot use {' or '.join(names) or 'a file'}: {error.strerror}. {remedy}"


def tolerate_any_encoding() -> None:
    """Replace characters that the terminal lacks, such as ×, so that they do not end the run."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
