"""For a step that fails in a module and passes on its reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from guardtrain.engine.findings import Incident
from guardtrain.engine.watcher import Context
from guardtrain.errors import InputError
from guardtrain.guards.remedies.modules import Forward, ModuleRemedy, eagerly, lineage, with_siblings
from guardtrain.numerics.blocks import matches, named_modules, plain_name
from guardtrain.parity.pair import shared_buffers


class OnReference(ModuleRemedy):
    """The weights stay the module's own, so the optimizer and the checkpoints do not change."""

    name, proof = "reference", "reference"

    @property
    def change(self) -> str:
        return f"{self.subject} runs on its reference"

    @classmethod
    def targets(cls, incident: Incident, run: Context) -> list[str]:
        """Of two different functions, only the user knows which was meant."""
        if not incident.has_true_reference:
            return []
        named = named_modules(run.model().module)
        return [
            target
            for name in lineage(incident.where)
            for target in (name, with_siblings(name))
            if name in named and all(run.reference_of(n, m) for n, m in named.items() if matches(target, n))
        ]

    def forward_for(self, name: str, module: nn.Module, run: Context) -> Forward:
        if (reference := run.reference_of(name, module)) is None:
            raise InputError(f"no DivergenceProbe has a reference for {name or 'the whole model'}.")
        twin, mapping = reference
        device = run.device

        def on_twin(live: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            weights = mapping({plain_name(name): weight for name, weight in live.named_parameters()})
            buffers = {name: buffer.to(device) for name, buffer in twin.named_buffers() if not buffer.is_meta}
            tensors = buffers | shared_buffers(live, twin, None) | dict(weights)
            return eagerly(torch.func.functional_call, twin.train(live.training), tensors, args, kwargs)

        return on_twin
