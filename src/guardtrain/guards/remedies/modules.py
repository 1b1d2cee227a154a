"""What the remedies that run a module differently share: where to try them, and how to stand in for `forward`."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial, wraps
from types import MethodType
from typing import Any, Self

import torch
from torch import nn

from guardtrain.compat.patching import replace
from guardtrain.engine.findings import BadValue, Divergence, Incident
from guardtrain.engine.state import Model
from guardtrain.engine.watcher import Context
from guardtrain.errors import InputError, choices
from guardtrain.guards.remedies.remedy import Case, Remedy
from guardtrain.numerics.blocks import block_of, matches, named_modules, unwrapped

Forward = Callable[..., Any]
"""Takes the module, its usual forward pass, and then the arguments."""


class ModuleRemedy(Remedy):
    """Its target is a glob over module names, or empty for the whole model."""

    @classmethod
    @abstractmethod
    def targets(cls, incident: Incident, run: Context) -> list[str]:
        """Where it is worth trying, the smallest part first."""

    @abstractmethod
    def forward_for(self, name: str, module: nn.Module, run: Context) -> Forward: ...

    @classmethod
    def candidates(cls, case: Case, run: Context) -> Iterator[Self]:
        incident, tried = case.incident, case.incident.experiments
        if not isinstance(incident.finding, BadValue | Divergence) or incident.finding.scope != "pass":
            return
        if incident.is_in_batch or tried.get(cls.proof or "") is False:
            return
        # One batch that is too much for a sound model is skipped. A kernel that is wrong once will be so again.
        if (
            incident.cause == "implementation"
            or case.halts
            or case.is_repeat
            or not tried.get("last good batch")
        ):
            yield from map(cls, dict.fromkeys(cls.targets(incident, run)))

    @property
    def subject(self) -> str:
        return self.target or "the whole model"

    def modules(self, model: Model) -> dict[str, nn.Module]:
        """For the whole model also its blocks, since a framework may call those without the model's `forward`."""
        if not self.target:
            return {"": model.module, **model.blocks}
        named = named_modules(model.module)
        if found := {name: module for name, module in named.items() if matches(self.target, name)}:
            return found
        raise InputError(
            f"no module matches {self.target!r}. {choices(self.target, list(model.blocks)[:40])}"
        )

    def apply(self, run: Context, undo: ExitStack) -> None:
        self.patch(run, undo)

    def patch(self, run: Context, undo: ExitStack) -> None:
        for name, module in self.modules(run.model()).items():
            undo.callback(_stand_in(unwrapped(module), self.forward_for(name, module, run)))

    def leave_on(self, run: Context) -> None:
        with suppress(InputError):  # the module is gone
            self.patch(run, ExitStack())

    def should_have_prevented(self, case: Case) -> bool:
        incident = case.incident
        if incident.finding.scope != "pass" or incident.is_in_batch:
            return False
        return not self.target or any(matches(self.target, name) for name in lineage(incident.where))


def lineage(name: str | None) -> list[str]:
    """A name, and those of all that hold it."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]


def with_siblings(name: str) -> str:
    """A glob for the same part of every layer, since they all run the same code."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def around(where: str | None, model: Model) -> list[str]:
    """The module at fault and those that hold it, up to its block. Then the same in every layer."""
    named, block = named_modules(model.module), block_of(where or "", model.blocks)
    names = [name for name in lineage(where) if name in named and len(name) >= len(block or where or "")]
    return [*names, *map(with_siblings, names)]


def eagerly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Nothing that it calls is compiled, unless it is itself being traced into a graph."""
    return function(*args, **kwargs) if torch.compiler.is_compiling() else _forced(function, args, kwargs)


@torch.compiler.disable
def _forced(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with torch.compiler.set_stance("force_eager"):
        return function(*args, **kwargs)


def _stand_in(module: nn.Module, forward: Forward) -> Callable[[], object]:
    """Hooks, FSDP's among them, stay around it. It is bound as a method, so that a copy uses its own weights."""
    usual = vars(module).get("forward")
    is_method = usual is None or getattr(usual, "__self__", None) is module
    function = type(module).forward if usual is None else getattr(usual, "__func__", usual)

    @wraps(type(module).forward, updated=())
    def stand_in(own: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(own, partial(function, own) if is_method else usual, *args, **kwargs)

    return replace(module, "forward", MethodType(stand_in, module))
