"""Events on the terminal. Everything is printed as plain text, since names come from users."""

import re
import textwrap
from contextlib import suppress
from typing import Any

import rich
from rich.console import Console
from rich.text import Text

from guardtrain.records.event import label, quotations

_STYLES = {
    "retry": "cyan",
    "skip": "yellow",
    "rollback": "magenta",
    "remedy": "bold green",
    "halt": "bold red",
    "log": "bold yellow",
}


def plain(text: object, style: str = "") -> Text:
    """Text in which neither markup nor terminal escapes have any effect."""
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", str(text)), style)


def printable(text: str) -> str:
    """One line, with an escape such as `\\n` or `\\x1b` for each character that is invisible or acts on a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def print_event(record: dict[str, Any], to_stderr: bool = False) -> None:
    """Print an event record: its step, what was done, the message, and excerpts of its documents."""
    console = Console(stderr=True) if to_stderr else rich.get_console()
    head = Text.assemble(
        f"step {record['step']:<5}", " ", (f"{label(record):<12}", _STYLES[record["action"]])
    )
    message = plain(record["message"])
    if console.is_terminal:
        # Wrap between words only, so that a path or a command can be copied.
        lines = textwrap.wrap(
            message.plain, max(console.width - len(head), 30), break_long_words=False, break_on_hyphens=False
        )
        message = Text(("\n" + " " * len(head)).join(lines))
    console.print(head + message, soft_wrap=True)
    for line in quotations(record):
        console.print(plain(" " * len(head) + line), soft_wrap=True)


def remark(text: str) -> None:
    """A line beside the output of somebody else's program."""
    with suppress(OSError):
        Console(stderr=True).print(plain(f"guardtrain: {text}"), soft_wrap=True)


def say(text: str, style: str = "") -> None:
    with suppress(OSError):  # the output may go to a disk that is full
        rich.get_console().print(plain(text, style), soft_wrap=True)
