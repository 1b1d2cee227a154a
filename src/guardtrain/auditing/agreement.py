"""Checks that run the same step in two ways, which must agree."""

import math
from collections import defaultdict
from functools import partial

import torch

from guardtrain.auditing import batches, changes
from guardtrain.auditing.baseline import Baseline
from guardtrain.auditing.changes import Change, Pass
from guardtrain.auditing.subject import Subject
from guardtrain.auditing.trace import Key, Trace, Value
from guardtrain.compat import calls, kernels
from guardtrain.numerics.blocks import hookable, is_compiled
from guardtrain.records.audit import CannotTell, Finding


def _what(key: Key) -> str:
    return f"The gradient of {key.name}" if key.kind == "gradient" else "The result"


def _first_not_finite(trace: Trace) -> Key | None:
    """Masks hold infinities on purpose, so a NaN goes first. And one that does not reach the loss does no harm."""
    if math.isfinite(trace.loss):
        return next((key for key in trace.values if not math.isfinite(trace.means.get(key, 0))), None)
    peaks = {key: value.peak for key, value in trace.values.items() if key.kind != "gradient"}
    return next(
        (key for is_bad in (math.isnan, math.isinf) for key in peaks if is_bad(peaks[key])), Key("loss")
    )


def finite(subject: Subject) -> Finding | None:
    key = _first_not_finite(subject.plain)
    if key is None:
        return None
    where, wide = subject.plain.values[key].owner, subject.precision
    if _first_not_finite(wide.trace) or wide.eps >= subject.plain.eps:
        places = "just after that module for " if key.kind == "gradient" else "the batch, and "
        return Finding(
            where, f"{_what(key)} is not finite. Check {places}each division, log and square root."
        )
    if key.kind == "gradient" and subject.plain.eps == torch.finfo(torch.float16).eps:
        return None  # a loss scale is meant to begin too high
    return Finding(
        where,
        f"{_what(key)} is not finite, and in a higher precision it is. Compute that module in fp32, and test the "
        "device's conversions with `guardtrain doctor`.",
    )


def repeatability(subject: Subject) -> Finding | None:
    baseline = subject.as_given
    key = baseline.first_to_vary()
    if key is None:
        return None
    if baseline.owner(key) is None:
        raise CannotTell("loss_fn has state or random numbers of its own")
    return Finding(
        baseline.owner(key),
        f"{_what(key)} differs when the same pass is run twice, with the same weights, buffers and seed. Look for "
        "a race in a kernel, and for state that is kept outside the model.",
    )


def _filled(run: Pass) -> None:
    run.arithmetic.fill = math.nan


def uninitialised_memory(subject: Subject) -> Finding | None:
    """All other passes find zeros in it."""
    if _first_not_finite(subject.plain):
        raise CannotTell("the pass is not finite as it is")
    trace = subject.run(_filled, backward=True)
    if (key := _first_not_finite(trace)) is None:
        return None
    return Finding(
        trace.values[key].owner,
        f"{_what(key)} depends on uninitialised memory. Look for a torch.empty of which a part is never written, "
        "and use torch.zeros there.",
    )


def recomputation(subject: Subject) -> Finding | None:
    if not subject.plain.recomputed:
        raise CannotTell("no module is checkpointed")
    baseline, firsts = subject.as_given, defaultdict(list)
    for key in baseline.reference.values:
        firsts[key.kind, key.name, key.part].append(key)
    for key, value in subject.plain.recomputed.items():
        candidates = firsts[key.kind, key.name, key.part]
        alike = [first for first in candidates if baseline.reference.values[first].shape == value.shape]
        if candidates and all(baseline.differs(first, value) for first in alike):
            return Finding(
                value.owner or key.name,
                "The recomputation under checkpointing differs from the first pass, so the gradients belong to "
                "another function. Keep preserve_rng_state=True, and let a pass change nothing that it reads.",
            )
    return None


def dropout_in_eval(subject: Subject) -> Finding | None:
    """To sample in eval mode is legitimate, so this looks for dropout itself."""
    owners = [owner for owner in subject.run(changes.in_eval_mode).dropouts if owner is not None]
    if not owners:
        return None
    return Finding(
        owners[0],
        "Dropout stays on in eval mode, so validation is worse than the model. Pass training=self.training to "
        "dropout, and a rate of 0 to attention when the module is not training.",
    )


# Other arithmetic. Each draws other random numbers, so these compare passes that draw none.


def _not_random(subject: Subject) -> list[Change]:
    if not subject.plain.is_random:
        return []
    trace, other = (subject.run(changes.in_eval_mode, *more) for more in ((), (_reseeded,)))
    if trace.is_random and trace.loss != other.loss:
        raise CannotTell("the step draws random numbers even in eval mode")
    return [changes.in_eval_mode]


def _reseeded(run: Pass) -> None:
    loss_fn = run.loss_fn

    def reseeded(batch: object) -> torch.Tensor:
        torch.manual_seed(1)
        return loss_fn(batch)

    run.loss_fn = reseeded


def _has_rerouted(baseline: Baseline, other: Trace, key: Key) -> bool:
    """Whether rounding has sent a token to another expert before `key`. What follows is then another function."""
    place = list(baseline.reference.values).index(key)
    pairs = zip(baseline.reference.choices, other.choices, strict=False)
    return any(before <= place and not ours.equal(theirs) for (before, ours), (_, theirs) in pairs)


def _results(key: Key, value: Value) -> bool:
    return key.kind == "out"


def _gradients(key: Key, value: Value) -> bool:
    return key.kind == "gradient"


def precision(subject: Subject) -> Finding | None:
    eps, wide = subject.plain.eps, subject.precision
    if eps <= torch.finfo(torch.float32).eps:
        raise CannotTell("nothing is computed in 16 bits")
    if not wide.is_wide or not math.isfinite(subject.plain.loss):
        raise CannotTell("there are no two finite results to compare")
    steady = subject.once(_not_random)
    baseline = Baseline(subject.run, (*wide.changes, *steady), eps / 4)  # which is a typical rounding error
    baseline.require_repeatable()
    narrow = subject.run(*wide.changes[:-1], *steady)
    key = baseline.first_difference(narrow, as_a_rule=True)
    if key is None or _has_rerouted(baseline, narrow, key):
        return None
    return Finding(
        baseline.owner(key),
        "In 16-bit precision the result is off by far more than rounding explains. Compute positions, angles and "
        "long sums in fp32, with autocast off.",
    )


def _compiled(run: Pass, is_opened: bool = False) -> None:
    """Hooks stay outside the graphs, which so are those of training. Once opened, the graphs hand out all edges."""
    run.is_compiled = True
    run.scope.enter_context(calls.before_compiled_code(partial(run.trace.extras.update, has_compiled=True)))
    if is_opened:  # graphs are not made anew when a module gains or loses a hook
        torch.compiler.reset()
        run.scope.callback(torch.compiler.reset)
        return
    outside = hookable(run.outermost) if is_compiled(run.outermost) else set()
    run.hooked = {name: module for name, module in run.hooked.items() if module in outside}
    if run.outermost in outside:
        run.hooked[""] = run.outermost


def compiler(subject: Subject) -> Finding | None:
    trace = subject.run(_compiled, backward=True)
    if not trace.extras:
        raise CannotTell("no compiled module was called")
    baseline = subject.as_given
    if steady := subject.once(_not_random):
        baseline = Baseline(subject.run, steady, baseline.eps, backward=True)
        trace = baseline.run(_compiled)
    baseline.require_repeatable()
    may_reroute = bool(baseline.reference.choices)
    key = baseline.first_difference(trace, _results, may_reroute) or baseline.first_difference(
        trace, _gradients, True
    )
    if key is None:
        return None
    key = (
        baseline.first_difference(baseline.run(partial(_compiled, is_opened=True)), _results, may_reroute)
        or key
    )
    return Finding(
        baseline.owner(key),
        f"{_what(key)} differs between the compiled and the eager code, by far more than rounding. Leave that "
        "module uncompiled, and try another release of torch.",
    )


def _disagreement(baseline: Baseline, other: Trace) -> Key | None:
    """Kernels of attention may fill the padding as they like, as long as the predictions agree."""
    reference = baseline.reference
    last = [key for key, value in reference.values.items() if key.kind == "out" and value.owner][-1:]
    results: dict[Key, torch.Tensor | bool] = {
        Key("scores", call=call): each.counts for call, each in enumerate(reference.predictions)
    }
    for key, rows in (results or dict.fromkeys(last, True)).items():
        if baseline.differs(key, other.values.get(key), rows, as_a_rule=True):
            first = baseline.first_difference(other, _results, as_a_rule=True) or key
            return None if _has_rerouted(baseline, other, first) else first
    if baseline.first_difference(other, lambda key, _: key in last):
        return None  # so some gradients differ by right
    return baseline.first_difference(other, _gradients, as_a_rule=True)


def _with_plain_attention(run: Pass) -> None:
    run.scope.enter_context(kernels.plain_attention(run.model))


def attention(subject: Subject) -> Finding | None:
    steady = [*subject.once(_not_random), *batches.without_first_guesses(subject)]
    baseline = Baseline(subject.run, steady, subject.plain.eps, backward=True) if steady else subject.as_given
    baseline.require_repeatable()
    trace = baseline.run(_with_plain_attention)
    is_same = str(trace.means) == str(baseline.reference.means)  # also where an overflow has made them NaN
    if is_same and "scaled_dot_product_attention" not in subject.plain.functions:
        raise CannotTell("the step uses no fused attention that can be turned off")
    key = _disagreement(baseline, trace)
    if key is None:
        return None
    return Finding(
        baseline.owner(key),
        f"{_what(key)} differs between fused and plain attention. The fused kernel may ignore a mask, a window or a "
        "cap on the logits. Train with plain attention, or with another kernel.",
    )
