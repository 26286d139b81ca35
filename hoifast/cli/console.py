"""Progress and messages, on stderr."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click
from rich import progress
from rich.console import Console

from hoifast.cli.options import flag
from hoifast.errors import Message, spelled

if TYPE_CHECKING:
    from hoifast.runtime.executor import Progress

LOGGERS = ("hoifast", "hoifast_engines")


class Display(logging.Handler):
    """Shows the library's log, and on a terminal a bar for each image under way."""

    def __init__(self, images: int) -> None:
        super().__init__(logging.INFO)
        self.console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self.bars = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            console=self.console,
            transient=True,
            redirect_stdout=False,
            disable=not self.console.is_terminal,
        )
        self.images, self.done = images, 0
        self.overall = self.bars.add_task("loading", total=None)
        self.tenth: tuple[int, int] | None = None
        self.rows: dict[int, progress.TaskID] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.say(spelled(record.msg, flag) if isinstance(record.msg, Message) else record.getMessage())

    def say(self, message: str, style: str | None = None) -> None:
        self.console.print("".join(c if c.isprintable() else " " for c in message), style=style)

    def advance(self, report: Progress) -> None:
        if report.image not in self.rows:
            self.rows[report.image] = self.bars.add_task("")
            self._count()
        name = f"image {report.image + 1}: {report.stage}" if self.images > 1 else report.stage
        self.bars.update(self.rows[report.image], description=name, completed=report.step, total=report.steps)

    def deliver(self, line: str) -> None:
        """Prints the next image's line on stdout, if it has one."""
        if self.done in self.rows:
            self.bars.remove_task(self.rows.pop(self.done))
        self.done += 1
        self._count()
        if line and sys.stdout.isatty() and self.console.is_terminal:
            self.say(line)  # the same screen, where the bars would draw over it
        elif line:
            click.echo(os.fsencode(line))  # a file's name may be in no known encoding

    def count(self, label: str, done: int, total: int) -> None:
        """Sets the overall bar. Off a terminal, it says a line at each tenth."""
        self.bars.update(self.overall, description=label, completed=done, total=total, visible=True)
        if not self.console.is_terminal and (tenth := (total, 10 * done // max(total, 1))) != self.tenth:
            self.tenth = tenth
            self.say(label)

    def _count(self) -> None:
        name = f"{self.done} of {self.images} done"
        self.bars.update(
            self.overall, description=name, completed=self.done, total=self.images, visible=self.images > 1
        )


@contextmanager
def display(images: int) -> Iterator[Display]:
    shown, loggers = Display(images), [logging.getLogger(name) for name in LOGGERS]
    for logger in loggers:
        logger.addHandler(shown)
        logger.setLevel(logging.INFO)
    try:
        with shown.bars:
            yield shown
    finally:
        for logger in loggers:
            logger.removeHandler(shown)
