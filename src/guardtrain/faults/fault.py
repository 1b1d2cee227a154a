"""Damages a run on purpose, in any loop."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Annotated, Any, Literal

import pydantic
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn
from torch.optim import Optimizer

from guardtrain.compat.pytorch import tree_leaves
from guardtrain.errors import InputError, choices
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import matches, named_modules, plain_name

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_ON_MODULES = ("activation", "activation_gradient")


@pydantic.dataclasses.dataclass(eq=False, kw_only=True, config=pydantic.ConfigDict(extra="forbid"))
class Fault(Callback):
    """Plants a fault, for a fire drill. List it beside the guards, which learn nothing from it but its effects."""

    target: Literal["activation", "activation_gradient", "gradient", "weight", "optimizer_state", "batch"]
    kind: Literal["nan", "inf", "-inf", "scale", "bit_flip"] = "nan"
    """`scale` multiplies the whole tensor, or one `row`. The others damage one element."""
    where: str | None = None
    """A glob over module or parameter names. The first match is damaged."""
    step: NonNegativeInt | None = None
    probability: Annotated[float, Field(ge=0, le=1)] | None = None
    """The chance of each step from `step` on being hit."""
    lasting: bool = False
    """A fault strikes once in a step, so a retry is clean. A lasting one strikes every pass from `step` on."""
    until: NonNegativeInt | None = None
    """The last step that can be hit."""
    rank: NonNegativeInt | None = None
    """By default, all ranks."""
    factor: float = 1e30
    row: NonNegativeInt | None = None
    state: str = "exp_avg"
    """Which optimizer state."""
    seed: int = 0

    def __post_init__(self) -> None:
        if self.step is None and self.probability is None:
            raise InputError("A fault needs a step or a probability.")
        if self.where is None and self.target != "batch":
            raise InputError(f"A fault in the {self.target} needs `where`: a module or parameter name.")
        self.struck: list[int] = []
        """The steps that were hit, on any rank."""
        self._hooks = ExitStack()

    def plant(
        self,
        model: nn.Module,
        step: Callable[[], int | None],
        optimizers: Callable[[], Sequence[Optimizer]],
    ) -> None:
        """`step` gives None outside training. Then call `before_pass` and `after_backward`, and last `remove`."""
        self._model, self._step, self._optimizers = model, step, optimizers
        self._spent_at = -1
        if self.rank is not None and self.rank >= shards.world_size():
            raise InputError(
                f"A fault is set for rank {self.rank}, and the last rank is {shards.world_size() - 1}."
            )
        if self.where is None:
            return
        shards.reshard(model)
        weights = {plain_name(name): weight for name, weight in model.named_parameters()}
        names: dict[str, Any] = named_modules(model) if self.target in _ON_MODULES else weights
        # A module's name also stands for its first parameter.
        found = [
            n
            for n in names
            if n
            and any(
                matches(self.where, ".".join(n.split(".")[:depth])) for depth in range(1, n.count(".") + 2)
            )
        ]
        if not found:
            raise InputError(
                f"A fault's where={self.where!r} matches nothing, and `*` stops at a dot. "
                f"{choices(self.where, list(filter(None, names))[:60])}"
            )
        self._victim = names[found[0]]
        if self.target in _ON_MODULES:
            self._hooks.enter_context(
                self._victim.register_forward_hook(torch.compiler.disable(self._on_output))
            )

    def _is_hit(self, step: int) -> bool:
        if step < (self.step or 0) or (self.until is not None and step > self.until):
            return False
        if self.probability is not None:
            # Its own stream, by step: the run's streams are untouched, and a resumed run is hit alike.
            return random.Random(f"{self.seed}/{step}").random() < self.probability
        return self.lasting or step == self.step

    def _strikes(self) -> bool:
        step = self._step()
        if step is None or not self._is_hit(step) or (self._spent_at == step and not self.lasting):
            return False
        if self._spent_at != step:
            self.struck.append(step)
        self._spent_at = step
        return self.rank in (None, shards.rank())

    def _damage(self, tensor: Tensor) -> Tensor:
        """In place. `row` counts in the whole tensor, so of a sharded one only its holder is hit."""
        part = shards.local(tensor)
        if self.row is not None:
            row = self.row - shards.offset(tensor)[0]
            part = part[max(row, 0) : max(row + 1, 0)]
        if self.kind == "scale":
            part.mul_(self.factor)
        elif part.numel():
            element = part[(0,) * part.ndim]
            if self.kind == "bit_flip":  # the top bit of the exponent
                bits = element.detach().view(_INTEGERS[element.element_size()])
                bits ^= 1 << (8 * element.element_size() - 2)
            else:
                element.fill_({"nan": math.nan, "inf": math.inf, "-inf": -math.inf}[self.kind])
        return tensor

    def _on_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        first = output[0] if isinstance(output, tuple) else output
        if self.target == "activation":
            damaged = self._damage(first.clone()) if self._strikes() else None
            return (damaged, *output[1:]) if damaged is not None and isinstance(output, tuple) else damaged
        if first.requires_grad:
            first.register_hook(lambda grad: self._damage(grad.clone()) if self._strikes() else None)
        return None

    @torch.no_grad()
    def before_pass(self, batch: Any) -> None:
        step = self._step() or 0
        if self.target == "weight" and self._is_hit(step):
            shards.reshard(self._model)  # on all ranks, so that all gather again
        if self.target not in ("batch", "weight", "optimizer_state") or not self._strikes():
            return
        if self.target == "batch":
            tensors = [
                leaf
                for leaf in tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
                if isinstance(leaf, Tensor)
            ]
            if floating := [tensor for tensor in tensors if tensor.is_floating_point()]:
                self._damage(floating[0])
            else:  # tokens cannot be NaN or huge, so they turn to noise, within the range that they span
                noise = torch.Generator(tensors[0].device).manual_seed(self.seed + step)
                tensors[0].random_(0, int(tensors[0].max()) + 1, generator=noise)
        elif self.target == "weight":
            self._damage(self._victim)
        elif state := next(filter(None, (o.state.get(self._victim) for o in self._optimizers())), None):
            if self.state not in state:
                raise InputError(f"The optimizer has no state {self.state!r}. {choices(self.state, state)}")
            self._damage(state[self.state])

    def after_backward(self) -> None:
        if self.target == "gradient" and self._victim.grad is not None and self._strikes():
            self._damage(self._victim.grad)

    def remove(self) -> None:
        self._hooks.close()
        for name in ("_model", "_step", "_optimizers", "_victim"):
            vars(self).pop(name, None)

    # The same under Lightning

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.plant(
            pl_module, lambda: trainer.global_step if trainer.training else None, lambda: trainer.optimizers
        )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.before_pass(batch)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.after_backward()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.remove()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.remove()
