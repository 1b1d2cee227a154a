"""Hooks on each block that take the norm of its output and of its gradient, in every training pass.

A transient fault is gone when the step runs again, so this is the only evidence of it. The norms stay on the
device, and the host reads none until a step fails. `readings.py` then finds the block at fault.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from guardtrain.core.layout import Weight
from guardtrain.core.loop import Pass
from guardtrain.core.origin import Origin
from guardtrain.core.state import State
from guardtrain.diagnosis.readings import Reading, Side, first_bad, has_bad_output, size_of
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import Hook, block_of, has_fused_path, named_modules, plain_name
from guardtrain.numerics.norms import floats, is_dense
from guardtrain.numerics.shards import local
from guardtrain.shield import Shield


class ActivationHooks:
    def __init__(self, state: State, shield: Shield) -> None:
        self.model, self.weights = state.model, state.weights
        self._shielded = partial(shield.wrap, "A hook on a block")
        self._on_gradient = self._shielded(self._record)

        # Where ranks share one pass, bad values reach all of them. To tell whose they are, a pipeline's stage also
        # reads what it is sent, and a sliced layer is read before its results are added up.
        is_unknown = shards.world_size() > 1 and not state.is_shared
        sliced = _sliced_layers(state, or_any=is_unknown)
        allowed = state.model.hookable()
        blocks = {module: name for name, module in state.model.blocks.items() if module in allowed}
        self._after = {
            module: Hook(self._shielded(partial(self._on_output, name)))
            for module, name in (sliced | blocks).items()
            if module in allowed
        }
        self._before = {
            module: Hook(self._shielded(partial(self._on_input, name)))
            for module, name in blocks.items()
            if is_unknown or state.has_stages
        }
        self._micro_batch: int | None = None
        """The one that is running, if any."""
        self._readings: list[Reading] = []
        self._healthy: list[Reading] = []
        """Those of the last step that passed, to compare with."""
        self._hooked_weights = WeakIdKeyDictionary()

    @contextmanager
    def recording(self, current: Pass) -> Iterator[None]:
        """Hooked anew for each pass, they come after all other hooks, and validation never meets them."""
        if current.begins_step:
            self._readings = []
        handles = [m.register_forward_hook(hook) for m, hook in self._after.items() if not has_fused_path(m)]
        handles += [m.register_forward_pre_hook(hook, with_kwargs=True) for m, hook in self._before.items()]
        self._micro_batch = current.index
        try:
            yield
        finally:
            self._micro_batch = None
            for handle in handles:
                handle.remove()

    def take_as_healthy(self) -> None:
        self._healthy = self._readings or self._healthy

    def saw_bad_output(self) -> bool:
        """Whether a block has put out NaN, or an infinity that it did not in a healthy step."""
        return has_bad_output(self._readings, self._healthy)

    def origin(self, loss_is_bad: bool, finite: bool) -> Origin | None:
        """Where this rank's pass went wrong. With `finite`, look for a jump and not for absurd values."""
        readings, self._readings = self._readings, []  # they are no yardstick for later steps
        return first_bad(readings, self._healthy if finite else None, loss_is_bad)

    def _on_input(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        activations = (tensor for tensor in floats((args, kwargs)) if tensor.requires_grad)
        self._record(self._micro_batch, "input", name, next(activations, None))

    def _on_output(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        for tensor in floats(output)[:1]:
            self._record(self._micro_batch, "output", name, tensor)
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(self._on_gradient, self._micro_batch, "gradient", name))

    def _record(self, micro_batch: int | None, side: Side, name: str, tensor: Tensor | None) -> None:
        if micro_batch is not None and tensor is not None and is_dense(tensor):
            self._readings.append(Reading(micro_batch, side, name, size_of(side, local(tensor))))

    @contextmanager
    def on_weights(self) -> Iterator[None]:
        """Also read each weight's gradient, before it is averaged with the other ranks'."""
        with ExitStack() as hooks:
            self._hook_weights(hooks, "", self.model.module)
            for name, module in self.model.module.named_modules():
                if isinstance(module, FSDPModule):
                    self._hook_gathered_weights(hooks, name, module)
            yield

    def _on_weight_gradient(self, name: str, weight: Tensor) -> None:
        self._record(self._micro_batch, "weight", name, weight.grad)

    def _hook_weights(self, hooks: ExitStack, prefix: str, module: nn.Module) -> None:
        for name, weight in module.named_parameters(prefix):
            is_hookable = (
                weight.requires_grad and not isinstance(weight, DTensor) and not nn.parameter.is_lazy(weight)
            )
            if is_hookable and weight not in self._hooked_weights:
                self._hooked_weights[weight] = True
                record = self._shielded(partial(self._on_weight_gradient, plain_name(name)))
                hooks.enter_context(weight.register_post_accumulate_grad_hook(Hook(record)))

    def _hook_gathered_weights(self, hooks: ExitStack, name: str, module: Any) -> None:
        """FSDP makes the gathered weights in its first forward pass, and reuses them ever after."""

        def once(module: nn.Module, args: Any) -> None:
            self._hook_weights(hooks, name, module)
            handle.remove()

        handle = hooks.enter_context(module.register_forward_pre_hook(Hook(self._shielded(once))))


def shares_passes(state: State) -> bool:
    """Whether the ranks send each other activations, and not only weights and gradients."""
    return state.has_stages or any(shards.gather(bool(_sliced_layers(state))))


def _sliced_layers(state: State, or_any: bool = False) -> dict[nn.Module, str]:
    """Those that compute with a part of a matrix. FSDP and ZeRO gather theirs first, from flat shards or DTensors."""
    modules, layers = named_modules(state.model.module), {}
    gathered = any(isinstance(module, FSDPModule) for module in modules.values())
    blocks, mine = state.model.blocks, state.model.parameters
    with_experts = {block_of(name, blocks) for name in state.weights.keys() - mine.keys()} - {None}
    for name, weight in mine.items():
        is_sliced = len(shards.place(weight)) > gathered or _differs(state.weights.get(name), weight)
        is_sliced |= block_of(name, blocks) in with_experts
        owner = name.rpartition(".")[0]
        if (is_sliced or or_any) and local(weight).ndim > 1 and owner and owner in modules:
            layers[modules[owner]] = owner
    return layers


def _differs(known: Weight | None, weight: Tensor) -> bool:
    return known is not None and not isinstance(weight, DTensor) and len(set(known.parts.values())) > 1
