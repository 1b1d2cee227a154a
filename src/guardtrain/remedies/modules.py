"""Remedies that run a module differently: uncompiled, without FP8, in fp32, or on its reference.

Each wraps the `forward` of the modules that it targets. The modules themselves stay in the model, so the
optimizer, FSDP, hooks and checkpoints see no change, and the remedy can be taken back at any time.
"""

import re
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial, wraps
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from guardtrain.compat import kernels, pytorch
from guardtrain.compat.patching import replace
from guardtrain.compat.pytorch import tree_leaves, tree_map_only
from guardtrain.core.findings import Experiment, Incident
from guardtrain.core.guard import Run
from guardtrain.core.state import Model
from guardtrain.errors import InputError, choices
from guardtrain.guards.divergence import Reference
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import (
    block_of,
    is_compiled_itself,
    matches,
    named_modules,
    unwrapped,
    weights_of,
    with_parents,
)
from guardtrain.parity.pair import shared_buffers
from guardtrain.remedies.remedy import Case, Remedy
from guardtrain.remedies.trials import probes_of

Forward = Callable[..., Any]
"""A replacement for `forward`. It takes the module, the module's usual `forward`, and then the call's arguments."""
_MAX_TRIED_SINGLY = 4
"""Up to this many compiled parts are tried singly, when the hooks could not tell which is at fault."""
_16_BIT = (torch.float16, torch.bfloat16)


class ModuleRemedy(Remedy):
    """A remedy that wraps `forward`. Its target is a glob over module names, or empty for the whole model."""

    @classmethod
    @abstractmethod
    def targets(cls, incident: Incident, run: Run) -> list[str]:
        """The targets that are worth trying, the smallest first."""

    @abstractmethod
    def forward_for(self, name: str, module: nn.Module, run: Run) -> Forward:
        """What to run in place of this module's `forward`."""

    @classmethod
    def candidates(cls, case: Case, run: Run) -> Iterator[Self]:
        incident, finding, tried = case.incident, case.incident.finding, case.incident.experiments
        if (
            finding.scope != "pass"
            or incident.is_users
            or not (finding.is_bad_value or finding.kind == "divergence")
        ):
            return
        if incident.is_in_batch or (cls.experiment and tried.get(cls.experiment) is False):
            return
        # If one batch overflows in a sound model, a skip is enough, so wait for a repeat. Do not wait if a kernel
        # is wrong, or if the last good batch is not known to pass.
        if (
            incident.cause == "implementation"
            or case.halts
            or case.is_repeat
            or not tried.get(Experiment.LAST_GOOD_BATCH)
        ):
            yield from map(cls, dict.fromkeys(cls.targets(incident, run)))

    @property
    def subject(self) -> str:
        return self.target or "the whole model"

    def modules(self, model: Model) -> dict[str, nn.Module]:
        """The modules to wrap. "The whole model" includes its blocks, since a framework may call those directly."""
        if not self.target:
            return {"": model.module, **model.blocks}
        named = named_modules(model.module)
        if found := {name: module for name, module in named.items() if matches(self.target, name)}:
            return found
        raise InputError(
            f"no module matches {self.target!r}. {choices(self.target, list(model.blocks)[:40])}"
        )

    def apply(self, run: Run, undo: ExitStack) -> None:
        self.patch(run, undo)

    def patch(self, run: Run, undo: ExitStack) -> None:
        for name, module in self.modules(run.model).items():
            undo.callback(_wrap_forward(unwrapped(module), self.forward_for(name, module, run)))

    def keep_after_run(self, run: Run) -> None:
        with suppress(InputError):  # the module is gone
            self.patch(run, ExitStack())

    def should_have_prevented(self, case: Case) -> bool:
        incident = case.incident
        if incident.finding.scope != "pass" or incident.is_in_batch:
            return False
        return not self.target or any(matches(self.target, name) for name in with_parents(incident.where))


class Uncompiled(ModuleRemedy):
    """For a step that fails compiled and passes uncompiled."""

    name, experiment = "uncompiled", Experiment.UNCOMPILED

    @property
    def change(self) -> str:
        return f"{self.subject} runs uncompiled"

    @classmethod
    def targets(cls, incident: Incident, run: Run) -> list[str]:
        model = run.model
        if not model.is_compiled() and not any(shards.gather(pytorch.has_compiled())):
            return []
        parts = [
            name
            for name, module in named_modules(model.module).items()
            if name and is_compiled_itself(module)
        ]
        singly = parts if len(parts) <= _MAX_TRIED_SINGLY else []
        return [*_suspects(incident.where, model), *singly, *map(with_siblings, parts), ""]

    def modules(self, model: Model) -> dict[str, nn.Module]:
        named = named_modules(model.module).items()
        return super().modules(model) if self.target else {n: m for n, m in named if is_compiled_itself(m)}

    def forward_for(self, name: str, module: nn.Module, run: Run) -> Forward:
        return lambda own, forward, *args, **kwargs: _eagerly(forward, *args, **kwargs)

    def apply(self, run: Run, undo: ExitStack) -> None:
        super().apply(run, undo)
        if not self.target:  # what is compiled may be a function around the model, such as the loss
            undo.enter_context(torch.compiler.set_stance("force_eager"))

    def patch(self, run: Run, undo: ExitStack) -> None:
        model = run.model
        wrappers = list(self.modules(model).values() if self.target else model.outermost.modules())
        super().patch(run, undo)
        for module in wrappers:
            undo.callback(pytorch.call_uncompiled(module))


class InFp32(ModuleRemedy):
    """For a step that fails in 16 bits and passes in fp32. The weights are still stored in their own dtype."""

    name, experiment = "fp32", Experiment.FP32

    @property
    def change(self) -> str:
        return f"{self.subject} runs in fp32"

    @classmethod
    def targets(cls, incident: Incident, run: Run) -> list[str]:
        if incident.finding.kind == "divergence" and not incident.experiments[Experiment.FP32]:
            return []
        model = run.model
        named = named_modules(model.module).items()
        targets = _suspects(incident.where, model)
        return [*(t for t in targets if not any(matches(t, n) and _holds_fsdp_unit(m) for n, m in named)), ""]

    def modules(self, model: Model) -> dict[str, nn.Module]:
        found = super().modules(model)
        if self.target and any(map(_holds_fsdp_unit, found.values())):
            raise InputError(f"FSDP casts the inputs of modules inside {self.target}. Name those instead.")
        return {name: module for name, module in found.items() if not _holds_fsdp_unit(module)}

    def forward_for(self, name: str, module: nn.Module, run: Run) -> Forward:
        device_type = run.device.type
        return lambda own, forward, *args, **kwargs: _in_fp32(device_type, own, forward, args, kwargs)


class WithoutFp8(ModuleRemedy):
    """For a step that fails in FP8 and passes without."""

    name, experiment = "no_fp8", Experiment.NO_FP8

    @property
    def change(self) -> str:
        return f"{self.subject} runs without FP8"

    @classmethod
    def targets(cls, incident: Incident, run: Run) -> list[str]:
        model = run.model
        uses_fp8 = any(vars(module).get("fp8") is True for module in model.module.modules())
        return InFp32.targets(incident, run) if uses_fp8 else []

    def forward_for(self, name: str, module: nn.Module, run: Run) -> Forward:
        return _without_fp8


class OnReference(ModuleRemedy):
    """For a step that fails in a module and passes on the `DivergenceProbe`'s reference.

    The reference runs on the module's own weights, so the optimizer and the checkpoints do not change.
    """

    name, experiment = "reference", Experiment.REFERENCE

    @property
    def change(self) -> str:
        return f"{self.subject} runs on its reference"

    @classmethod
    def targets(cls, incident: Incident, run: Run) -> list[str]:
        """None unless the two are known to be the same function. If they differ, only the user knows which
        was meant."""
        if not incident.has_true_reference:
            return []
        named = named_modules(run.model.module)
        return [
            target
            for name in with_parents(incident.where)
            for target in (name, with_siblings(name))
            if name in named and all(_reference_of(run, n, m) for n, m in named.items() if matches(target, n))
        ]

    def forward_for(self, name: str, module: nn.Module, run: Run) -> Forward:
        if (reference := _reference_of(run, name, module)) is None:
            raise InputError(f"no DivergenceProbe has a reference for {name or 'the whole model'}.")
        trusted, mapping = reference
        device = run.device

        def on_reference(live: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            weights = mapping(weights_of(live))
            buffers = {
                name: buffer.to(device) for name, buffer in trusted.named_buffers() if not buffer.is_meta
            }
            tensors = buffers | shared_buffers(live, trusted, None) | dict(weights)
            return _eagerly(torch.func.functional_call, trusted.train(live.training), tensors, args, kwargs)

        return on_reference


def _reference_of(run: Run, name: str, module: nn.Module) -> Reference | None:
    return next(filter(None, (probe.reference_of(name, module) for probe in probes_of(run))), None)


def with_siblings(name: str) -> str:
    """A glob for the same part of every layer: `blocks.3.mlp` becomes `blocks.*.mlp`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _suspects(where: str | None, model: Model) -> list[str]:
    """The module at fault and its parents up to its block. Then the same in every layer, as all run the same code."""
    named, block = named_modules(model.module), block_of(where or "", model.blocks)
    names = [name for name in with_parents(where) if name in named and len(name) >= len(block or where or "")]
    return [*names, *map(with_siblings, names)]


def _eagerly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` with compilation off. If a compiler is tracing this very call, it is called as it is."""
    return (
        function(*args, **kwargs) if torch.compiler.is_compiling() else _force_eager(function, args, kwargs)
    )


@torch.compiler.disable
def _force_eager(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with torch.compiler.set_stance("force_eager"):
        return function(*args, **kwargs)


def _wrap_forward(module: nn.Module, forward: Forward) -> Callable[[], object]:
    """Put `forward` in place of the module's own, and return a function that undoes this.

    Hooks, FSDP's among them, still run around it. It is bound as a method, so that a copy of the module uses
    the copy's weights.
    """
    usual = vars(module).get("forward")
    is_method = usual is None or getattr(usual, "__self__", None) is module
    function = type(module).forward if usual is None else getattr(usual, "__func__", usual)

    @wraps(type(module).forward, updated=())
    def wrapper(own: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(own, partial(function, own) if is_method else usual, *args, **kwargs)

    return replace(module, "forward", MethodType(wrapper, module))


def _holds_fsdp_unit(module: nn.Module) -> bool:
    """Whether a part of it is sharded by itself. FSDP casts that part's inputs back, so fp32 would not reach it."""
    return any(isinstance(part, FSDPModule) and part is not module for part in module.modules())


def _fp8_off(module: nn.Module) -> AbstractContextManager[object]:
    has_te = any(map(kernels.can_use_fp8, module.modules()))
    return sys.modules["transformer_engine.pytorch"].autocast(enabled=False) if has_te else nullcontext()


def _without_fp8(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _fp8_off(module):
        return forward(*args, **kwargs)


def _in_fp32(device_type: str, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run `forward` on fp32 copies of its inputs, weights and buffers. `torch.compile` must be able to trace this."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    given = [tensor.dtype for tensor in (*tensors, *module.parameters()) if tensor.is_floating_point()]
    is_mixed, copies, buffers = torch.is_autocast_enabled(device_type), _Fp32Copies(), _Fp32Copies()
    try:
        for part in module.modules():
            copies.widen(pytorch.own_parameters(part))
            buffers.widen(pytorch.own_buffers(part))
        with torch.autocast(device_type, enabled=False), _fp8_off(module):
            output = forward(*copies.widen(args), **copies.widen(kwargs))
    finally:
        copies.put_back()
        buffers.put_back()
    buffers.write_back()
    if is_mixed or not given or given[0] not in _16_BIT:
        return output  # autocast casts it where that is needed, and it may not fit in fp16
    # The next module expects 16 bits, unless this is a loss: one number, or one for each label.
    losses = [(), *(tensor.shape for tensor in tensors if tensor.dtype == torch.long)]
    return tree_map_only(
        Tensor, lambda t: t.to(given[0]) if t.dtype == torch.float32 and t.shape not in losses else t, output
    )


class _Fp32Copies:
    """Swaps 16-bit tensors for fp32 copies until `put_back`. Gradients flow through the copies to the originals."""

    def __init__(self) -> None:
        self._swapped: list[tuple[Any, Any, Any, Any]] = []

    def widen(self, value: Any) -> Any:
        """`value` with its tensors in fp32. Lists and dicts are changed in place, since a module may return
        results in them."""
        if isinstance(value, Tensor):
            return value.float() if value.dtype in _16_BIT else value
        if type(value) is tuple:
            return tuple(self.widen(item) for item in value)
        if isinstance(value, (list, dict)):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if (wide := self.widen(item)) is not item:
                    self._swapped.append((value, key, item, wide))
                    value[key] = wide
        return value

    def put_back(self) -> None:
        for holder, key, narrow, wide in self._swapped:
            is_there = key in holder if isinstance(holder, dict) else key < len(holder)
            if is_there and holder[key] is wide:  # or else the module has made a new one, as it does a cache
                holder[key] = narrow

    def write_back(self) -> None:
        """Copy the values to the originals, since the pass may have updated buffers such as running statistics."""
        for _, _, narrow, wide in self._swapped:
            narrow.data.copy_(wide.detach())
