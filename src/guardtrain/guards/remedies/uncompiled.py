"""For a step that fails compiled and passes uncompiled."""

from contextlib import ExitStack

import torch
from torch import nn

from guardtrain.compat import pytorch
from guardtrain.engine.findings import Incident
from guardtrain.engine.state import Model
from guardtrain.engine.watcher import Context
from guardtrain.guards.remedies.modules import Forward, ModuleRemedy, around, eagerly, with_siblings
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
            name for name, module in named_modules(model.module).items() if name and _is_compiled(module)
        ]
        singly = parts if len(parts) <= _ONE_BY_ONE else []
        return [*around(incident.where, model), *singly, *map(with_siblings, parts), ""]

    def modules(self, model: Model) -> dict[str, nn.Module]:
        named = named_modules(model.module).items()
        return super().modules(model) if self.target else {n: m for n, m in named if _is_compiled(m)}

    def forward_for(self, name: str, module: nn.Module, run: Context) -> Forward:
        return lambda own, forward, *args, **kwargs: eagerly(forward, *args, **kwargs)

    def apply(self, run: Context, undo: ExitStack) -> None:
        super().apply(run, undo)
        if not self.target:  # what is compiled may be a function around the model, such as the loss
            undo.enter_context(torch.compiler.set_stance("force_eager"))

    def patch(self, run: Context, undo: ExitStack) -> None:
        model = run.model()
        wrappers = list(self.modules(model).values() if self.target else model.outermost.modules())
        super().patch(run, undo)
        for module in wrappers:
            undo.callback(pytorch.call_uncompiled(module))


def _is_compiled(module: nn.Module) -> bool:
    return pytorch.is_compiled_in_place(module) or pytorch.has_compiled_forward(module)
