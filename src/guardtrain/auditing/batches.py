"""What a batch means, by its values alone: which targets are a text's tokens, and where padding and documents lie."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from guardtrain.auditing.changes import Change, Pass
from guardtrain.auditing.subject import Subject
from guardtrain.auditing.trace import Trace

SHIFTS = 4
"""How many shifts of the targets are tried, from none upwards."""
_TELLING = 8
"""So many targets must differ from their neighbours, or they could match the tokens by chance."""


class Places(NamedTuple):
    stream: int | None
    """The number of a call of an embedding, or None for real numbers in the batch."""
    mask: Tensor
    """With the shape of its tokens."""


@dataclass(frozen=True, eq=False)
class Text:
    """Predictions whose targets are the tokens of a text. Its tensors are [sample, position], whatever the model's."""

    stream: int
    is_time_first: bool
    calls: tuple[int, ...]
    """Those of the loss. There are several if it works in chunks."""
    offset: int
    """The target of the prediction in column `j` is the token at `j + offset`."""
    counts: Tensor
    """The predictions that enter the loss."""
    rows: Tensor
    """For each prediction that counts, its row among those of all the calls."""
    is_real: Tensor
    """The tokens that are not padding."""

    def as_in_model(self, places: Tensor) -> Tensor:
        return places.T if self.is_time_first else places

    def aimed_at(self, places: Tensor) -> Tensor:
        """The predictions that count, and whose targets are at these places."""
        return self.counts & _shifted(places, self.offset, self.counts.shape[1], False)

    def made_at(self, places: Tensor) -> Tensor:
        first = 0 if 0 <= self.offset < SHIFTS else self.offset - 1
        return self.counts & _shifted(places, first, self.counts.shape[1], False)

    @property
    def first_guesses(self) -> Tensor:
        """The last pad on the left has a real target. Its attention sees nothing, and kernels differ on that."""
        return self.made_at(~self.is_real) & self.aimed_at(self.is_real)

    def by_call(self, trace: Trace, predictions: Tensor) -> dict[int, Tensor]:
        lengths = [len(trace.predictions[call].losses) for call in self.calls]
        mask = torch.zeros(sum(lengths), dtype=torch.bool)
        mask[self.rows[predictions & self.counts]] = True
        return dict(zip(self.calls, mask.split(lengths), strict=True))


def _shifted(table: Tensor, offset: int, width: int, outside: float) -> Tensor:
    """Column `j` of the result is column `j + offset` of the table."""
    return F.pad(table, (width, width + SHIFTS), value=outside)[:, width + offset :][:, :width]


def texts(subject: Subject) -> list[Text]:
    trace, pads, found = subject.precision.trace, subject.once(padding), []
    hard = {call: each for call, each in enumerate(trace.predictions) if each.targets is not None}
    chunks = {tuple(call for call in hard if hard[call].classes == each.classes) for each in hard.values()}
    for calls, stream in product(sorted(chunks | {(call,) for call in hard}), range(len(trace.tokens))):
        for text in (*_alignments(trace, calls, stream, False), *_alignments(trace, calls, stream, True)):
            found.append(
                replace(text, is_real=~text.as_in_model(pads.mask))
                if pads and pads.stream == stream
                else text
            )
    return [text for text in found if not any({*text.calls} < {*other.calls} for other in found)]


def _alignments(trace: Trace, calls: tuple[int, ...], stream: int, is_time_first: bool) -> Iterator[Text]:
    """The predictions may begin with the text, or end with it."""
    ids = trace.tokens[stream].T if is_time_first else trace.tokens[stream]
    all_targets = torch.cat([trace.predictions[call].targets for call in calls])  # type: ignore[misc]
    all_counts = torch.cat([trace.predictions[call].counts for call in calls])
    for rows in _layouts(trace, all_targets, all_counts, ids, is_time_first):
        targets, counts, width = all_targets[rows], all_counts[rows] & (rows >= 0), rows.shape[1]
        for offset in sorted(
            {start + shift for start in (0, ids.shape[1] - width) for shift in range(SHIFTS)}
        ):
            tokens = _shifted(ids, offset, width, -1)
            known = counts & (tokens >= 0)
            is_telling = (known & (targets != targets.roll(1, 1))).sum() >= _TELLING
            if is_telling and (targets == tokens)[known].float().mean() > 0.95:
                yield Text(
                    stream, is_time_first, calls, offset, counts, rows, torch.ones_like(ids, dtype=torch.bool)
                )
                return


def _layouts(
    trace: Trace, targets: Tensor, counts: Tensor, ids: Tensor, is_time_first: bool
) -> Iterator[Tensor]:
    """Which row of the loss may belong to each sample and column: all in order, or those that the labels pick."""
    if ids.numel() and len(targets) % len(ids) == 0:
        rows = torch.arange(len(targets))
        yield rows.view(-1, len(ids)).T if is_time_first else rows.view(len(ids), -1)
    for labels in (x for x in trace.inputs if x.shape == ids.shape and x.dtype == targets.dtype):
        for table in (labels[:, 1:], labels):
            if torch.equal(table[table >= 0], targets[counts]):
                yield torch.full(table.shape, -1).masked_scatter(table >= 0, counts.nonzero()[:, 0])


def is_mask(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and len(tensor.unique()) <= 2


def _described(trace: Trace) -> Iterator[tuple[int | None, Tensor, Tensor]]:
    """Each input that has a value for each sample and position, with each tensor of the batch that may describe it."""
    streams: list[tuple[int | None, Tensor]] = [
        (n, ids) for n, ids in enumerate(trace.tokens) if len(ids.unique()) > 4
    ]
    streams += [(None, x) for x in trace.inputs if x.is_floating_point() and x.ndim == 3]
    for stream, values in streams:
        for other in trace.inputs:
            if other.numel() > 1 and other.ndim < 3 and (is_mask(other) or not other.is_floating_point()):
                # The last position is often cut off, to be only a target.
                is_longer = other.shape == (len(values), values.shape[1] + 1)
                yield stream, values, (other[:, :-1] if is_longer else other).long()


def padding(subject: Subject) -> Places | None:
    """The places at one end of the rows that all hold the same value, and that a mask or the lengths set apart."""
    for stream, values, other in _described(subject.precision.trace):
        candidates = [other == 0, other == 1] if other.shape == values.shape[:2] and is_mask(other) else []
        if other.shape == values.shape[:1] and other.max() - values.shape[1] in (0, 1):
            candidates = [torch.arange(values.shape[1]) >= other[:, None]]
        for pads in candidates:
            is_at_an_end = (pads[:, 1:] != pads[:, :-1]).sum(1).max() == 1 and not pads.all(1).any()
            if pads.sum() > 1 and is_at_an_end and len(values[pads].unique(dim=0)) == 1:
                return Places(stream, pads)
    return None


def first_documents(subject: Subject) -> Places | None:
    """The first in each row, from positions that restart, the documents' numbers, or their cumulative lengths."""
    for stream, values, other in _described(subject.precision.trace):
        shape, steps = values.shape[:2], other.diff()
        starts = torch.zeros(shape, dtype=torch.bool)
        if other.shape == shape and not other[:, 0].any() and ((steps == 1) | (other[:, 1:] == 0)).all():
            starts[:, 1:-1] = (steps[:, :-1] < 0) & (steps[:, 1:] == 1)
        elif other.shape == shape and steps.unique().tolist() == [0, 1]:
            # Two numbers are more likely a question and its answer, and many are positions after padding.
            starts[:, 1:] = (steps == 1) & (2 <= steps.sum(1).max() < shape[1] / 2)
        elif other.ndim == 1 and (steps > 0).all() and other[0] == 0 and other[-1] - shape.numel() in (0, 1):
            starts.view(-1)[other[other < shape.numel()]] = True
            starts[:, 0] = False
        if starts.any():
            return Places(stream, starts.cumsum(1) == 0)
    return None


def without_first_guesses(subject: Subject) -> list[Change]:
    """For a check that compares gradients. The changes leave those predictions out of the loss."""
    rows: dict[int, Tensor] = {}
    for text in subject.once(texts):
        rows |= text.by_call(subject.precision.trace, text.first_guesses) if text.first_guesses.any() else {}
    return [partial(_ignoring, rows=rows)] if rows else []


def _ignoring(run: Pass, rows: dict[int, Tensor]) -> None:
    class Ignoring(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            mask = rows.get(len(run.trace.predictions))
            if func in (F.cross_entropy, F.nll_loss) and mask is not None and len(mask) == args[1].numel():
                args = (
                    args[0],
                    args[1].masked_fill(mask.view_as(args[1]).to(args[1].device), kwargs["ignore_index"]),
                )
            return func(*args, **(kwargs or {}))

    run.around_forward.append(Ignoring())
