"""A run that learns nothing, seen in the numbers that each step has anyway: its norms and each rank's loss."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from guardtrain.compat import pytorch
from guardtrain.core.guard import Run
from guardtrain.core.measurement import Measurement
from guardtrain.guards.setup.weights import ORDINARY_RATE, STILL
from guardtrain.numerics import shards
from guardtrain.numerics.norms import is_dense, sample
from guardtrain.records.mistake import Mistake, some

AWAKE = 20
"""After this many steps, layers that start at zero have come to life, and each expert has had a token."""
_SAME_LOSSES = 3
_SOLVED = 0.01
"""A loss that has been below this share of its largest may rightly reach zero, as a hinge loss does."""
_WORK = "Checking that the run learns"


@dataclass
class Gradients:
    """Which weights get a gradient. It goes into checkpoints."""

    taught: list[str] = field(default_factory=list)
    """The weights that had one in the step in which most did."""
    idle_since: int | None = None
    """From this step on, most of those have had none."""
    losses: list[float] = field(default_factory=list)
    """The smallest and the largest size of the loss, up to the last step that had a gradient."""
    lowest: float | None = None


class Learning:
    """All ranks call its methods together. They talk to each other only once the numbers look wrong."""

    def __init__(self, run: Run, memory: Gradients) -> None:
        self._run, self._memory = run, memory
        self._sizes = {name: math.prod(weight.shape) for name, weight in run.state.weights.items()}
        self._most = self._count(memory.taught)
        self._trainable: set[str] | None = None
        """As of the last look, in this run of steps with few gradients."""
        self._served: set[str] = set()
        """The weights that have had a gradient in any of those steps."""
        self._norms: Mapping[str, float] = {}
        self._has_moved = False
        self._stopped: Mistake | None = None
        self._still_for = self._same_for = self._last_gradient = 0
        self._same_data: Mistake | None = None
        self.batch: Any = None

    def _count(self, names: Collection[str]) -> int:
        return sum(self._sizes.get(name, 0) for name in names)

    def without_gradients(self, now: Measurement, is_last: bool = False) -> Mistake | None:
        """A weight is meant to have none if it has been frozen, or if others have taken over.

        It does not talk to other ranks if it `is_last`.
        """
        memory, norms = self._memory, now.grad_norms
        size = abs(now.loss) if now.loss is not None and math.isfinite(now.loss) else None
        if size is not None:
            memory.lowest = min(size, size if memory.lowest is None else memory.lowest)
        if now.grad_norm and size is not None and memory.lowest is not None:
            memory.losses = [memory.lowest, max([size, *memory.losses])]
        active = sum(compress(self._sizes.values(), norms.values()))
        self._last_gradient = now.step if active else self._last_gradient
        if active > self._most:
            self._most, memory.taught = active, list(compress(norms, norms.values()))
        if 2 * active > self._most:
            memory.idle_since, self._trainable, self._served = None, None, set()
            return None

        self._served.update(compress(norms, norms.values()))
        since = memory.idle_since = now.step if memory.idle_since is None else memory.idle_since
        if not is_last and (self._trainable is None or (now.step - since) % AWAKE == 0):
            self._trainable = {
                name for each in self._run.gather(_WORK, self._own_trainable).values() for name in each
            }
        if not self._trainable:
            message = (
                "Nothing is trainable, since no weight that an optimizer holds has requires_grad. Check what "
                "freezes the model, and that the optimizer holds the part that is to learn."
            )
            return Mistake("no gradient", "backward", None, message, {"since": since})
        if now.step - since < AWAKE and not (is_last and not memory.taught):
            return None
        if not self._served or (not active and now.step - self._last_gradient > AWAKE):
            return self._all_zero(now, self._last_gradient + 1 if self._served else since)
        lost = [name for name in memory.taught if name in self._trainable and name not in self._served]
        has_new_phase = not self._served <= set(memory.taught)
        if has_new_phase or 2 * self._count(lost) <= self._most:
            self._most, memory.taught, memory.idle_since, self._served = 0, [], None, set()
            return None
        message = (
            f"{some(lost)} have had no gradient since step {since}. Look for a detach, a no_grad or dead "
            "activations. To freeze them on purpose, set requires_grad=False."
        )
        return Mistake("no gradient", "backward", lost[0], message, {"since": since})

    def _all_zero(self, now: Measurement, since: int) -> Mistake | None:
        losses, problem = self._memory.losses, f"No weight has had a gradient since step {since}"
        if now.loss:
            message = f"{problem}. Check requires_grad, the labels and the loss's factors."
            return Mistake("no gradient", "backward", None, message, {"since": since})
        if losses and losses[0] <= _SOLVED * losses[1]:
            return None
        message = (
            f"{problem}. Unless rewards are that rare, check the loss's masks, and where zero_grad() is."
        )
        return Mistake("no gradient", "backward", None, message, {"since": since}, kind="drift")

    def _own_trainable(self) -> list[str]:
        return [name for name, weight, _ in self._run.state.parts("weights") if weight.requires_grad]

    def without_updates(self, now: Measurement) -> Mistake | None:
        """Weights that have moved, and then stop. At the end of a schedule or of the descent, they may."""
        is_still = now.weight_norms == self._norms
        self._has_moved |= bool(self._norms) and not is_still
        self._norms, self._still_for = (
            now.weight_norms,
            self._still_for + 1 if is_still and now.grad_norm else 0,
        )
        if not self._still_for or self._still_for % AWAKE:
            self._stopped = self._stopped if self._still_for else None
            return self._stopped
        rates = [group.get("lr") for group in self._run.state.groups()]
        rate = max(shards.gather(max((each for each in rates if isinstance(each, float)), default=math.nan)))
        since, size = now.step - self._still_for, math.hypot(*self._run.trained_norms(now).values())
        if rate >= ORDINARY_RATE and rate * now.grad_norm >= STILL * size:
            advice = "Check that optimizer.step() is called, and that no zero_grad() comes just before it."
        elif rate < ORDINARY_RATE and self._has_moved and self._still_for > since:  # that is most of the run
            advice = (
                f"The learning rate has fallen to {rate:.2g}, so check how often its scheduler is stepped."
            )
        else:
            return None
        message = f"No weight has moved since step {since}, in spite of a gradient. {advice}"
        self._stopped = Mistake("updates", "optimizer", None, message, {"since": since})
        return self._stopped

    @property
    def wants_batch(self) -> bool:
        return self._same_for == _SAME_LOSSES - 1

    def on_the_same_data(self, now: Measurement) -> Mistake | None:
        """A loss that is gathered over the ranks is also the same on all, so the batches are compared."""
        losses, batch, self.batch = now.by_rank["loss"], self.batch, None
        if not now.loss:
            return self._same_data
        self._same_for = self._same_for + 1 if len(losses) > 1 and len(set(losses)) == 1 else 0
        if self._same_for < _SAME_LOSSES:
            self._same_data = None
        elif self._same_for == _SAME_LOSSES:
            sums = list(self._run.gather(_WORK, lambda: self._checksum(batch)).values())
            if sums and sums == sums[:1] * len(losses):
                message = (
                    f"All {len(losses)} ranks train on the same batches, so the others add nothing. Give each its "
                    "own part of the data, as with DistributedSampler. An IterableDataset must split itself."
                )
                self._same_data = Mistake("same data", "data", None, message)
        return self._same_data

    def _checksum(self, batch: Any) -> list[float] | None:
        """None if the ranks split the model, and so are meant to share their data."""
        state = self._run.state
        has_mesh = any(isinstance(weight, DTensor) for weight in state.model.parameters.values())
        if pytorch.data_parallel_ranks(state.model.outermost) == 1 and (
            has_mesh or state.copies[0].min() == 1
        ):
            return None
        tensors = [shards.local(each) for each in pytorch.tree_leaves(batch) if isinstance(each, Tensor)]
        return [sample(each).real.float().nan_to_num().sum().item() for each in tensors if is_dense(each)]
