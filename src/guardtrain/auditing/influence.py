"""Checks that some tokens or samples have no influence on others: disturb the ones, and watch the others.

It is the embeddings that are disturbed and not the tokens, so that the targets and the masks stay put.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from guardtrain.auditing import changes
from guardtrain.auditing.changes import Pass
from guardtrain.auditing.subject import Baseline, CannotTell, Finding, Subject
from guardtrain.auditing.trace import Key, Trace, Value
from guardtrain.numerics.trees import map_tensors

_SHIFTS = 4
"""How many shifts of the targets are tried, from none upwards."""
_TELLING = 8
"""So many targets must differ from their neighbours, or they could match the tokens by chance."""


class _WithoutBatchStatistics(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            mean = args[0].new_zeros(args[0].shape[1])
            return func(args[0], mean, mean + 1, kwargs["weight"], kwargs["bias"])
        return func(*args, **(kwargs or {}))


def _without_batch_norms(run: Pass) -> None:
    """They mix samples and positions on purpose."""
    for module in run.model.modules():
        module.training &= not isinstance(module, torch.nn.SyncBatchNorm)
    run.around_forward.append(_WithoutBatchStatistics())


def _baseline(subject: Subject, *more: changes.Change) -> Baseline:
    return subject.wide(*[_without_batch_norms] * subject.plain.has_batch_norms, *more)


def _disturbed(run: Pass, stream: int | None, places: Tensor) -> None:
    """Disturb these places in one call of an embedding. With None, in all, and in the batch's real numbers."""

    def disturb(tensor: Tensor, shape: torch.Size) -> Tensor:
        if shape[: places.ndim] != places.shape or not tensor.is_floating_point():
            return tensor
        mask = places.view(*places.shape, *[1] * (len(shape) - places.ndim)).to(tensor.device)
        return (tensor.view(shape) + 3 * changes.random_like(tensor.detach().view(shape), 0) * mask).view_as(
            tensor
        )

    def at_embedding(call: int, ids: Tensor, embedded: Tensor) -> Tensor:
        return disturb(embedded, ids.shape + embedded.shape[-1:]) if stream in (None, call) else embedded

    run.tracer.at_embedding = at_embedding
    if stream is None:
        run.batch = map_tensors(run.batch, lambda x: x if _is_mask(x) else disturb(x, x.shape))


def _is_mask(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and len(tensor.unique()) <= 2


def _rows_at(watched: Tensor, key: Key, value: Value) -> Tensor | bool:
    """The watched places of a tensor that has a vector for each. One that relates places to each other has none."""
    if len(value.shape) <= watched.ndim or value.shape[watched.ndim :] in (watched.shape, watched.shape[-1:]):
        return False
    if value.shape[: watched.ndim] == watched.shape:
        return watched
    return watched.T if watched.ndim == 2 and value.shape[:2] == watched.T.shape else False


def _first_to_change(baseline: Baseline, other: Trace, watched: Tensor) -> Key | None:
    return baseline.first_difference(other, partial(_rows_at, watched))


# Language models


@dataclass(frozen=True, eq=False)
class Text:
    """Predictions whose targets are the tokens of a text. Its tensors are [sample, position], whatever the model's."""

    stream: int
    is_time_first: bool
    ids: Tensor
    calls: tuple[int, ...]
    offset: int
    """The target of the prediction in column `j` is the token at `j + offset`."""
    counts: Tensor

    def as_in_model(self, places: Tensor) -> Tensor:
        return places.T if self.is_time_first else places

    def run(self, baseline: Baseline, places: Tensor) -> Trace:
        return baseline.run(partial(_disturbed, stream=self.stream, places=self.as_in_model(places)))

    def has_changed(self, baseline: Baseline, other: Trace, predictions: Tensor) -> bool:
        keys = [Key("scores", call=call) for call in self.calls]
        lengths = [baseline.reference.values[key].shape[0] for key in keys]
        parts = zip(keys, self.as_in_model(predictions).flatten().split(lengths), strict=True)
        return any(baseline.differs(key, other.values.get(key), rows) for key, rows in parts)

    def at(self, places: Tensor, shift: int) -> Tensor:
        """For the prediction in each column `j`, the place at `j + shift`."""
        columns = torch.arange(self.counts.shape[1]) + shift
        return places[:, columns.clamp(0, places.shape[1] - 1)] & (columns >= 0) & (columns < places.shape[1])

    def made_at(self, places: Tensor) -> Tensor:
        """The predictions that count, and are made at these places."""
        return self.counts & self.at(places, 0 if 0 <= self.offset < _SHIFTS else self.offset - 1)


@cache
def _texts(subject: Subject) -> list[Text]:
    trace, found = subject.precision.trace, []
    calls = [call for call, each in enumerate(trace.predictions) if each.targets is not None]
    chunks = {
        tuple(c for c in calls if trace.predictions[c].classes == trace.predictions[call].classes)
        for call in calls
    }
    for group in sorted(chunks | {(call,) for call in calls}, key=len, reverse=True):
        targets = torch.cat([trace.predictions[call].targets for call in group])  # type: ignore[misc]
        counts = torch.cat([trace.predictions[call].counts for call in group])
        for stream, tokens in enumerate(trace.tokens):
            for is_time_first, ids in ((False, tokens), (True, tokens.T)):
                if not ids.numel() or len(targets) % len(ids):
                    continue
                wanted, counted = (
                    x.view(-1, len(ids)).T if is_time_first else x.view(len(ids), -1)
                    for x in (targets, counts)
                )
                width, length = wanted.shape[1], ids.shape[1]
                for offset in sorted(
                    {start + shift for start in (0, length - width) for shift in range(_SHIFTS)}
                ):
                    columns = torch.arange(width) + offset
                    known = counted & (columns >= 0) & (columns < length)
                    matches = (wanted == ids[:, columns.clamp(0, length - 1)])[known]
                    if (
                        known & (wanted != wanted.roll(1, 1))
                    ).sum() >= _TELLING and matches.float().mean() > 0.95:
                        found.append(Text(stream, is_time_first, ids, group, offset, counted))
    return [text for text in found if not any({*text.calls} < {*other.calls} for other in found)]


@cache
def _sight(subject: Subject, text: Text) -> tuple[Key | None, int | None]:
    """Where the text's later tokens first reach earlier predictions, if they do.

    And otherwise, how far each target lies beyond the last token that its prediction sees. That should be 1.
    """
    baseline, positions = _baseline(subject), torch.arange(text.ids.shape[1]).expand_as(text.ids)
    targets = text.counts.any(0).nonzero()[:, 0] + text.offset
    targets = targets[(targets > 0) & (targets < positions.shape[1])].tolist()
    distances = []
    for cut in sorted(
        {targets[len(targets) // 3], targets[min(len(targets) // 2 + 1, len(targets) - 1)], targets[-1]}
    ):
        later = positions >= cut
        other = text.run(baseline, later)
        ahead = torch.arange(text.counts.shape[1]).expand_as(text.counts) + text.offset - cut
        seen = next(
            (n for n in range(-1, _SHIFTS) if text.has_changed(baseline, other, text.counts & (ahead <= n))),
            None,
        )
        key = _first_to_change(baseline, other, text.as_in_model(~later))
        if seen == -1 or (seen == 0 and key):
            return key or Key("scores", call=text.calls[0]), None
        if seen is not None and (text.counts & (ahead == seen - 1)).any():
            distances.append(seen)
    return None, min(distances, default=None)


def _sights(subject: Subject) -> list[tuple[Text, Key | None, int | None]]:
    if not _texts(subject):
        raise CannotTell("the targets of the loss are not the tokens of an embedded text")
    return [(text, *_sight(subject, text)) for text in _texts(subject)]


def later_tokens(subject: Subject) -> Finding | None:
    """Attention in both directions is right for an encoder, whose targets are not the next tokens."""
    for text, key, _ in _sights(subject):
        if key and text.offset not in (
            0,
            text.ids.shape[1] - text.counts.shape[1] if text.offset != 1 else 0,
        ):
            return Finding(
                _baseline(subject).owner(key),
                "The model is not causal: its predictions depend on later tokens. Its loss will fall further than it "
                "should, and it will not generate. Mask later tokens, and pad convolutions on the left.",
            )
    return None


def labels(subject: Subject) -> Finding | None:
    """Heads that predict further ahead are fine beside one that predicts the next token."""
    distances = {distance for _, _, distance in _sights(subject) if distance is not None}
    if not distances:
        raise CannotTell("the model is not causal")
    if 1 in distances:
        return None
    if max(distances):
        how = f"shifted twice: each lies {max(distances)} places ahead of the last token that the model sees"
    else:
        how = "not shifted: each is the token that the model has just read"
    return Finding(None, f"The labels are {how}. Shift them exactly once, in the data or in the loss.")


# Padding and packing


def _beside_tokens(subject: Subject) -> Iterator[tuple[int | None, Tensor, Tensor]]:
    """Each input that has a value for each sample and position, with each tensor of the batch that may describe it."""
    reference = _baseline(subject).reference
    batch = [tensor for tensor in reference.inputs if tensor.numel() > 1]
    streams = [(stream, ids) for stream, ids in enumerate(reference.tokens) if len(ids.unique()) > 4]
    for stream, values in [*streams, *((None, x) for x in batch if x.is_floating_point() and x.ndim == 3)]:
        for other in batch:
            if other.ndim < 3 and (_is_mask(other) or not other.is_floating_point()):
                yield stream, values, other.long()


def _padding(subject: Subject) -> tuple[int | None, Tensor]:
    """The places at one end of the rows that all hold the same value, and that a mask or the lengths set apart."""
    for stream, values, other in _beside_tokens(subject):
        candidates = [other == 0, other == 1] if other.shape == values.shape[:2] and _is_mask(other) else []
        if other.shape == values.shape[:1] and other.min() > 0:
            candidates = [torch.arange(values.shape[1]) >= other[:, None]]
        for pads in candidates:
            is_at_an_end = (pads[:, 1:] != pads[:, :-1]).sum(1).max() == 1 and not pads.all(1).any()
            if pads.sum() > 1 and is_at_an_end and len(values[pads].unique(dim=0)) == 1:
                return stream, pads
    raise CannotTell("the batch has no mask that marks padding")


def _text_of(subject: Subject, stream: int | None) -> Text | None:
    return next((text for text in _texts(subject) if text.stream == stream), None)


def _shortened(run: Pass, shape: torch.Size) -> None:
    run.batch = map_tensors(run.batch, lambda x: x[:, :-1].contiguous() if x.shape[:2] == shape else x)


def padding(subject: Subject) -> Finding | None:
    baseline, (stream, pads) = _baseline(subject), _padding(subject)
    other, text = baseline.run(partial(_disturbed, stream=stream, places=pads)), _text_of(subject, stream)
    if text:  # the last pad on the left has a real target, and that does no harm
        places = text.as_in_model(pads)
        watched = text.made_at(~places) | (text.made_at(places) & text.at(places, text.offset))
        if not text.has_changed(baseline, other, watched):
            return None
    elif not baseline.loss_differs(other):
        return None

    def padded_samples(key: Key, value: Value) -> Tensor | bool:
        return (
            pads.any(1) if len(value.shape) == 2 and value.shape[0] == len(pads) != value.shape[1] else False
        )

    key = _first_to_change(baseline, other, ~pads)
    if key is None and (key := baseline.first_difference(other, padded_samples)):
        # To add up padding of zeros does no harm. So see whether less of it gives another result.
        embedded = next(
            value
            for key, value in baseline.reference.values.items()
            if _rows_at(pads, key, value) is not False
        )
        if pads[:, -1].any() and not embedded.excerpt[pads].any():
            shorter = baseline.run(partial(_shortened, shape=pads.shape))
            if not baseline.differs(key, shorter.values.get(key), pads[:, -1]):
                return None
    if key is None:
        return Finding(
            None, "The loss counts the padding. Set the labels to the ignored index there, or mask the loss."
        )
    return Finding(
        baseline.owner(key),
        "The result depends on what is in the padding, and so on how a batch is put together. Apply the mask there too.",
    )


def _first_documents(subject: Subject) -> tuple[int | None, Tensor]:
    """From positions that restart, from the numbers of the documents, or from their cumulative lengths."""
    for stream, values, other in _beside_tokens(subject):
        shape, steps = values.shape[:2], other.diff()
        starts = torch.zeros(shape, dtype=torch.bool)
        if other.shape == shape and ((steps == 1) | (other[:, 1:] == 0)).all():
            starts[:, 1:-1] = (steps[:, :-1] < 0) & (steps[:, 1:] == 1)
        elif (
            other.shape == shape
            and {*steps.unique().tolist()} == {0, 1}
            and 2 <= steps.sum(1).max() < shape[1] / 2
        ):
            starts[:, 1:] = steps == 1
        elif other.ndim == 1 and (steps > 0).all() and (other[0], other[-1]) == (0, shape.numel()):
            starts.view(-1)[other[:-1]] = True
            starts[:, 0] = False
        if starts.any():
            return stream, starts.cumsum(1) == 0
    raise CannotTell("the batch does not mark several documents in a row")


def packing(subject: Subject) -> Finding | None:
    baseline, (stream, first) = _baseline(subject), _first_documents(subject)
    other, text = baseline.run(partial(_disturbed, stream=stream, places=first)), _text_of(subject, stream)
    key = _first_to_change(baseline, other, ~first)
    if not (text.has_changed(baseline, other, text.made_at(~text.as_in_model(first))) if text else key):
        return None
    return Finding(
        baseline.owner(key),
        "Packed documents see the documents before them. Give attention a mask for each document, or its cumulative "
        "lengths. In transformers, pass use_cache=False and no attention_mask.",
    )


# Samples


def samples(subject: Subject) -> Finding | None:
    """In eval mode, since mixup and the like mix samples on purpose."""
    baseline = _baseline(subject, changes.in_eval_mode)
    batch, texts = [tensor for tensor in baseline.reference.inputs if tensor.ndim], _texts(subject)
    count = len(texts[0].ids) if texts else len(batch[0]) if batch else 0
    if count < 2:
        raise CannotTell("the batch has one sample")
    first = torch.arange(count) == 0
    if texts:
        text = texts[0]
        places = first[:, None].expand_as(text.ids)
        other = text.run(baseline, places)
        if not text.has_changed(baseline, other, text.made_at(~places)):
            return None
        key = _first_to_change(baseline, other, text.as_in_model(~places))
    else:
        other = baseline.run(partial(_disturbed, stream=None, places=first))
        key = _mixed(baseline, other, first)
        if key is None:
            return None
        # The first axis may also be time, or the nodes of a graph.
        may_be_time = len({x.shape[1:2] for x in batch}) == 1 and not hasattr(subject.batches[0], "keys")
        if may_be_time or any(len(x) != count or x.shape[1:2] == (count,) for x in batch):
            raise CannotTell("it is unclear which axis holds the samples")
    return Finding(
        baseline.owner(key),
        "One sample of the batch changes the results of the others. Look for a wrong axis, as in a missing "
        "batch_first=True, a softmax over dim 0, or a view in place of a transpose.",
    )


def _mixed(baseline: Baseline, other: Trace, first: Tensor) -> Key | None:
    """Where the model first mixes samples, if that lasts to its end. Experts mix rows, and sort them back."""
    values = {
        key: value
        for key, value in baseline.reference.values.items()
        if _rows_at(first, key, value) is not False
    }
    results = [key for key, value in values.items() if value.owner is not None]
    if not results or not baseline.first_difference(other):
        raise CannotTell("no result of the model has a row for each sample")
    key = _first_to_change(baseline, other, ~first)
    if (
        key is None
        or baseline.owner(key) is None
        or not baseline.differs(results[-1], other.values.get(results[-1]), ~first)
    ):
        return None
    # A contrastive loss compares each sample with each, so only the first one's columns change.
    is_changed = (values[key].excerpt != other.values[key].excerpt)[~first]
    return None if is_changed.ndim == 2 and is_changed.float().mean() <= 0.5 else key
