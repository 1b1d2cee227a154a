"""Standing in front of a method where a library has no hook, on one object and for a while."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any


def existing(owner: Any, name: str) -> Any:
    """`getattr`, from within this package, so that `versions.moved_name` explains a failure."""
    return getattr(owner, name)


def assign(owner: Any, name: str, value: Any) -> None:
    """A plain assignment to a name that has moved would do nothing, and raise nothing."""
    existing(owner, name)
    setattr(owner, name, value)


def replace(owner: Any, name: str, value: Any) -> Callable[[], object]:
    """Returns a function that undoes it."""
    existing(owner, name)
    own = vars(owner)
    undo = partial(own.update, {name: own[name]}) if name in own else partial(own.pop, name, None)
    own[name] = value
    return undo


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    undo = replace(owner, name, value)
    try:
        yield
    finally:
        undo()


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """`wrapper` gets the original method, and then the arguments."""
    return replaced(owner, name, partial(wrapper, getattr(owner, name)))


def inherits(owner: object, name: str, base: type) -> bool:
    """Whether a method is still the one of `base`."""
    return getattr(getattr(owner, name), "__func__", None) is getattr(base, name)
