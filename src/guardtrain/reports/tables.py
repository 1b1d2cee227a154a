"""The tables of a comparison, as plain text in cells. The console and the page show the same ones."""

from dataclasses import dataclass

from guardtrain.records.story import as_text, gravest
from guardtrain.reports.comparison import Comparison
from guardtrain.reports.groups import Group
from guardtrain.reports.partings import UNCALIBRATED
from guardtrain.reports.wording import shown, with_error


@dataclass(frozen=True)
class Row:
    cells: dict[str, str]
    trouble: str = ""
    """What went wrong in its runs, if anything did."""
    verdict: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]
    naming: list[str]
    """The columns that say what a row is about."""
    note: str = ""

    @property
    def columns(self) -> list[str]:
        """Those with something in them."""
        names = dict.fromkeys(name for row in self.rows for name in row.cells)
        return [name for name in names if any(row.cells.get(name) for row in self.rows)]


def runs_table(comparison: Comparison) -> Table:
    design, rows = comparison.design, []
    for row in comparison.rows():
        run = comparison.runs[row["run"]]
        cells = {"run": row["run"]}
        cells |= {key: design.spell(key, value) for key, value in design.values.get(row["run"], {}).items()}
        cells |= {"health": shown(row["health"]), "first cause": row["first_cause"] or ""}
        cells |= {"status": run.status, "steps": shown(row["steps"])}
        cells |= {"train loss": shown(row["train_loss"]), "val loss": shown(row["val_loss"])}
        cells |= {key: str(row[key] or "") for key in ("retries", "skips", "rollbacks", "remedies")}
        for name, key in (("probe diverges at", "first_divergence_step"), ("failed at", "failure_step")):
            cells[name] = "" if row[key] is None else str(row[key])
        (verdict, _), *reasons = run.story()
        rows.append(Row(cells, as_text(reasons) or verdict if run.trouble() else "", verdict))
    return Table("Runs", rows, ["run"])


def groups_table(comparison: Comparison) -> Table | None:
    """None if it would only repeat the runs."""
    if len(comparison.groups) == len(comparison.runs):
        return None
    rows = [
        Row(
            _settings(comparison, group)
            | {
                comparison.metric_name: group.spelled_loss(),
                "runs in the mean": f"{len(group.losses)} of {len(group.runs)}",
                "outcomes": group.spelled_outcomes(),
            },
            group.troubles,
            group.verdict,
        )
        for group in comparison.groups
    ]
    note = "The loss is the mean ± the standard deviation, over the seeds that reached their end with a finite loss."
    return Table("Groups of seeds", rows, ["group", *comparison.design.factors], note)


def effect_tables(comparison: Comparison) -> list[Table]:
    """One for each setting, with the pairs of groups that differ in it alone."""
    rows: dict[str | None, list[Row]] = {}
    for baseline, other, parting in comparison.pairs:
        setting, shared = parting.setting, {}
        if setting is None:
            sides = baseline.name, other.name
        else:
            shared = _settings(comparison, baseline)
            sides = shared.pop(setting), _settings(comparison, other)[setting]
        loss_change = parting.loss_change
        change = "-" if loss_change is None else with_error(loss_change, parting.loss_change_error, "+")
        troubles = "; ".join(
            f"{side}: {group.troubles}"
            for side, group in zip(sides, (baseline, other), strict=True)
            if group.troubles
        )
        cells = {"from": sides[0], "to": sides[1], **shared, f"change in {comparison.metric_name}": change}
        cells |= {"the training curves": parting.verdict(), "did not end well": troubles}
        rows.setdefault(setting, []).append(Row(cells, troubles, gravest([baseline.verdict, other.verdict])))
    naming = ["from", "to", *comparison.design.factors]
    return [
        Table(f"Changing only {key}" if key else "Runs whose settings were not recorded", found, naming)
        for key, found in rows.items()
    ]


def effects_note(comparison: Comparison) -> str:
    partings = comparison.curve_partings
    sentences = {
        "A change is given ± its standard error over seeds.": any(
            parting.loss_change_error is not None for parting in partings
        ),
        UNCALIBRATED: not all(parting.calibrated for parting in partings),
        "Free-running curves can part through rounding alone.": any(p.step is not None for p in partings),
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def _settings(comparison: Comparison, group: Group) -> dict[str, str]:
    if not group.values:
        return {"group": group.name}
    return {key: comparison.design.spell(key, value) for key, value in group.values.items()}
