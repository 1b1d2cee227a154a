"""Keeps the promise that watching never ends a run."""

import logging
from collections.abc import Callable
from typing import Any

log = logging.getLogger("guardtrain")


class Shield:
    """Catches what a hook, a trace, a probe or a record raises, and says so once for each.

    Put it around our own work only. What the user's model raises must still reach the user.
    """

    def __init__(self) -> None:
        self.failures: dict[str, str] = {}
        """The first error of each kind of work. The summary lists them, so none reads as a pass."""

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
        if what not in self.failures:
            self.failures[what] = repr(error)
            log.warning("guardtrain: %s failed, and training goes on: %r", what, error)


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
