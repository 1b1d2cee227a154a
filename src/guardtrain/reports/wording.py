"""How the reports write numbers and lists."""

import math
from collections.abc import Iterable, Mapping
from typing import Any


def shown(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def with_error(value: float, error: float | None, sign: str = "") -> str:
    """Such as `2.314 ± 0.012`: both are rounded to the second digit of the error."""
    if not error:
        return f"{value:{sign}.4g}" + ("" if error is None else " ± 0")
    if abs(value) >= 1e6:
        return f"{value:{sign}.3g} ± {error:.2g}"
    places = min(max(1 - math.floor(math.log10(error)), 0), 8)
    return f"{value:{sign}.{places}f} ± {error:.{places}f}"


def tallied(counts: Mapping[str, int]) -> str:
    """Such as "1 halted, 2 degraded"."""
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())


def few(items: Iterable[Any], separator: str = ", ", most: int = 5) -> str:
    """The first distinct items, and how many more there are."""
    return _joined(list(dict.fromkeys(map(shown, items))), separator, most)


def listed(names: Iterable[object]) -> str:
    """Columns or files to choose from. They are quoted, since a name may hold commas and spaces."""
    return _joined([f'"{str(name)[:120]}"' for name in names], ", ", 60) or "none"


def _joined(names: list[str], separator: str, most: int) -> str:
    rest = len(names) - most
    return separator.join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")
