"""Keeps reruns and failed passes out of what a LightningModule collects.

A step leaves values in three places: `self.log`, torchmetrics, and the module's own lists. A rerun must leave
all of them as they were. And one NaN from a failed pass would make a whole epoch's mean NaN, on which
`EarlyStopping` ends the run that was just saved. So a value that such a pass has spoiled is replaced by the
retry's if that passed, and is otherwise taken back to what it was before the step.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from guardtrain.compat import lightning
from guardtrain.compat.pytorch import tree_leaves
from guardtrain.core.state import Model
from guardtrain.numerics.norms import ABSURD, all_sound

_SUFFIXES = re.compile(r"(_epoch)?(/dataloader_idx_\d+)?$")  # which Lightning adds to a logged name
_Values = dict[str, Any]


class _Length(int):
    """Stands for a list as it was when it had this length. Copying lists at every step would take too long."""


class _Fields(NamedTuple):
    """The attributes of one metric, or one list of the module's."""

    owner: Any
    names: tuple[str, ...]

    @property
    def key(self) -> tuple[int, tuple[str, ...]]:
        return id(self.owner), self.names

    def read(self, lists: Any = list) -> _Values:
        values = {name: getattr(self.owner, name, None) for name in self.names}
        return {
            n: v.clone() if isinstance(v, Tensor) else lists(v) if type(v) is list else v
            for n, v in values.items()
        }

    def write(self, values: _Values) -> None:
        for name, value in values.items():
            live = getattr(self.owner, name, None)
            if type(live) is list and isinstance(value, _Length):
                del live[value:]
            elif type(live) is list and type(value) is list:
                live[:] = value
            elif not isinstance(value, _Length):
                setattr(self.owner, name, value.clone() if isinstance(value, Tensor) else value)

    def is_unchanged(self, before: _Values) -> bool:
        """True of a list that is filled outside `training_step`, for which a retry has nothing better."""
        return all(
            isinstance(old, _Length) and len(getattr(self.owner, name)) == old for name, old in before.items()
        )

    def is_spoiled_since(self, before: _Values) -> bool:
        live = ((getattr(self.owner, name, None), old) for name, old in before.items())
        return not _is_sound(
            [v[old:] if type(v) is list and isinstance(old, _Length) else v for v, old in live]
        )


def _is_sound(tree: Any) -> bool:
    return all_sound(tree) and all(
        abs(leaf) < ABSURD for leaf in tree_leaves(tree) if isinstance(leaf, float)
    )


class LoggedValues:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._metrics: tuple[Model | None, list[_Fields]] = None, []
        self._before: list[tuple[_Fields, _Values]] = []
        self._sums_before: dict[str, _Values] = {}
        self._latest_before: list[_Values] = []
        self._retried: dict[Any, _Values] = {}
        self._sums_retried: dict[str, Any] = {}

    def _fields(self, model: Model) -> list[_Fields]:
        if self._metrics[0] is not model:
            metrics = (module for module in model.module.modules() if isinstance(module, Metric))
            self._metrics = model, [_Fields(metric, lightning.metric_fields(metric)) for metric in metrics]
        lists = (name for name, value in vars(model.module).items() if type(value) is list)
        return [*self._metrics[1], *(_Fields(model.module, (name,)) for name in lists)]

    def mark(self, model: Model) -> None:
        """A step is about to begin."""
        self._before = [
            (each, each.read(lists=lambda items: _Length(len(items)))) for each in self._fields(model)
        ]
        self._sums_before = {
            key: dict(vars(each)) for key, each in lightning.accumulators(self._trainer).items()
        }
        self._latest_before = list(map(dict, lightning.latest_values(self._trainer)))

    @contextmanager
    def hidden(self, purpose: str, model: Model) -> Iterator[None]:
        """Surrounds a rerun. A retry starts from the mark, and what it collects is put by for `mend`."""
        present = [(each, each.read()) for each in self._fields(model)]
        sums = lightning.accumulators(self._trainer)
        hook = "validation_step" if purpose == "validation" else "training_step"
        with lightning.logging_elsewhere(self._trainer, hook) as scratch:
            if purpose == "retry":
                scratch.update(
                    {key: lightning.rewound(each, self._sums_before.get(key)) for key, each in sums.items()}
                )
                for each, values in self._before:
                    each.write(values)
            try:
                yield
            finally:
                if purpose == "retry":
                    self._retried = {
                        each.key: each.read() for each, old in self._before if not each.is_unchanged(old)
                    }
                    self._sums_retried = dict(scratch)
                for each, values in present:
                    each.write(values)

    def mend(self, recovered: bool, has_raised: bool) -> None:
        """A pass that raised did not get to log everything, so then all of a good retry's values are taken."""
        takes_all = recovered and has_raised
        # The lists of one owner go together, since predictions and labels must stay of one length.
        spoiled = {id(each.owner) for each, before in self._before if each.is_spoiled_since(before)}
        for each, before in self._before:
            if takes_all or id(each.owner) in spoiled:
                each.write(self._retried.get(each.key, {}) if recovered else before)
        sums = lightning.accumulators(self._trainer)
        for key, each in list(sums.items()):
            if not _is_sound(lightning.accumulated(each)):
                sums[key] = (
                    self._sums_retried[key]
                    if recovered
                    else lightning.rewound(each, self._sums_before.get(key))
                )
        if takes_all:
            sums.update(self._sums_retried)
        # Earlier micro-batches have already handed their values on.
        for latest, before in zip(lightning.latest_values(self._trainer), self._latest_before, strict=False):
            for name in [name for name, value in latest.items() if not _is_sound(value)]:
                del latest[name]
                latest.update({name: before[name]} if name in before else {})
        self._retried, self._sums_retried = {}, {}


def validation_metrics(trainer: Trainer) -> dict[str, float]:
    """What the round of validation that is ending has logged."""
    logged = lightning.logged_names(trainer) - {"step"}
    values = trainer.callback_metrics.items()
    return {
        name: float(value)
        for name, value in values
        if value.numel() == 1 and logged & {name, _SUFFIXES.sub("", name)}
    }
