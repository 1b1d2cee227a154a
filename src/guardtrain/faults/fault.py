"""Damages a run on purpose, in any loop, to see what the guards do about it."""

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

from guardtrain.compat.pytorch import tree_leaves, tree_map_only
from guardtrain.errors import InputError, choices
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import matches, named_modules, weights_of, with_parents

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_ON_MODULES = ("activation", "activation_gradient")


@pydantic.dataclasses.dataclass(eq=False, kw_only=True, config=pydantic.ConfigDict(extra="forbid"))
class Fault(Callback):
    """Plants a NaN, a flipped bit or a huge value in a run, to try your guards' settings before an expensive job.

    List it beside the guards, in `callbacks=` or `guards=`. They are told nothing, and see only its effects.
    It logs nothing itself. After the run, its attribute `struck` lists the steps that it hit.

    Example:
        fault = guardtrain.Fault(target="activation", where="blocks.1", step=5)
        L.Trainer(max_steps=10, callbacks=[fault, *guardtrain.default_guards()]).fit(model, loader)
        assert fault.struck == [5]  # the guards retried that step, and named blocks.1

    Args:
        target: What to damage: a module's output (`activation`) or the gradient of that
            (`activation_gradient`); a `weight`, its `gradient` or its `optimizer_state`; or the `batch`. Of a
            batch, the first floating-point tensor is damaged. If it has none, its first tensor is filled with
            random tokens.
        kind: `nan`, `inf` and `-inf` overwrite the first element, and `bit_flip` flips the top bit of its
            exponent. `scale` multiplies the whole tensor by `factor`.
        where: A glob over module or parameter names, in which `*` stops at a dot. The first match is damaged,
            and a module's name also stands for its first parameter. Every target but `batch` needs it.
        step: The step to hit, or the first one with `probability` or `lasting`.
        probability: Hit each step with this chance. Give this, `step`, or both.
        lasting: Strike every pass from `step` on, retries included, as a bug does. By default a fault strikes
            once in a step, as a hardware glitch does, so the retry is clean.
        until: The last step that can be hit.
        rank: The only rank to damage. By default, all.
        factor: The multiplier for `kind="scale"`.
        row: Damage only this row. It counts in the whole tensor, also if that is sharded.
        state: The key of the optimizer state to damage.
        seed: Seeds `probability` and the random tokens. The run's own random numbers are not touched.

    Limits:
        - Damage to a weight, to optimizer state or to a batch is made in place, so a retry meets it again.
        - An optimizer has no state to damage before its first update.
    """

    target: Literal["activation", "activation_gradient", "gradient", "weight", "optimizer_state", "batch"]
    kind: Literal["nan", "inf", "-inf", "scale", "bit_flip"] = "nan"
    where: str | None = None
    step: NonNegativeInt | None = None
    probability: Annotated[float, Field(ge=0, le=1)] | None = None
    lasting: bool = False
    until: NonNegativeInt | None = None
    rank: NonNegativeInt | None = None
    factor: float = 1e30
    row: NonNegativeInt | None = None
    state: str = "exp_avg"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.step is None and self.probability is None:
            raise InputError("A fault needs a step or a probability, as in step=5 or probability=0.01.")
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
        """Find the target in `model`. `step` returns the present step, or None outside training.

        A loop then calls `before_pass` and `after_backward` for each micro-batch, and `remove` at the end.
        """
        self._model, self._step, self._optimizers = model, step, optimizers
        self._last_struck = -1
        if self.rank is not None and self.rank >= shards.world_size():
            raise InputError(
                f"A fault is set for rank {self.rank}, and the last rank is {shards.world_size() - 1}."
            )
        if self.where is None:
            return
        shards.reshard(model)
        names: dict[str, Any] = named_modules(model) if self.target in _ON_MODULES else weights_of(model)
        # A module's name also stands for its first parameter.
        found = [name for name in names if any(matches(self.where, p) for p in with_parents(name))]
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
        """Whether the fault is scheduled for this step. All ranks get the same answer."""
        if step < (self.step or 0) or (self.until is not None and step > self.until):
            return False
        if self.probability is not None:
            # Its own stream, by step: the run's streams are untouched, and a resumed run is hit alike.
            return random.Random(f"{self.seed}/{step}").random() < self.probability
        return self.lasting or step == self.step

    def _strikes(self) -> bool:
        """Whether to do damage now, on this rank. It notes the strike, so that the next pass is spared unless
        `lasting`."""
        step = self._step()
        if step is None or not self._is_hit(step) or (self._last_struck == step and not self.lasting):
            return False
        if self._last_struck != step:
            self.struck.append(step)
        self._last_struck = step
        return self.rank in (None, shards.rank())

    def _damage(self, tensor: Tensor) -> Tensor:
        """Damage `tensor` in place. If it is sharded and there is a `row`, only the rank that holds that row does."""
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
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        if not tensors:
            raise InputError(f"A fault's where={self.where!r} returns no tensor. Name a module inside it.")
        first = tensors[0]
        if self.target == "activation":
            if not self._strikes():
                return None
            damaged = first.clone()
            # Autograd would take an overwritten element for a constant, and stop its gradient. A device does not.
            self._damage(damaged if self.kind == "scale" else damaged.detach())
            return tree_map_only(Tensor, lambda each: damaged if each is first else each, output)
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
            self._damage_batch(batch, step)
        elif self.target == "weight":
            self._damage(self._victim)
        elif state := next(filter(None, (o.state.get(self._victim) for o in self._optimizers())), None):
            if self.state not in state:
                raise InputError(f"The optimizer has no state {self.state!r}. {choices(self.state, state)}")
            self._damage(state[self.state])

    def _damage_batch(self, batch: Any, step: int) -> None:
        leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if floating := [tensor for tensor in tensors if tensor.is_floating_point()]:
            self._damage(floating[0])
        else:  # tokens cannot be NaN or huge, so they turn to noise, within the range that they span
            noise = torch.Generator(tensors[0].device).manual_seed(self.seed + step)
            tensors[0].random_(0, int(tensors[0].max()) + 1, generator=noise)

    def after_backward(self) -> None:
        if self.target == "gradient" and self._victim.grad is not None and self._strikes():
            self._damage(self._victim.grad)

    def remove(self) -> None:
        self._hooks.close()
        for name in ("_model", "_step", "_optimizers", "_victim"):
            vars(self).pop(name, None)

    # Under Lightning, these hooks make the calls that `plant` describes.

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
