"""A log's numbers in columns, whichever form it came in.

Only columns with a known role are kept, so a log with hundreds of them takes little more memory than one with three.
"""

import re
from array import array
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from guardtrain import limits
from guardtrain.reports.log_columns import VALIDATION_WORDS, Picks, Role, role

SPLIT_COLUMNS = {"split", "phase", "mode", "stage"}
_EMPTY = {"", "none", "null", "na", "n/a", "#n/a", "<na>", "-"}
_MOST_COLUMNS = 100_000


@dataclass
class Column:
    """The cells that hold a number, which may be NaN or infinite, and the rows that they are in."""

    role: Role | None
    rows: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    first_text: str | None = None
    """The first cell that is neither empty nor a number, and where it is."""
    commas: int = 0
    """How many of the numbers had a decimal comma."""

    def parse(self, cell: str) -> float:
        """A number that `float` does not take as it is. A count has no decimals, so its commas group thousands."""
        if self.role == "step" and re.fullmatch(r"\d{1,3}(\D\d{3})+", cell):
            return float(re.sub(r"\D", "", cell))
        if wrapped := re.match(r"tensor\(([^,)]*)", cell):
            return float(wrapped[1])
        value = float(cell.replace(",", "."))
        self.commas += 1
        return value


class Table:
    def __init__(self, path: Path, picks: Picks) -> None:
        self.path, self._picked = path, astuple(picks)
        self.columns: dict[str, Column | None] = {}
        """Every column, in the log's order. One that is not wanted has only its name."""
        self.validation_rows = array("q")
        """Rows that say so in a cell, such as `"split": "val"`, and not in their columns' names."""
        self.length = 0
        self.notes: list[str] = []
        self.is_console = False

    def role(self, name: str) -> Role | None:
        """TensorBoard's download calls its one curve `Value`, and has the tag in the file's name, if anywhere."""
        if name == "Value" and "Wall time" in self.columns:
            return role(self.path.stem.partition("tag-")[2] or f"{self.path.stem.replace('step', '')} loss")
        return role(name)

    def is_wanted(self, name: str) -> bool:
        return bool(self.role(name)) or name in self._picked

    def column(self, name: str) -> Column | None:
        if name not in self.columns:
            if len(self.columns) == _MOST_COLUMNS:
                raise limits.beyond(self.path, f"{_MOST_COLUMNS:,} columns")
            self.columns[name] = Column(self.role(name)) if self.is_wanted(name) else None
        return self.columns[name]

    def add_row(self, cells: Iterable[tuple[str, Any]], unit: str, number: int) -> None:
        row, columns = self.length, self.columns
        for name, cell in cells:
            column = columns[name] if name in columns else self.column(name)
            if name in SPLIT_COLUMNS and str(cell).strip().lower() in VALIDATION_WORDS:
                self.validation_rows.append(row)
            if column is None or cell is None or cell == "":
                continue
            try:
                try:
                    column.values.append(float(cell))
                except ValueError:
                    column.values.append(column.parse(cell.strip()))
                column.rows.append(row)
            except (TypeError, ValueError, OverflowError):
                if column.first_text is None and str(cell).strip().lower() not in _EMPTY:
                    column.first_text = f'{unit} {number} has "{str(cell)[:40]}"'
        self.length += 1
