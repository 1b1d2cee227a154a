"""Events on the terminal. Everything is printed as plain text, since names come from users."""

import re
import textwrap
from contextlib import suppress
from typing import Any

import rich
from rich.console import Console
from rich.text import Text

from guardtrain.records.event import Faults, label, pointers, quotations
from guardtrain.records.story import Story, colour_of

_STYLES = {
    "retry": "cyan",
    "skip": "yellow",
    "rollback": "magenta",
    "remedy": "bold green",
    "halt": "bold red",
    "log": "bold yellow",
}
_FORGOTTEN = 1000
"""After so many steps, a fault that comes back is printed again."""


def plain(text: object, style: str = "") -> Text:
    """Text in which neither markup nor terminal escapes have any effect."""
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", str(text)), style)


def printable(text: str) -> str:
    """One line, with an escape such as `\\n` or `\\x1b` for each character that is invisible or acts on a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _print_beside(head: Text, text: str, console: Console, style: str = "") -> None:
    message = plain(text).plain
    if console.is_terminal:
        # Wrap between words only, so that a path or a command can be copied.
        width = max(console.width - len(head), 30)
        lines = textwrap.wrap(message, width, break_long_words=False, break_on_hyphens=False)
        message = ("\n" + " " * len(head)).join(lines)
    console.print(head + Text(message, style), soft_wrap=True)


def print_event(record: dict[str, Any], to_stderr: bool = False) -> None:
    """Print an event record: its step, what was done, the message, excerpts of its documents, and what it saved."""
    console = Console(stderr=True) if to_stderr else rich.get_console()
    head = Text.assemble(
        f"step {record['step']:<5}", " ", (f"{label(record):<12}", _STYLES[record["action"]])
    )
    _print_beside(head, record["message"], console)
    for line in [*quotations(record), *pointers(record)]:
        console.print(plain(" " * len(head) + line), soft_wrap=True)


class EventPrinter:
    """Prints each fault once, and counts its repeats."""

    def __init__(self, to_stderr: bool) -> None:
        self._to_stderr, self._faults = to_stderr, Faults()
        self._seen: dict[tuple[str, ...], tuple[int, int]] = {}
        """The step at which each was printed, and how often it has happened since."""

    def show(self, record: dict[str, Any]) -> None:
        key, step = self._faults.of(record), record["step"]
        first, count = self._seen.get(key, (step, 0))
        first, count = self._seen[key] = (first, count + 1) if step < first + _FORGOTTEN else (step, 1)
        if count == 1:
            print_event(record, self._to_stderr)
        elif count in (10, 100):
            bare = {name: record[name] for name in ("step", "kind", "action")}
            print_event(
                bare | {"message": f"The same as at step {first}, {count} times so far."}, self._to_stderr
            )


def print_story(story: Story, is_guest: bool = False) -> None:
    """Beside the output of somebody else's program, it goes to the standard error."""
    console = Console(stderr=True) if is_guest else rich.get_console()
    prefix = "guardtrain: " if is_guest else ""
    (verdict, how), *reasons = story
    style = f"bold {colour_of(verdict)}"
    with suppress(OSError):
        _print_beside(Text(prefix) + plain(f"{verdict:<13}", style), how, console, style)
        for name, text in reasons:
            _print_beside(Text(" " * len(prefix)) + plain(f"{name:<13}", "bold"), text, console)


def remark(text: str) -> None:
    """A line beside the output of somebody else's program."""
    with suppress(OSError):
        Console(stderr=True).print(plain(f"guardtrain: {text}"), soft_wrap=True)


def say(text: str, style: str = "") -> None:
    with suppress(OSError):  # the output may go to a disk that is full
        rich.get_console().print(plain(text, style), soft_wrap=True)
