"""Tells from their names which columns of a log are the loss, the step, the gradient norm and validation losses.

A name is taken as a set of words, so `train/loss`, `Loss/train` and `trainLoss` are one name. A plain name, such
as `train_loss_step`, goes before one that says more, such as `train_loss_epoch` or `aux_loss`. Where that leaves
several columns that differ, the user is asked.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from functools import cache

import numpy as np

from guardtrain.errors import InputError
from guardtrain.reports.log_files import VALIDATION_WORDS, Column, Table, listed

NONE = "none"
"""As the value of a flag: do without that column."""

_FILLERS = {"train", "training", "trainer", "metrics", "metric", "log", "logs", "total"}
_NORM_FILLERS = _FILLERS | {"step", "global", "optim", "optimizer", "l2"}
_NORMS = ({"grad", "norm"}, {"gradient", "norm"}, {"gradnorm"}, {"gnorm"}, {"grad", "2", "0", "norm"})
"""The last is Lightning's `grad_2.0_norm_total`."""
_STEPS = (
    ({"global", "step"}, {"global", "steps"}),
    ({"step"}, {"steps"}, {"current", "steps"}),
    ({"iter"}, {"iteration"}, {"iter", "num"}, {"it"}, {"update"}, {"num", "updates"}),
)
"""In order of preference."""


@dataclass(frozen=True)
class Picks:
    """The columns that the user named."""

    loss: str | None = None
    step: str | None = None
    grad_norm: str | None = None
    val_loss: str | None = None

    def may_need(self, name: str) -> bool:
        is_known = _is_loss(name) or _is_grad_norm(name) or _step_rank(name) is not None or _is_epoch(name)
        return is_known or name in astuple(self)


@dataclass(frozen=True)
class Choice:
    loss: str
    step: str | None
    grad_norm: str | None
    val_losses: list[str]


def _run(name: str) -> str:
    """W&B's export of a chart calls a column `RUN - KEY`."""
    return name.rpartition(" - ")[0]


@cache
def _words(name: str) -> frozenset[str]:
    if name.endswith(("__MIN", "__MAX")):  # the band that W&B draws round a line
        return frozenset()
    key = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.rpartition(" - ")[2])
    return frozenset(re.findall(r"[a-z0-9]+", key.lower()))


def _is_loss(name: str) -> bool:
    return "loss" in _words(name) and not _words(name) & {"scale", "scaler", "weight", "best"}


def _is_plain_loss(name: str) -> bool:
    return _words(name) - _FILLERS - VALIDATION_WORDS - {"step", "batch", "lm"} == {"loss"}


def _is_grad_norm(name: str) -> bool:
    return _words(name) - _NORM_FILLERS in _NORMS


def _is_epoch(name: str) -> bool:
    return _words(name) - _FILLERS == {"epoch"}


def _step_rank(name: str) -> int | None:
    if name.rpartition(" - ")[2] == "_step":  # W&B's count of calls to `log`, which is the last resort
        return len(_STEPS)
    return next((rank for rank, names in enumerate(_STEPS) if _words(name) - _FILLERS in names), None)


def choose(table: Table, picks: Picks) -> Choice:
    columns = {name: column for name, column in table.columns.items() if column}
    # Text under a plain name is a damaged column, and gets its error. Under `loss_function` it is just text.
    filled = [
        name
        for name, column in columns.items()
        if column.rows or (column.first_text and (_is_plain_loss(name) or not _is_loss(name)))
    ]

    def pick(flag: str, named: str | None, what: str, candidates: Iterable[str]) -> str | None:
        if named is not None:
            return None if named == NONE and flag != "--loss" else _checked(table, named, flag)
        distinct: list[str] = []
        for name in candidates:
            if not any(_are_twins(columns[name], columns[other]) for other in distinct):
                distinct.append(name)
        if len(distinct) > 1:
            raise _refusal(table, f"has several columns that may be {what}: {listed(distinct)}", flag)
        return _checked(table, distinct[0], flag) if distinct else None

    def is_held_out(name: str) -> bool:
        rows = columns[name].rows
        return bool(_words(name) & VALIDATION_WORDS or (rows and np.isin(rows, table.validation_rows).all()))

    losses = [name for name in filled if _is_loss(name) and not is_held_out(name)]
    means = [name for name in losses if _is_closing_mean(name, table)]
    likeliest = []
    for run in dict.fromkeys(map(_run, losses)):  # no name makes one run likelier than another
        own = _preferred([n for n in losses if _run(n) == run and n not in means], _is_plain_loss)
        likeliest += _preferred(own, lambda name: len(columns[name].rows) > 1)
    loss = pick("--loss", picks.loss, "the training loss", likeliest)
    if loss is None and means:
        problem = f"has no loss by step, only the whole run's mean in {listed(means)} (lower logging_steps)"
        raise _refusal(table, problem, "--loss")
    if loss is None:
        raise _refusal(table, "has no column of numbers that is named like a training loss", "--loss")

    others = [name for name in filled if name != loss and _run(name) in ("", _run(loss))]
    step = pick("--step", picks.step, "the step", _likeliest_steps(others, columns, columns[loss]))
    grad_norm = pick("--grad-norm", picks.grad_norm, "the gradient norm", filter(_is_grad_norm, others))
    # Lightning's `val_loss_step` is one batch, against a count of validation batches.
    held_out = [n for n in others if _is_loss(n) and is_held_out(n) and "step" not in _words(n)]
    named = _preferred(held_out, _is_plain_loss) if picks.val_loss is None else [picks.val_loss]
    return Choice(loss, step, grad_norm, [_checked(table, n, "--val-loss") for n in named if n != NONE])


def epoch_column(table: Table) -> Column | None:
    return next((column for name, column in table.columns.items() if _is_epoch(name)), None)


def _preferred(names: list[str], is_better: Callable[[str], bool]) -> list[str]:
    return list(filter(is_better, names)) or names


def _are_twins(one: Column, other: Column) -> bool:
    return one.rows == other.rows and one.values.tobytes() == other.values.tobytes()


def _is_closing_mean(name: str, table: Table) -> bool:
    """Hugging Face's Trainer ends its log with `train_loss`, the mean of the whole run, beside `train_runtime`."""
    return name.endswith("train_loss") and name.removesuffix("loss") + "runtime" in table.columns


def _likeliest_steps(names: list[str], columns: dict[str, Column], loss: Column) -> list[str]:
    """Those that are filled in the most rows of the loss, and among them those with the best name."""
    scores = {
        name: (-int(np.isin(loss.rows, columns[name].rows).sum()), rank)
        for name in names
        if (rank := _step_rank(name)) is not None
    }
    if scores:
        return [name for name, score in scores.items() if score == min(scores.values())]
    # A log with one row an epoch, as Keras writes.
    return [
        name
        for name in filter(_is_epoch, names)
        if columns[name].rows == loss.rows
        and len(set(columns[name].values)) == len(loss.rows)
        and all(map(float.is_integer, columns[name].values))
    ]


def _checked(table: Table, name: str, flag: str) -> str:
    column = table.columns.get(name)
    if column is None:
        raise _refusal(table, f'has no column "{name}"', flag)
    if column.first_text:
        without = "" if flag == "--loss" else f", or do without: {flag} {NONE}"
        raise InputError(
            f'{table.path}, {column.first_text} in "{name}", which is not a number such as 1234.5. '
            f"Fix it, or pick another column with {flag} NAME{without}. Columns: {listed(table.columns)}."
        )
    if not column.rows:
        raise _refusal(table, f'has no numbers in "{name}"', flag)
    return name


def _refusal(table: Table, problem: str, flag: str) -> InputError:
    return InputError(f"{table.path} {problem}. Pick one with {flag} NAME. Columns: {listed(table.columns)}.")
