"""Anybody's training log as curves: one value a step, in the order of the steps.

Whatever is left out or assumed on the way becomes a note, which the user sees beside the events.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from guardtrain.errors import InputError
from guardtrain.records.story import counted
from guardtrain.reports.log_columns import NONE, Picks, choose, epoch_column
from guardtrain.reports.log_files import Column, Table, find_log, listed, read_table


@dataclass(frozen=True)
class Curve:
    name: str
    steps: np.ndarray
    values: np.ndarray
    """They may be NaN or infinite."""


@dataclass(frozen=True)
class Log:
    path: Path
    step_name: str | None
    loss: Curve
    grad_norm: Curve | None
    val_losses: list[Curve]
    notes: list[str]

    @property
    def curves(self) -> list[Curve]:
        return [self.loss, *([self.grad_norm] if self.grad_norm else []), *self.val_losses]


@dataclass(frozen=True)
class _Cells:
    """A column before it is put in the order of the steps."""

    name: str
    rows: np.ndarray
    values: np.ndarray

    def only(self, kept: np.ndarray, suffix: str = "") -> "_Cells":
        return _Cells(self.name + suffix, self.rows[kept], self.values[kept])


def read_log(path: Path, picks: Picks | None = None) -> Log:
    """Read the log at `path`, a file or a folder. `picks` names columns that are not to be guessed."""
    picks = picks or Picks()
    table = read_table(find_log(path), picks.may_need)
    choice = choose(table, picks)
    notes = ["The last line is incomplete, and was left out."] if table.is_cut else []
    if choice.step is None:
        notes.append("Steps are row numbers, from 0. To use a column, pass --step NAME.")

    def cells(name: str) -> _Cells:
        column = table.columns[name] or Column()
        return _Cells(name, np.asarray(column.rows), np.asarray(column.values))

    loss, val_losses = cells(choice.loss), [cells(name) for name in choice.val_losses]
    is_held_out = np.isin(loss.rows, table.validation_rows)
    if is_held_out.any() and not is_held_out.all():
        if picks.val_loss is None:
            val_losses.append(loss.only(is_held_out, " (validation)"))
        loss = loss.only(~is_held_out)
    training = [loss, *([cells(choice.grad_norm)] if choice.grad_norm else [])]
    if any(map(_has_nan_for_empty, val_losses)):
        notes.append("This log has NaN for empty cells, so a NaN in validation cannot be told from a gap.")
        val_losses = [each.only(~np.isnan(each.values)) for each in val_losses]
        validated = np.concatenate([each.rows for each in val_losses])
        training = [each.only(~(np.isnan(each.values) & np.isin(each.rows, validated))) for each in training]

    steps = np.arange(table.length, dtype=float)
    if choice.step:
        steps = _by_row(table, table.columns[choice.step])
        _check_steps(table, choice.step, steps, loss.rows)
    curves = [_curve(each, steps, notes) for each in (*training, *val_losses)]
    if not len(curves[0].steps):
        raise InputError(
            f'{table.path} has no row with both "{choice.loss}" and "{choice.step}". Pick others with '
            f"--loss NAME or --step NAME, or count rows with --step {NONE}. Columns: {listed(table.columns)}."
        )
    notes += _early_end(curves[0], int(np.nanmax(steps)))
    grad_norm = curves[1] if choice.grad_norm else None
    return Log(table.path, choice.step, curves[0], grad_norm, curves[len(training) :], notes)


def _has_nan_for_empty(validation: _Cells) -> bool:
    """A data frame fills the rows between validations with NaN. Real NaNs do not come before nearly every number."""
    is_nan = np.isnan(validation.values)
    after_nan = int(np.count_nonzero(is_nan[:-1] & ~is_nan[1:]))
    return after_nan >= max(int(np.count_nonzero(~is_nan)) - 1, 2)


def _by_row(table: Table, column: Column | None) -> np.ndarray:
    """NaN where the cell is empty."""
    values = np.full(table.length, np.nan)
    if column:
        values[np.asarray(column.rows)] = column.values
    return values


def _check_steps(table: Table, name: str, steps: np.ndarray, loss_rows: np.ndarray) -> None:
    fix = (
        f"Pick another with --step NAME, or count rows with --step {NONE}. Columns: {listed(table.columns)}."
    )
    odd = steps[(steps > np.floor(steps)) | (np.abs(steps) >= 2**63)]
    if len(odd):
        raise InputError(f'{table.path} has {odd[0]:g} in "{name}", which is not a count of steps. {fix}')
    # After a restart the epoch goes back with the step. If it goes on, later rows would hide whole epochs.
    epochs = _by_row(table, epoch_column(table))
    if np.any((np.diff(steps[loss_rows]) < 0) & (np.diff(epochs[loss_rows]) >= 1)):
        raise InputError(f'In {table.path}, "{name}" starts again with each epoch. {fix}')


def _curve(cells: _Cells, step_by_row: np.ndarray, notes: list[str]) -> Curve:
    has_step = ~np.isnan(step_by_row[cells.rows])
    if missing := int(np.count_nonzero(~has_step)):
        notes.append(f"Left out of {cells.name}: {counted(missing, 'value', 'values')} with no step.")
    steps, values = step_by_row[cells.rows[has_step]].astype(np.int64), cells.values[has_step]
    distinct, latest = np.unique(steps[::-1], return_index=True)
    kept = values[::-1][latest]
    if replaced := len(values) - len(kept):
        lost = np.count_nonzero(~np.isfinite(values)) - np.count_nonzero(~np.isfinite(kept))
        notes.append(
            f"Left out of {cells.name}: {counted(replaced, 'value', 'values')} whose step comes again in a later row"
            f"{f' ({lost:,} not finite)' if lost else ''}. To scan every row, pass --step {NONE}."
        )
    return Curve(cells.name, distinct, kept)


def _early_end(loss: Curve, last_step: int) -> list[str]:
    """pandas writes NaN as an empty cell and many JSON writers as null, so a dead run can look like a short one."""
    if len(loss.steps) < 2 or last_step - loss.steps[-1] <= 2 * np.diff(loss.steps).max():
        return []
    return [
        f"{loss.name} is empty after step {loss.steps[-1]}, though the log goes on to step {last_step}. "
        "Some tools write NaN as an empty cell or null."
    ]
