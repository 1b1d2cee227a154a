"""Builds what the config names, and reports a mistake under its key."""

import os
import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any, TypeVar

from pydantic import ValidationError

from guardtrain.errors import InputError
from guardtrain.records.secrets import redacted
from guardtrain.trainer.config import Spec, explain

T = TypeVar("T")
_FOLDER = "working_folder"


def construct(key: str, factory: Callable[..., T], /, *args: Any, **options: Any) -> T:
    """Call `factory`, and turn an error in its arguments into an `InputError` that names the config `key`."""
    try:
        return factory(*args, **options)
    except ValidationError as error:
        known = dict.fromkeys(field.name for field in fields(factory)) if is_dataclass(factory) else {}
        raise explain(error, f"{key}.", known | options) from None
    except InputError:
        raise
    except TypeError as error:
        given = ", ".join(f"{name}={_brief(name, value)}" for name, value in options.items())
        raise InputError(f"{key}: {error}. Check its arguments: {given or 'it has none'}.") from None
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{key}: {error}") from None


def _brief(name: str, value: Any) -> str:
    is_plain = isinstance(value, str | int | float | tuple | list | dict | None)
    return repr(value) if is_plain and redacted({name: value}) == {name: value} else "..."


def resolve(key: str, spec: Spec) -> tuple[Callable[..., Any], Spec]:
    """Import what `_target_` names, and return it with the other entries."""
    options = dict(spec)
    target = options.pop("_target_", None)
    try:
        return _import(target), options
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"{key}._target_={target} cannot be imported ({error}). Give a dotted path."
        ) from None


def _import(target: Any) -> Any:
    """The working folder is looked at last, and only for a target that is not installed. So it shadows nothing."""
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        top, folder = re.split("[.:]", target)[0], os.getcwd()
        if PathFinder.find_spec(top, [folder]) is None:
            raise
    if folder not in sys.path:
        sys.path.append(folder)
    origin = getattr(find_spec(top), "origin", None)
    if origin and not origin.startswith(os.path.join(folder, top)):
        # Its name is taken, as that of a tokenize.py is. So the folder becomes a package, with the file in it.
        sys.modules.setdefault(_FOLDER, ModuleType(_FOLDER)).__path__ = [folder]
        target = f"{_FOLDER}.{target}"
    return pkgutil.resolve_name(target)


def instantiate(key: str, spec: Spec, *args: Any) -> Any:
    """Call `_target_` with the other entries. Unlike Hydra's, this treats them as plain data."""
    factory, options = resolve(key, spec)
    return construct(key, factory, *args, **options)


def with_objects(key: str, value: Any, build: Callable[[str, Spec], Any]) -> Any:
    """`value`, in which `build` has replaced each dict with a `_target_`.

    As in Hydra, one with `_partial_: true` becomes a function that is yet to be called.
    """
    if isinstance(value, list):
        return [with_objects(f"{key}.{index}", item, build) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    built = {name: with_objects(f"{key}.{name}", item, build) for name, item in value.items()}
    if "_target_" not in built:
        return built
    if not built.pop("_partial_", False):
        return build(key, built)
    factory, options = resolve(key, built)
    return partial(factory, **options)
