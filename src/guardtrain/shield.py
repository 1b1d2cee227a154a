"""Keeps the promise that watching never ends a run."""

import logging
from collections.abc import Callable
from typing import Any

from guardtrain.errors import cause_of, console_is_published

log = logging.getLogger("guardtrain")


class Shield:
    """Catches what a hook, a trace, a probe or a record raises, and says so once for each.

    Put it around our own work only. What the user's model raises must still reach the user.
    """

    def __init__(self) -> None:
        self._failures: dict[str, tuple[str, str]] = {}
        """For each kind of work, the cause of its first error and that error's text."""

    def failures(self, with_text: bool) -> list[str]:
        """The summary lists them, so that none reads as a pass. The text may quote the user's data."""
        return [f"{what}: {cause}{text * with_text}" for what, (cause, text) in self._failures.items()]

    def __call__(self, what: str) -> "_Behind":
        return _Behind(self, what)

    def wrap(self, what: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """A version of `function` that returns None if it fails."""

        def shielded(*args: Any) -> Any:
            try:
                return function(*args)
            except Exception as error:
                self.report(what, error)

        return shielded

    def report(self, what: str, error: Exception) -> None:
        if what in self._failures:
            return
        cause, text = cause_of(error), str(error)
        # A full disk fails every kind of writing, and is said once.
        is_news = not any(earlier in text for earlier, _ in self._failures.values())
        self._failures[what] = cause, "" if cause in text else f" ({text})"
        if is_news:
            quoted = "" if console_is_published() else self._failures[what][1]
            log.warning("guardtrain: %s failed, and training goes on: %s%s", what, cause, quoted)


class _Behind:
    """A class and not a generator, because every step enters several."""

    def __init__(self, shield: Shield, what: str) -> None:
        self._shield, self._what = shield, what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self._shield.report(self._what, error)
        return isinstance(error, Exception)
