"""Tells from its name what a column of a log holds.

A name is taken as a set of words, so `train/loss`, `Loss/train` and `trainLoss` are one name.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

Role = Literal["loss", "validation", "norm", "step", "epoch", "rank"]

NONE = "none"
"""As the value of a flag: do without that column."""
PROGRESS = "progress"
"""The name for the 10 of a bare `10/500` in console output."""
VALIDATION_WORDS = {"val", "valid", "validate", "validation", "eval", "evaluation", "dev", "test"}
TRAINING_WORDS = {"train", "training"}

_FILLERS = TRAINING_WORDS | {"trainer", "metrics", "metric", "log", "logs", "total", "global"}
_SETTINGS = {"scale", "scaler", "weight", "coef", "coeff", "best", "ppl"}
_SHORT = {"trl": "loss", "tel": "val loss", "s": "step", "gnorm": "grad norm", "gradnorm": "grad norm"}
_NORMS = ({"norm"}, {"grad", "norm"}, {"gradient", "norm"}, {"grad", "2", "0", "norm"})
"""The last is Lightning's `grad_2.0_norm_total`."""
_STEPS = (
    "step",
    "steps",
    "current steps",
    "iter",
    "iteration",
    "iter num",
    "it",
    "update",
    "num updates",
    "batch",
)
"""In order of preference."""


@dataclass(frozen=True)
class Picks:
    """The columns that the user named."""

    loss: str | None = None
    step: str | None = None
    grad_norm: str | None = None
    val_loss: str | None = None


def run_of(name: str) -> str:
    """W&B's export of a chart calls a column `RUN - KEY`."""
    return name.rpartition(" - ")[0]


@lru_cache(2**16)
def words(name: str) -> frozenset[str]:
    key = re.sub(r"(?<=[a-z])(?=[A-Z])|(?=Loss)", " ", name.rpartition(" - ")[2]).lower()
    return frozenset(re.findall(r"[a-z]+|[0-9]+", _SHORT.get(key, key)))


def role(name: str) -> Role | None:
    said = words(name)
    # W&B exports a band round each curve, and Megatron writes each curve again over another axis.
    if name.endswith(("__MIN", "__MAX", " vs samples", " vs tokens")) or said & _SETTINGS:
        return None
    if said & {"loss", "losses"}:
        if not said & VALIDATION_WORDS:
            return "loss"
        # Lightning's `val_loss_step` counts validation batches.
        return None if "step" in said else "validation"
    if said - _FILLERS - {"step", "optim", "optimizer", "l", "2"} in _NORMS or said - _FILLERS in _NORMS:
        return "norm"
    if said - _FILLERS == {"epoch"}:
        return "epoch"
    if said - _FILLERS - {"local"} == {"rank"}:
        return "rank"
    return "step" if name == PROGRESS or any(said - _FILLERS == words(each) for each in _STEPS) else None


def is_total(name: str) -> bool:
    """Whether it is the loss itself, as `train_loss_step` is, and no part or mean of it, as `aux_loss` is."""
    return words(name) - _FILLERS - VALIDATION_WORDS - {"step", "batch", "lm"} == {"loss"}


def step_order(name: str) -> tuple[bool, ...]:
    """The best name for the step sorts first. W&B's `_step` is only its count of calls to `log`."""
    said = words(name)
    is_vague = name == PROGRESS, role(name) == "epoch", name.rpartition(" - ")[2] == "_step"
    return *is_vague, "global" not in said, *(said - _FILLERS != words(each) for each in _STEPS)
