"""Anybody's training log as curves, with one value a step, for each stretch of each run in it.

Whatever is left out or assumed on the way becomes a note, which the user sees beside the events.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from guardtrain.errors import InputError
from guardtrain.records.story import counted
from guardtrain.reports.log_columns import NONE, Picks, Role, is_total, run_of
from guardtrain.reports.log_files import read_table
from guardtrain.reports.log_steps import NOTHING, Axis, Cells, Curve, best_axis
from guardtrain.reports.log_table import Table
from guardtrain.reports.wording import listed


@dataclass(frozen=True)
class Stretch:
    """One run, from its start or from a restart up to the next."""

    losses: list[Curve]
    """The total, or all training losses if the log has none."""
    parts: list[Curve] = field(default_factory=list)
    """The other training losses beside a total."""
    norms: list[Curve] = field(default_factory=list)
    val_losses: list[Curve] = field(default_factory=list)
    run: str = ""
    restart: int = 0

    @property
    def suffix(self) -> str:
        """Tells its curves from those of the run's other stretches."""
        return f" after restart {self.restart}" * bool(self.restart)

    @property
    def lead(self) -> Curve:
        """The curve that a verdict is about: the loss, or else the validation loss."""
        return (self.losses or self.val_losses or self.curves)[0]

    @property
    def curves(self) -> list[Curve]:
        return [*self.losses, *self.parts, *self.norms, *self.val_losses]


@dataclass(frozen=True)
class Log:
    path: Path
    step_name: str | None
    stretches: list[Stretch]
    notes: list[str]


def read_log(path: Path, picks: Picks | None = None) -> Log:
    """Read the log at `path`, a file or a folder. `picks` names columns that are not to be guessed."""
    picks = picks or Picks()
    table = read_table(path, picks)
    losses = _columns(table, "--loss", picks.loss, "loss")
    val_losses = _columns(table, "--val-loss", picks.val_loss, "validation")
    for index, loss in enumerate(losses):
        if (is_held_out := np.isin(loss.rows, table.validation_rows)).any():
            losses[index] = loss.only(~is_held_out)
            if picks.val_loss is None:
                val_losses.append(loss.only(is_held_out, "" if is_held_out.all() else " (validation)"))
    losses = [loss for loss in losses if len(loss.rows)]
    if not losses and not val_losses:
        raise _refusal(table, "has no column of numbers that is named like a loss", "--loss")
    norms = _columns(table, "--grad-norm", picks.grad_norm, "norm")
    counts = _columns(table, "--step", picks.step, "step")
    epochs, ranks = (_columns(table, "", None, role) for role in ("epoch", "rank"))
    counts += epochs if picks.step is None else []
    if any(map(_has_nan_for_empty, val_losses)):
        table.notes.append(
            "This log has NaN for empty cells, so a NaN in validation cannot be told from a gap."
        )
        val_losses = [each.only(~np.isnan(each.values)) for each in val_losses]
        validated = np.concatenate([each.rows for each in val_losses])
        losses, norms = (
            [each.only(~(np.isnan(each.values) & np.isin(each.rows, validated))) for each in group]
            for group in (losses, norms)
        )

    stretches, step_name = [], None
    runs = list(dict.fromkeys(run_of(each.name) for each in losses + val_losses if len(each.rows)))
    runs = [run for run in runs if run or not losses or "" in {run_of(each.name) for each in losses}]
    for run in runs:
        own, own_norms, held_out, own_counts, own_epochs = (
            [each for each in group if len(each.rows) and run_of(each.name) in (run, run * (group is losses))]
            for group in (losses, norms, val_losses, counts, epochs)
        )
        own, held_out = _telling(own, table.is_console), _telling(held_out, table.is_console)
        lead = (own or held_out)[0]
        epoch, rank = (each[0] if each else NOTHING for each in (own_epochs, ranks))
        axis = best_axis(lead, own_counts, epoch, rank, is_named=picks.step is not None)
        if axis.count is NOTHING and picks.step not in (None, NONE):
            raise _refusal(
                table, f'has no count of steps in "{picks.step}" for the rows of "{lead.name}"', "--step"
            )
        step_name = step_name or axis.count.name or None
        leading = 1 if is_total(lead.name) else len(own)
        groups = own[:leading], own[leading:], own_norms, held_out
        curves = [[dict(axis.curves(each, own_counts)) for each in group] for group in groups]
        for restart in np.unique(axis.restarts).tolist():
            totals, parts, norm, validation = (
                [c[restart] for c in group if restart in c] for group in curves
            )
            stretches.append(Stretch(totals, parts, norm, validation, run, restart))
        table.notes += _notes(table, lead, axis, is_alone=len(runs) == 1)
    return Log(table.path, step_name, stretches, list(dict.fromkeys(table.notes)))


def _columns(table: Table, flag: str, named: str | None, role: Role) -> list[Cells]:
    """The one that the user named, or else all that have this role."""
    if named == NONE:
        return []
    if named is not None and named not in table.columns:
        raise _refusal(table, f'has no column "{named}"', flag)
    found = []
    for name, column in table.columns.items():
        if not column or not (name == named if named else column.role == role):
            continue
        values = np.asarray(column.values)
        if 0 < column.commas < np.count_nonzero(values > np.floor(values)):
            raise InputError(
                f'{table.path} has both commas and points in the numbers of "{name}", so 1,234 may mean two things. '
                "Save it without separators of thousands."
            )
        if named and not column.rows:
            raise _refusal(table, f'has no numbers in "{name}"', flag)
        if column.first_text and (column.rows or is_total(name)):
            table.notes.append(f"Left out of {name}: what is no number, as where {column.first_text}.")
        if column.rows:
            found.append(Cells(name, np.asarray(column.rows), values))
    return found


def _refusal(table: Table, problem: str, flag: str) -> InputError:
    return InputError(f"{table.path} {problem}. Pick one with {flag} NAME. Columns: {listed(table.columns)}.")


def _has_nan_for_empty(validation: Cells) -> bool:
    """A data frame fills the rows between validations with NaN. Real NaNs do not come before nearly every number."""
    is_nan = np.isnan(validation.values)
    after_nan = int(np.count_nonzero(is_nan[:-1] & ~is_nan[1:]))
    return after_nan >= max(int(np.count_nonzero(~is_nan)) - 1, 2)


def _telling(losses: list[Cells], is_console: bool) -> list[Cells]:
    """With the total first, and without settings, a closing mean, or parts that are never used."""
    longest = max((len(each.rows) for each in losses), default=0)
    told = []
    for each in sorted(
        losses, key=lambda c: (not is_total(c.name) or len(c.rows) < longest / 10, -len(c.rows))
    ):
        if is_console and not is_total(each.name) and each.values[0] == np.inf:  # as in "improved from inf"
            each = each.only(each.values != np.inf)
        moves = len(each.rows) > 1 and (each.values != each.values[0]).any()
        if moves or (
            len(each.rows) > longest / 2 and (each.values.any() or is_total(each.name) or len(losses) == 1)
        ):
            told.append(each)
    return told or losses[:1]


def _notes(table: Table, lead: Cells, axis: Axis, is_alone: bool) -> Iterator[str]:
    if axis.count is NOTHING:
        yield "Steps count the values of the loss, from 0. To use a column of whole numbers, pass --step NAME."
    elif axis.is_counted_on:
        yield f"{axis.count.name} begins again with each epoch, so the steps are counted on through the epochs."
    if missing := len(lead.rows) - len(axis.rows):
        yield f"Left out of {lead.name}: {counted(missing, 'value', 'values')} with no step."
    if restarts := int(axis.restarts.max()):
        first = int(np.argmax(axis.restarts > 0))
        yield (
            f"{lead.name} has {counted(restarts, 'restart', 'restarts')}, first from step {axis.steps[first - 1]} to "
            f"{axis.steps[first]}. Each begins a new stretch."
        )
    # pandas writes NaN as an empty cell and many JSON writers as null, so a dead run can look like a short one.
    elif (
        axis.count is not NOTHING
        and is_alone
        and len(axis.rows) > 1
        and not (table.is_console or axis.is_counted_on)
    ):
        last, end = axis.steps.max(), np.nanmax(axis.count.values)
        if end - last > 2 * np.diff(np.sort(axis.steps)).max():
            yield (
                f"{lead.name} is empty after step {last}, though the log goes on to step {end:.0f}. "
                "Some tools write NaN as an empty cell or null."
            )
