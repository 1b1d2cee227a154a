"""For a step that fails compiled and passes uncompiled."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import nn

from guardtrain.compat import pytorch
from guardtrain.engine.findings import Incident
from guardtrain.engine.watcher import Context
from guardtrain.guards.remedies.modules import Forward, ModuleRemedy, around, with_siblings
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import named_modules

_ONE_BY_ONE = 4
"""Up to this many compiled parts are tried singly, when the hooks could not tell which is at fault."""


class Uncompiled(ModuleRemedy):
    name, proof = "uncompiled", "uncompiled"

    @property
    def change(self) -> str:
        return f"{self.subject} runs uncompiled"

    @classmethod
    def targets(cls, incident: Incident, run: Context) -> list[str]:
        model = run.model()
        if not model.is_compiled() and not any(shards.gather(pytorch.has_compiled())):
            return []
        parts = [
            name
            for name, module in named_modules(model.module).items()
            if name and (pytorch.is_compiled_in_place(module) or pytorch.has_compiled_forward(module))
        ]
        singly = parts if len(parts) <= _ONE_BY_ONE else []
        return [*around(incident.where, model), *singly, *map(with_siblings, parts), ""]

    def forward_for(self, name: str, module: nn.Module, run: Context) -> Forward:
        return _eagerly

    def apply(self, run: Context, undo: ExitStack) -> None:
        model = run.model()
        for module in self.modules(model).values() if self.target else model.outermost.modules():
            undo.callback(pytorch.call_uncompiled(module))
        super().apply(run, undo)

    def watching(self) -> AbstractContextManager[object]:
        """What is compiled may be a function around the model, such as the loss."""
        return nullcontext() if self.target else torch.compiler.set_stance("force_eager")


def _eagerly(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.compiler.set_stance("force_eager"):
        return forward(*args, **kwargs)
