"""A gradient that a few rows of one weight have taken over, such as the embedding of one token."""

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from guardtrain.core.events import listed
from guardtrain.core.guard import Run
from guardtrain.core.measurement import Measurement
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import named_modules
from guardtrain.numerics.norms import LISTED
from guardtrain.records.mistake import Mistake

_ALMOST_ALL = 0.99
"""Of the gradient's squared norm."""
_MANY_ROWS, _HITS, _LOOKS = 32, 3, 10
_CALM = 100
"""After so many steps in which no weight has had almost all of the gradient, it is over."""
_OVERFLOWED = 1e200
"""Stands for a square that is not finite. An empty row gets twice that, so that it comes first."""
_WORK = "Reading a gradient's rows"


class FewRows:
    """Clipping scales all gradients by the same factor, so a few huge rows leave the other weights no update.

    A look at the rows costs a read of the tensor, so it is taken only when one tensor has almost the whole norm, or
    when the gradients of a finite loss have failed.
    """

    def __init__(self) -> None:
        self._looks, self._hits = 0, Counter[tuple[str, int]]()
        self._last: int | None = None
        self.latest = ""
        """A sentence on the rows that have this step's gradient, unless they have been reported as a mistake."""

    def is_over(self, step: int) -> bool:
        self._last = step if self._last is None else self._last
        if step == self._last + _CALM:
            self._looks = 0
        return step == self._last + _CALM

    def check(self, measurement: Measurement, run: Run, has_failed: bool) -> Mistake | None:
        norms, whole, self.latest = measurement.grad_norms, measurement.grad_norm, ""
        largest = max(norms.values(), default=0) / (whole or 1)
        if largest**2 > _ALMOST_ALL and sum(map(bool, norms.values())) > 1:
            name, self._last = max(norms, key=norms.__getitem__), measurement.step
        elif has_failed and not whole < math.inf and math.isfinite(measurement.loss or 0):
            tables = run.gather(_WORK, lambda: _embeddings(run.model.module)).values()
            name = next((n for each in tables for n in each if not norms.get(n, 0) < math.inf), "")
        else:
            return None
        shape = run.state.weights[name].shape if name else ()
        if len(shape) < 2 or shape[0] < _MANY_ROWS or (self._looks >= _LOOKS and not has_failed):
            return None
        self._looks += not has_failed

        by_rank = run.gather(_WORK, lambda: _largest_rows(run.model.parameters.get(name)))
        parts = {rows.first: rows for rows in by_rank.values()}.values()  # replicas count once
        total = sum(rows.total for rows in parts)
        least = min(total * (1 - _ALMOST_ALL) / LISTED, _OVERFLOWED)
        shares = {row: size / total for each in parts for row, size in each.squares.items() if size > least}
        share, rows = sum(shares.values()) * largest**2, sorted(shares)
        # An overflow spreads to every row of the batch, so only an empty one can be told from the others.
        if whole < math.inf and (share < _ALMOST_ALL or len(rows) > shape[0] / 10):
            return None
        if empty := sorted(shares.keys() & {row for each in parts for row in each.empty}):
            rows = empty
            message = (
                f"The gradient explodes with {listed('row', rows)} of {name}, which is near zero. Initialise it like "
                "the other rows, since a norm layer magnifies a tiny input, or keep its token out of the data."
            )
        elif not whole < math.inf:
            return None
        else:
            self._hits.update((name, row) for row in rows if not has_failed)
            if has_failed or max(self._hits.values()) < _HITS:
                self.latest = f"Almost all of the gradient is in {listed('row', rows)} of {name}."
                return None
            message = (
                f"{share:.1%} of the gradient's squared norm comes from {listed('row', rows)} of {name}, so clipping "
                "leaves the other weights little. Look for tiny rows before a norm layer, or padding with no mask."
            )
        self._looks = _LOOKS
        return Mistake("few rows", "backward", name, message, {"rows": rows})


def _embeddings(model: nn.Module) -> list[str]:
    return [
        f"{name}.weight".lstrip(".")
        for name, m in named_modules(model).items()
        if isinstance(m, nn.Embedding)
    ]


class _Rows(NamedTuple):
    """The rows with the largest gradients in one rank's part of a weight."""

    first: int
    total: float
    squares: dict[int, float]
    empty: list[int]
    """Those of them whose weights are near zero."""


def _largest_rows(weight: Tensor | None) -> _Rows | None:
    if weight is None or weight.grad is None or not shards.local(weight).numel():
        return None
    grad, first = shards.local(weight.grad).to_dense(), shards.offset(weight)[0]
    squares = torch.linalg.vector_norm(grad.flatten(1), dim=1, dtype=torch.float64)
    sizes = shards.local(weight).detach().flatten(1).float().norm(dim=1)
    is_empty = sizes < sizes.median() / 1e3
    squares = torch.where(squares.isfinite(), squares.square(), _OVERFLOWED * (1 + is_empty.double()))
    values, rows = squares.topk(min(LISTED, len(squares)))
    empty = rows[is_empty[rows]]
    largest = dict(zip((rows + first).tolist(), values.tolist(), strict=True))
    return _Rows(first, squares.sum().item(), largest, (empty + first).tolist())
