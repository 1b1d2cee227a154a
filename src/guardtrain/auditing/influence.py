"""Checks that some tokens or samples have no influence on others: disturb the ones, and watch the others.

It is the embeddings that are disturbed and not the tokens, so that the targets and the masks stay put.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from guardtrain.auditing import batches, changes
from guardtrain.auditing.baseline import Baseline
from guardtrain.auditing.batches import Places, Text
from guardtrain.auditing.changes import Pass
from guardtrain.auditing.subject import Subject
from guardtrain.auditing.trace import Key, Value
from guardtrain.numerics.trees import convert_tensors
from guardtrain.parity.modes import WithoutDropout
from guardtrain.records.audit import CannotTell, Finding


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


def _without_dropout(run: Pass) -> None:
    """An expert draws a mask for as many tokens as it gets, and so moves the masks of all others."""
    run.around_forward.append(WithoutDropout())


def _baseline(subject: Subject, *more: changes.Change) -> Baseline:
    needed = {
        _without_batch_norms: "batch_norm" in subject.plain.functions,
        _without_dropout: subject.plain.dropouts,
    }
    return subject.wide(*filter(needed.get, needed), *more)


def _disturb(run: Pass, places: Places) -> None:
    """Without a stream, this takes all embeddings that have such places, and the batch's real numbers."""
    mask = places.mask

    def replace(tensor: Tensor, other: Tensor) -> Tensor:
        if tensor.shape[: mask.ndim] != mask.shape:
            return tensor
        factors = mask.view(*mask.shape, *[1] * (tensor.ndim - mask.ndim)).to(tensor.device)
        return tensor + (other - tensor) * factors

    def at_embedding(call: int, ids: Tensor, embedded: Tensor) -> Tensor:
        if places.stream not in (None, call):
            return embedded
        table = embedded.view(*ids.shape, -1)
        return replace(table, table + 3 * changes.random_like(table.detach(), 0)).view_as(embedded)

    def shuffle(x: Tensor) -> Tensor:
        """Other values of the same tensor are surely in the range that the model takes."""
        if not x.is_floating_point() or batches.is_mask(x):
            return x
        return replace(x, x.flatten()[torch.randperm(x.numel(), device=x.device)].view_as(x))

    run.tracer.at_embedding = at_embedding
    if places.stream is None:
        run.batch = convert_tensors(run.batch, shuffle)


def _rows_at(watched: Tensor, key: Key, value: Value) -> Tensor | bool:
    """The watched places of a tensor that has a vector for each. One that relates places to each other has none."""
    if len(value.shape) <= watched.ndim or value.shape[watched.ndim :] == watched.shape[-1:]:
        return False
    if value.shape[: watched.ndim] == watched.shape:
        return watched
    return watched.T if watched.ndim == 2 and value.shape[:2] == watched.T.shape else False


class _Experiment:
    def __init__(self, baseline: Baseline, places: Places) -> None:
        self.baseline, self.trace = baseline, baseline.run(partial(_disturb, places=places))

    def first_to_change(self, watched: Tensor) -> Key | None:
        return self.baseline.first_difference(self.trace, partial(_rows_at, watched))

    def changes(self, key: Key, rows: Tensor) -> bool:
        return self.baseline.differs(key, self.trace.values.get(key), rows)

    def changes_predictions(self, text: Text, watched: Tensor) -> bool:
        by_call = text.by_call(self.baseline.reference, watched & ~text.first_guesses)
        return any(self.changes(Key("scores", call=call), rows) for call, rows in by_call.items())


def _text_of(subject: Subject, places: Places) -> Text | None:
    return next((text for text in subject.once(batches.texts) if text.stream == places.stream), None)


# Later tokens


class _Sight(NamedTuple):
    leak: Key | None = None
    """Where later tokens first reach earlier predictions."""
    distance: int | None = None
    """Without a leak, how far each target lies beyond the last token that its prediction sees. It should be 1."""


def _sight(subject: Subject, text: Text) -> _Sight:
    """Disturb one sample from some position on, and see which of its predictions is the first to notice."""
    baseline, aimed = _baseline(subject), text.aimed_at(text.is_real)
    positions, targets = torch.arange(text.is_real.shape[1]), torch.arange(aimed.shape[1]) + text.offset
    cuts = [cut for cut in targets[aimed.any(0)].tolist() if cut]
    distances = []
    for turn, cut in enumerate(
        cuts[place] for place in (len(cuts) // 3, (len(cuts) // 2 + 1) % len(cuts), -1)
    ):
        candidates = aimed[:, targets == cut].nonzero()[:, 0]
        sample = (torch.arange(len(aimed)) == candidates[turn - 1 if len(candidates) > 1 else 0])[:, None]
        experiment = _Experiment(baseline, Places(text.stream, text.as_in_model(sample & (positions >= cut))))
        earlier = text.as_in_model(sample & (positions < cut) & text.is_real)
        leak = experiment.first_to_change(earlier)
        for distance in range(-1, batches.SHIFTS):
            if experiment.changes_predictions(text, sample & (targets <= cut + distance)):
                # If no module has mixed positions the wrong way, it is the targets that are out of place.
                is_hidden = distance < 0 and not experiment.first_to_change(~earlier)
                if distance <= 0 and (leak or is_hidden):
                    return _Sight(leak or Key("scores", call=text.calls[0]))
                if distance < 0 or (text.counts & sample & (targets == cut + distance - 1)).any():
                    distances.append(distance)  # otherwise the first to notice may be one that does not count
                break
    return _Sight(None, min(distances, default=None))


def _sights(subject: Subject) -> dict[Text, _Sight]:
    if not subject.once(batches.texts):
        raise CannotTell("the targets of the loss are not the tokens of an embedded text")
    return {text: subject.once(_sight, text) for text in subject.once(batches.texts)}


def later_tokens(subject: Subject) -> Finding | None:
    leaks = {sight.leak: text.offset for text, sight in _sights(subject).items() if sight.leak}
    if not leaks:
        return None
    if not any(leaks.values()):
        raise CannotTell("the targets are the input's own tokens, as in an autoencoder")
    return Finding(
        _baseline(subject).owner(max(leaks, key=lambda leak: leaks[leak] != 0)),
        "The model is not causal: its predictions depend on later tokens. Its loss will fall further than it should, "
        "and it will not generate. Mask later tokens, and pad convolutions on the left.",
    )


def labels(subject: Subject) -> Finding | None:
    """Heads that predict further ahead are fine beside one that predicts the next token."""
    distances = {sight.distance for sight in _sights(subject).values() if sight.distance is not None}
    if not distances:
        raise CannotTell("the model is not causal")
    if 1 in distances:
        return None
    if max(distances) > 1:
        how = (
            f"shifted too far: each lies {max(distances)} places ahead of the last token that the model sees"
        )
    else:
        how = "not shifted forwards: each is a token that the model has already read"
    return Finding(None, f"The labels are {how}. Shift them exactly once, in the data or in the loss.")


# Padding and packing


def padding(subject: Subject) -> Finding | None:
    pads = subject.once(batches.padding)
    if pads is None:
        raise CannotTell("the batch has no mask that marks padding")
    baseline, text = _baseline(subject), _text_of(subject, pads)
    experiment = _Experiment(baseline, pads)
    if text is None:
        has_effect = baseline.loss_differs(experiment.trace)
    else:  # a fused loss does not show which of its predictions count
        has_pad_targets = bool(text.aimed_at(~text.is_real).any()) and baseline.loss_differs(experiment.trace)
        has_effect = has_pad_targets or experiment.changes_predictions(text, text.aimed_at(text.is_real))
    if not has_effect:
        return None

    def pooled(key: Key, value: Value) -> Tensor | bool:
        return (
            len(value.shape) == 2 and value.shape[0] == len(pads.mask) != value.shape[1] and pads.mask.any(1)
        )

    key = experiment.first_to_change(~pads.mask)
    if key is None:
        key = baseline.first_difference(experiment.trace, pooled)
        if key is None:
            return Finding(
                None, "The loss counts the padding. Set its labels to the ignored index, or mask the loss."
            )
        if _adds_zeros(baseline, pads.mask, key):
            return None
    return Finding(
        baseline.owner(key),
        "The result depends on what is in the padding, and so on the batch's length. Mask it where positions mix.",
    )


def _adds_zeros(baseline: Baseline, pads: Tensor, key: Key) -> bool:
    """A sum over padding of zeros needs no mask. Then less of the padding gives the same result."""
    values = baseline.reference.values
    embedded = next(value for key, value in values.items() if _rows_at(pads, key, value) is pads)
    if not pads[:, -1].any() or embedded.excerpt[pads].any():
        return False
    return not baseline.differs(
        key, baseline.run(partial(_shorten, shape=pads.shape)).values.get(key), pads[:, -1]
    )


def _shorten(run: Pass, shape: torch.Size) -> None:
    run.batch = convert_tensors(run.batch, lambda x: x[:, :-1].contiguous() if x.shape[:2] == shape else x)


def packing(subject: Subject) -> Finding | None:
    first = batches.first_documents(subject)
    if first is None:
        raise CannotTell("the batch does not mark several documents in a row")
    experiment, text = _Experiment(_baseline(subject), first), _text_of(subject, first)
    key = experiment.first_to_change(~first.mask)
    if not (
        experiment.changes_predictions(text, text.made_at(~text.as_in_model(first.mask))) if text else key
    ):
        return None
    return Finding(
        experiment.baseline.owner(key),
        "Packed documents see the documents before them. Give attention a mask for each document, or its cumulative "
        "lengths. In transformers, pass use_cache=False and no attention_mask.",
    )


# Samples


def samples(subject: Subject) -> Finding | None:
    """In eval mode, since mixup and the like mix samples on purpose."""
    baseline, text = _baseline(subject, changes.in_eval_mode), next(iter(subject.once(batches.texts)), None)
    batch = [tensor for tensor in baseline.reference.inputs if tensor.ndim]
    count = len(text.counts) if text else len(batch[0]) if batch else 0
    if count < 2:
        raise CannotTell("the batch has only one")
    others = torch.arange(count) > 0
    if text:
        watched = others[:, None] & text.is_real
        experiment = _Experiment(
            baseline, Places(text.stream, text.as_in_model(~others[:, None].expand_as(watched)))
        )
        if not experiment.changes_predictions(text, text.made_at(watched)):
            return None
        key = experiment.first_to_change(text.as_in_model(watched))
    else:
        key = _first_to_mix(_Experiment(baseline, Places(None, ~others)), others)
        if key is None:
            return None
        may_be_time = len({x.shape[1:2] for x in batch}) == 1 and not hasattr(subject.batches[0], "keys")
        may_be_nodes = any(len(x) != count or x.shape[1:2] == (count,) for x in batch)
        if may_be_time or may_be_nodes:
            raise CannotTell("it is unclear which axis holds the samples")
    return Finding(
        baseline.owner(key),
        "One sample of the batch changes the results of the others. Look for a wrong axis, as in a missing "
        "batch_first=True, a softmax over dim 0 or a view in place of a transpose, or for experts that drop tokens.",
    )


def _first_to_mix(experiment: _Experiment, others: Tensor) -> Key | None:
    """Only mixing that lasts to the end counts. Experts mix the rows, and sort them back."""
    baseline, values = experiment.baseline, experiment.baseline.reference.values
    results = [
        key for key, value in values.items() if key.kind != "in" and _rows_at(others, key, value) is others
    ]
    if not results or not baseline.first_difference(experiment.trace):
        raise CannotTell("no result of the model has a row for each")
    key = experiment.first_to_change(others)
    if key is None or not experiment.changes(results[-1], others):
        return None
    if key.kind == "in" and baseline.owner(key) is None:  # as by mixup
        raise CannotTell("they are mixed before they reach the model")
    # A contrastive loss compares each sample with each, so only the first one's columns change.
    is_changed = (values[key].excerpt != experiment.trace.values[key].excerpt)[others]
    return None if is_changed.ndim == 2 and is_changed.float().mean() <= 0.5 else key
