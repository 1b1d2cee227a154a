"""What the public guards have in common: they are the engine's watchers, and Lightning callbacks as well."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar, cast, dataclass_transform

import pydantic
from lightning.pytorch import Callback

from guardtrain.engine.watcher import Context, Detecting, Watcher

T = TypeVar("T")
_LIGHTNING_ADAPTER = "guardtrain.loops.lightning:Supervisor"
"""Other loops are given their guards. Under Lightning it is a guard that is called first, so it has to name the
adapter. It does so as a plugin would, by a name that is looked up when a fit starts."""


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(pydantic.Field,))
def options(guard: type[T]) -> type[T]:
    """Makes a guard's annotated fields its validated keyword arguments."""
    config = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True)
    return cast(type[T], pydantic.dataclasses.dataclass(guard, eq=False, kw_only=True, config=config))


class Guard(Watcher, Callback):
    """A guard works in any loop. It can be pickled after a run, and used for another."""

    _of_one_run: frozenset[str] = frozenset()
    """The attributes that `attached` has set. They point into a run, so they stay out of pickles."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            pkgutil.resolve_name(_LIGHTNING_ADAPTER).join(trainer, after=self)

    def arguments(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self)} if is_dataclass(self) else {}

    @contextmanager
    def joined(self, context: Context) -> Iterator[None]:
        before = set(vars(self))
        with super().joined(context):
            self._of_one_run |= vars(self).keys() - before
            yield

    def start_afresh(self) -> None:
        """A run is about to start at step 0. If there was an earlier one, its history does not apply."""
        if self._of_one_run:
            self.forget()

    def forget(self) -> None:
        """Drop whatever `state_dict` would save."""

    def __getstate__(self) -> dict[str, Any]:
        left_out = {*self._of_one_run, "log", "log_dict"}  # Lightning binds these two to its module
        return {
            name: value
            for name, value in vars(self).items()
            if name not in left_out and name not in vars(Callback)
        }


class Detector(Guard, Detecting):
    """The base class for a rule of your own about which steps are bad.

    Override `check`, which returns a `Finding` for a bad step and None for a good one. A bad step is then retried,
    skipped or rolled back like one with a NaN. `check` is also called when a step runs again, so it must not change
    the detector. Keep any history in `accept`, which is called only for steps that are applied.

    Both get a measurement of plain numbers that are the same on all ranks. It has `step`, `loss`, `grad_norm`, and
    the dictionaries `grad_norms` and `weight_norms`, which go by parameter name. To measure something else, override
    `signals(self, pl_module)` to return scalars by name. Their means over the ranks are in `measurement.signals`.

    Example:
        class LossCeiling(guardtrain.Detector):
            def check(self, measurement):
                if measurement.loss > 50:
                    return guardtrain.Finding(f"The loss is {measurement.loss:.3g}")

        L.Trainer(max_steps=10, callbacks=guardtrain.default_guards(LossCeiling())).fit(model, loader)

    To keep your history in checkpoints, override `state_dict` and `load_state_dict`, as for any Lightning callback.
    """

    def forget(self) -> None:
        self.rewind()
        self.adapt()
