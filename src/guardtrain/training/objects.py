"""Builds what the config names, and reports a mistake under its key."""

import pkgutil
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from pydantic import ValidationError

from guardtrain.errors import InputError
from guardtrain.training.config import Spec, explain

T = TypeVar("T")


def construct(key: str, factory: Callable[..., T], *args: Any, **options: Any) -> T:
    try:
        return factory(*args, **options)
    except ValidationError as error:
        known = dict.fromkeys(field.name for field in fields(factory)) if is_dataclass(factory) else {}
        raise explain(error, f"{key}.", known | options) from None
    except InputError:
        raise
    except TypeError as error:
        given = ", ".join(f"{name}={value!r}" for name, value in options.items())
        raise InputError(f"{key}: {error}. Check its arguments: {given}.") from None
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{key}: {error}") from None


def instantiate(key: str, spec: Spec, *args: Any) -> Any:
    """Call `_target_` with the other entries. Unlike Hydra's, this treats them as plain data."""
    options = dict(spec)
    target = options.pop("_target_", None)
    try:
        factory = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"{key}._target_={target} cannot be imported ({error}). Give a dotted path."
        ) from None
    return construct(key, factory, *args, **options)
