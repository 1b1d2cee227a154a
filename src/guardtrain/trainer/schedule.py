"""Sets the learning rate of each step.

The rate is a function of the step, so a resumed run has it exactly and no scheduler's state is saved. A torch
scheduler is made such a function by running it from its start, on a stand-in for the optimizer.
"""

import math
import warnings
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from guardtrain.errors import InputError
from guardtrain.trainer.config import ScheduleConfig, Spec
from guardtrain.trainer.objects import instantiate, with_objects
from guardtrain.trainer.optimizer import parts_of

_SCHEDULED = ("lr", "betas", "momentum")
"""What torch's schedulers set."""


def lr_factor(step: int, schedule: ScheduleConfig, max_steps: int) -> float:
    """The factor on the peak rate at `step`: a linear warm-up, then the shape. A decay ends at the last step."""
    last, warmup = max_steps - 1, round(schedule.warmup_fraction * max_steps)
    if step < warmup:
        return (step + 1) / warmup
    start = (
        max(warmup, last - round(schedule.decay_fraction * max_steps)) if schedule.shape == "wsd" else warmup
    )
    if schedule.shape == "constant" or step < start:
        return 1.0
    done = min(1, (step - start) / max(last - start, 1))
    left = (1 + math.cos(math.pi * done)) / 2 if schedule.shape == "cosine" else 1 - done
    return schedule.final_lr_fraction + (1 - schedule.final_lr_fraction) * left


class Schedule:
    """Sets the rate of every parameter group for a given step, from a built-in shape or a torch scheduler."""

    def __init__(self, config: ScheduleConfig, max_steps: int, optimizer: Optimizer) -> None:
        self._config, self._max_steps, self._optimizer = config, max_steps, optimizer
        self._peaks = [{"lr": group["lr"]} for group in optimizer.param_groups]
        self._schedulers: list[_Scheduler] = []
        self.losses: dict[int, float] = {}
        """The validation losses that a scheduler follows, by the number of steps taken. Checkpoints hold them."""
        if spec := config.scheduler:
            parts = parts_of(optimizer)
            rate = parts[0].defaults.get("lr") or optimizer.param_groups[0]["lr"] or 1.0
            for part in parts:
                # A trial run, so that a scheduler that ends too early is refused before training.
                _Scheduler(spec, part, rate).groups_at(max_steps - 1, {})
                self._schedulers.append(_Scheduler(spec, part, rate))

    @property
    def follows_validation(self) -> bool:
        return any(scheduler.follows_validation for scheduler in self._schedulers)

    def apply(self, step: int) -> None:
        scheduled = [group for each in self._schedulers for group in each.groups_at(step, self.losses)]
        factor = lr_factor(step, self._config, self._max_steps)
        for group, values in zip(self._optimizer.param_groups, scheduled or self._peaks, strict=True):
            group |= {key: values[key] for key in _SCHEDULED if key in values} | {"lr": values["lr"] * factor}


class _Scheduler:
    """Runs a torch scheduler forward on a stand-in optimizer, to read off its values at a step.

    Some schedulers overwrite each group's own rate. So the stand-in has the same `rate` in every group, and the
    ratios between the real groups are applied afterwards.
    """

    def __init__(self, spec: Spec, optimizer: Optimizer, rate: float) -> None:
        self._shares = [group["lr"] / rate for group in optimizer.param_groups]
        groups = [group | {"params": [torch.zeros(())], "lr": rate} for group in optimizer.param_groups]
        self._stand_in, self._step = Optimizer(groups, optimizer.defaults), 0
        self._scheduler: Any = with_objects(
            "schedule", spec, lambda key, inner: instantiate(key, inner | {"optimizer": self._stand_in})
        )
        if not callable(getattr(self._scheduler, "step", None)):
            raise InputError(
                f"schedule._target_={spec['_target_']} gave no scheduler. It needs a step() method."
            )
        self.follows_validation = isinstance(self._scheduler, ReduceLROnPlateau)

    def groups_at(self, step: int, losses: dict[int, float]) -> list[dict[str, Any]]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of")  # the stand-in never steps
            try:
                while self._step < step:
                    self._step += 1
                    if not self.follows_validation:
                        self._scheduler.step()
                    elif self._step in losses:
                        self._scheduler.step(losses[self._step])
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise InputError(
                    f"The schedule fails at step {self._step}: {error}. Make its arguments fit trainer.max_steps."
                ) from None
        groups = zip(self._stand_in.param_groups, self._shares, strict=True)
        return [group | {"lr": group["lr"] * share} for group, share in groups]
