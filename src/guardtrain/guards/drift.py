"""Warns of slow trouble before it breaks a run. It looks at one step in `every_n_steps`."""

import math
import statistics
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from guardtrain.core.findings import Incident
from guardtrain.core.guard import Guard, options
from guardtrain.core.health import LOGITS
from guardtrain.core.loop import Pass
from guardtrain.core.measurement import Measurement
from guardtrain.core.optimizers import held_by, is_foreign
from guardtrain.guards.attention import AttentionLogits
from guardtrain.guards.regression import growth
from guardtrain.guards.statistics import Jump, Variances
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import Hook
from guardtrain.numerics.norms import floats, is_dense, norms, sample
from guardtrain.records.event import Event
from guardtrain.records.mistake import Mistake

_UPDATES = 8
"""How many sampled updates show their usual size."""
_SOONEST, _GROWTH = 5, 1.5
"""Logits cannot run away unless weights grow. So they are sampled this soon again if a norm has grown this much."""
_WORK, _LOGIT, _VARIANCE = "Sampling drift", "drift/attention_logit", "drift/variance_growth"
LOST_UPDATES, _REPLICAS, _STATISTICS = "lost updates", "replicas differ", "spoiled statistics"
"""Its open findings, beside `LOGITS`."""

_warning = partial(Mistake, kind="drift")


@dataclass
class _Memory:
    warned: list[str] = field(default_factory=list)
    first_logit: float | None = None
    updates: list[list[float]] = field(default_factory=list)
    """The size of each of the last sampled updates, and the norm of its gradient."""
    calm_at: int = 0
    """The last step whose logits were seen to be in order."""
    runaway_at: int | None = None
    lost: int = 0
    """By how many the samples that lost their updates outnumber the others."""
    jump: Jump | None = None

    def __post_init__(self) -> None:
        if isinstance(self.jump, dict):
            self.jump = Jump(**self.jump)


@options
class DriftGuard(Guard):
    """Warns of trouble that builds up slowly, before it breaks the run.

    It samples one step now and then, and looks for growing attention logits, huge or lost updates, outputs near
    the limits of their dtype, and data-parallel replicas whose weights differ. It also sees running statistics
    that one batch has spoiled. Each of these is logged once, as an event of the kind `drift`. The run is `suspect`
    while it has runaway logits, lost updates, replicas that differ or spoiled statistics. It never changes the run.

    Example:
        drift = guardtrain.DriftGuard(every_n_steps=5, attention_logit=50)
        L.Trainer(max_steps=10, callbacks=guardtrain.default_guards(drift)).fit(model, loader)

    Args:
        every_n_steps: How often it takes a sample. While the weights grow fast, it samples the logits sooner.
        attention_logit: Warn of an attention logit above this, if it is also twice that of the first sample.
        lost_updates: Warn when rounding erases this share of the updates to 16-bit weights.
        update_growth: Warn of an update this many times the usual size, unless its gradient is as unusual.
        range_share: Warn of a block's output above this share of its dtype's largest value.
        max_elements: Warn of a block's output with this many elements, at which kernels with 32-bit indices
            go wrong.

    Limits:
        - Lost updates are looked for only under torch's own optimizers, since others may keep what rounding erases.
    """

    every_n_steps: PositiveInt = 50
    attention_logit: PositiveFloat = 100.0
    lost_updates: PositiveFloat = 0.5
    update_growth: PositiveFloat = 10.0
    range_share: PositiveFloat = 0.25
    max_elements: PositiveInt = 2**31

    def __post_init__(self) -> None:
        self.memory = _Memory()

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._logits = AttentionLogits(self.run.shield)
        self._outputs: list[tuple[str, torch.dtype, int, Tensor]] = []
        self._before: dict[str, Tensor] = {}
        """A sample of each weight before a sampled update."""
        self._had_gradient: dict[str, Tensor] = {}
        """For the 16-bit weights, which elements of that sample had a gradient."""
        self._sampled: Measurement | None = None
        self._is_first, self._wants_logits = True, False
        self._norms: dict[str, float] = {}
        """Of the weights, when the logits were last sampled."""
        self._start, self._agreed_at = self.run.step(), -1
        self._variances: Variances | None = None
        """None unless some rank has running statistics."""
        yield

    def _is_due(self, step: int) -> bool:
        return step % self.every_n_steps == 0

    def watching(self, current: Pass) -> AbstractContextManager[None]:
        if current.is_first_forward and (self._is_first or self._is_due(self.run.step())):
            return self._sampling()
        is_wanted = current.is_first_forward and self._wants_logits
        return self._logits.sampling(self.run.model) if is_wanted else nullcontext()

    def signals(self, pl_module: Any) -> Mapping[str, Tensor | float]:
        """These travel with the step's own look, and so cost no wait."""
        signals = {_LOGIT: self._logits.peek(self.run.device)} if self._wants_logits else {}
        return signals | ({_VARIANCE: self._variances.growth()} if self._variances else {})

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        model, shielded = self.run.model, partial(self.run.shield.wrap, "A hook that samples drift")
        allowed = model.hookable()
        with ExitStack() as stack:
            for name, block in model.blocks.items():
                if block in allowed:
                    stack.enter_context(
                        block.register_forward_hook(Hook(shielded(partial(self._leave, name))))
                    )
            stack.enter_context(self._logits.sampling(model))
            yield

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        for tensor in floats(output)[:1]:
            part = shards.local(tensor).detach()
            if part.numel():
                # Masks hold the lowest value by design.
                largest = part.where(part > torch.finfo(part.dtype).min, 0).abs().amax()
                self._outputs.append((name, part.dtype, part.numel(), largest))

    def after_passes(self, measurement: Measurement, has_failed: bool) -> None:
        step, is_due = measurement.step, self._is_due(measurement.step)
        if not (is_due or self._is_first or self._wants_logits):
            if self._norms and (step + 1) % _SOONEST == 0:
                self._wants_logits = growth(self._norms, self.run.trained_norms(measurement)).factor > _GROWTH
            return
        if not has_failed:
            self._check_logits(measurement, is_regular=is_due or self._is_first)
            if is_due or self._is_first:
                self._check_replicas(step)
                self._report(step, lambda: list(self._check_outputs()))
            if self._is_first:
                variances = Variances(self.run, self.memory.jump)
                if any(self.run.gather(_WORK, lambda: bool(variances.live())).values()):
                    self._variances = variances
                    variances.growth()
            if is_due:
                self._sampled = measurement
                with self.run.shield(_WORK):
                    self._sample_weights()
            self._is_first = self._wants_logits = False
        self._logits, self._outputs = AttentionLogits(self.run.shield), []

    def explain(self, incident: Incident) -> Incident:
        if LOGITS not in self.run.health.findings or incident.cause in ("batch", "transient"):
            return incident
        return incident.noting(f"Attention logits had run away by step {self.memory.runaway_at}.")

    def _sample_weights(self) -> None:
        # A weight that stands still has lost its update only under torch's own optimizers. Others may collect small
        # updates in a wider copy, and a weight that no optimizer holds has had none to lose.
        can_lose = set(map(id, held_by(each for each in self.run.optimizers if not is_foreign(each))))
        for name, weight in self.run.model.parameters.items():
            if (grad := weight.grad) is not None and is_dense(grad) and weight.is_floating_point():
                self._before[name] = _sample(weight).clone()
                if weight.element_size() == 2 and id(weight) in can_lose:
                    self._had_gradient[name] = _sample(grad) != 0

    def after_step(self, measurement: Measurement) -> None:
        sampled, self._sampled = self._sampled, None
        if sampled is None:
            return
        before, had_gradient, parameters = self._before, self._had_gradient, self.run.model.parameters
        self._before, self._had_gradient = {}, {}
        changes: dict[str, Tensor] = {}

        def measure() -> tuple[dict[str, float], int]:
            for name, old in before.items():
                if name in parameters and (new := _sample(parameters[name])).shape == old.shape:
                    changes[name] = new - old.to(new.device)
            sizes = norms(list(changes.values()), self.run.device).tolist()
            return dict(zip(changes, sizes, strict=True)), sum(map(Tensor.numel, changes.values()))

        of_size = list(self._check_size(list(self.run.gather(_WORK, measure).values()), sampled))
        narrow = {name: wanted for name, wanted in had_gradient.items() if name in changes}
        found = self._report(sampled.step, lambda: [*of_size, *self._check_lost(changes, narrow)])
        # A schedule begins and ends with rates at which updates may well be lost.
        lost = self.memory.lost + (1 if "updates" in found else -1)
        self.memory.lost = max(-_UPDATES, min(lost, _UPDATES))
        if self.memory.lost <= 0:
            self.run.health.close(LOST_UPDATES)
        elif "updates" in found:
            self.run.health.open(LOST_UPDATES, found["updates"].message, sampled.step)

    def accept(self, measurement: Measurement) -> None:
        if self._variances:
            factor = measurement.signals.get(_VARIANCE, 0.0)
            self.memory.jump = self._variances.accept(measurement.step, factor, self.memory.jump)
            self._check_statistics(measurement.step, is_last=False)

    def at_end(self, state: Measurement | None) -> None:
        self._check_statistics(self.run.step(), is_last=True)

    def rolled_back(self, step: int) -> None:
        self._wants_logits = bool(self._norms)
        if self.memory.jump and self.memory.jump.step >= step:
            self.memory.jump = None
        self._variances = self._variances and Variances(self.run, self.memory.jump)

    def _check_statistics(self, step: int, is_last: bool) -> None:
        if (jump := self.memory.jump) is None:
            self.run.health.close(_STATISTICS)
        elif jump.has_spoiled(is_last):
            message = (
                f"The batch of step {jump.step} has left {jump.where} {jump.factor:,.0f} times too large, which harms "
                "the model in eval mode. Look for an outlier in that batch, and train on until it is back."
            )
            self.run.health.open(_STATISTICS, message, jump.step + 1)
            self._say(_warning("statistics", "forward", jump.where, message).event(step))

    def _check_size(
        self, everyone: list[tuple[dict[str, float], int]], sampled: Measurement
    ) -> Iterator[Mistake]:
        """An optimizer's update can run away before the loss or the gradient shows it.

        `everyone` has, for each rank, the norms of its sampled changes and the number of their elements.
        """
        sizes = [(size, name) for each, _ in everyone for name, size in each.items()]
        size = math.hypot(*(size for size, _ in sizes)) / math.sqrt(sum(count for _, count in everyone) or 1)
        if not 0 < size < math.inf:  # it was left out, or is for the detectors
            return
        self.run.log({"drift/update_size": size}, is_rare=self.every_n_steps > 1)
        earlier, self.memory.updates = (
            self.memory.updates,
            [*self.memory.updates[1 - _UPDATES :], [size, sampled.grad_norm]],
        )
        if len(earlier) < 2:
            return
        usual, usual_gradient = map(statistics.median_high, zip(*earlier, strict=True))
        usual = max(usual, earlier[-1][0])  # a warm-up makes each larger than the last
        # Twice a rise that the gradient accounts for is no news either.
        if size > usual * max(self.update_growth, 2 * sampled.grad_norm / (usual_gradient or math.ulp(0))):
            worst = max(sizes)[1]
            message = (
                f"The update moved the weights by {size:.2g} on average, {size / usual:.0f} times the usual, and "
                f"most in {worst}. The loss may follow. Check the learning rate's schedule and the optimizer's state."
            )
            yield _warning("update size", "optimizer", worst, message)

    def _check_lost(self, changes: dict[str, Tensor], narrow: dict[str, Tensor]) -> Iterator[Mistake]:
        """`narrow` has the 16-bit weights, each with the elements that had a gradient."""
        if not narrow:
            return
        lost = {name: int(((changes[name] == 0) & wanted).sum()) for name, wanted in narrow.items()}
        wanted = sum(int(wanted.sum()) for wanted in narrow.values())
        share, worst = sum(lost.values()) / max(wanted, 1), max(lost, key=lost.__getitem__)
        message = (
            f"Rounding to {str(changes[worst].dtype)[6:]} erased {share:.0%} of the sampled updates, "
            f"most in {worst}. Keep the weights in fp32, with mixed precision."
        )
        # When nothing moves at all, the update was left out or the learning rate is still zero.
        if self.lost_updates < share and (share < 1 or self.run.step() > 1):
            yield _warning("updates", "optimizer", worst, message)

    def _check_logits(self, measurement: Measurement, is_regular: bool) -> None:
        run, memory, step = self.run, self.memory, measurement.step
        mean = measurement.signals.get(_LOGIT, math.inf)
        is_calm = not is_regular and 0 < mean < self.attention_logit
        largest = (mean, None) if is_calm else self._logits.of_all_ranks(run)
        if largest is None:
            return
        logit, block = largest
        run.log({_LOGIT: logit}, is_rare=self.every_n_steps > 1)
        self._norms = run.trained_norms(measurement)
        first = memory.first_logit = logit if memory.first_logit is None else memory.first_logit
        if logit <= (limit := max(self.attention_logit, 2 * first)):
            memory.calm_at, memory.runaway_at = step, None
            run.health.close(LOGITS)
            return
        memory.runaway_at = step if memory.runaway_at is None else memory.runaway_at
        message = (
            f"Attention logits have grown from {first:.3g} to {logit:,.0f} in {block or 'the model'}, and were past "
            f"{limit:,.0f} by step {memory.runaway_at}. Lower the learning rate, or add QK norm."
        )
        run.health.open(LOGITS, message, memory.calm_at + 1)
        self._say(_warning("logits", "forward", block, message).event(step))

    def _check_outputs(self) -> Iterator[Mistake]:
        for name, dtype, count, largest in self._outputs:
            if self.range_share * torch.finfo(dtype).max < (value := largest.item()) < torch.inf:
                limit = f"{str(dtype)[6:]} ends at {torch.finfo(dtype).max:.5g}"
                yield _warning(
                    "range", "forward", name, f"The output of {name} reaches {value:.5g}, and {limit}."
                )
            if count >= self.max_elements:
                message = (
                    f"The output of {name} has {count:,} elements, and kernels with 32-bit indices fail "
                    "silently at such sizes. Use a smaller micro-batch, or compute it in chunks."
                )
                yield _warning("size", "forward", name, message)

    def _check_replicas(self, step: int) -> None:
        run = self.run
        copied = [name for name, weight in run.state.weights.items() if weight.copies > 1]
        if not copied:
            return

        def checksums() -> dict[tuple[Any, ...], tuple[float, float]]:
            """By the name and the number of each part."""
            weights = {name: run.model.parameters[name] for name in copied if name in run.model.parameters}
            parts = [shards.local(weight).detach() for weight in weights.values()]
            return {
                (name, run.state.weights[name].parts[shards.rank()]): (norm, part.sum().item())
                for name, part, norm in zip(weights, parts, norms(parts, run.device).tolist(), strict=True)
                if math.isfinite(norm)
            }

        by_rank = run.gather(_WORK, checksums)
        first = ChainMap(*by_rank.values())
        differing = [key[0] for key, sums in by_rank.get(shards.rank(), {}).items() if sums != first[key]]
        if self._is_first and self._start == 0:
            how = "began apart, before the first update. Build the model from one seed, or broadcast its weights."
        else:
            how = "differ after the resume" if self._is_first else "no longer agree"
            how += ". Look for what changes it, or its gradient, differently on each rank."
        found = self._report(
            step,
            lambda: [
                _warning("replicas", "optimizer", name, f"Data-parallel replicas of {name} {how}")
                for name in differing[:1]
            ],
        )
        if not found:
            self._agreed_at = step
            run.health.close(_REPLICAS)
        elif _REPLICAS not in run.health.findings:
            run.health.open(_REPLICAS, found["replicas"].message, self._agreed_at + 1)

    def _report(self, step: int, find: Callable[[], Sequence[Mistake]]) -> dict[str, Mistake]:
        """`find` gives this rank's warnings. Returns those of all ranks, by topic."""
        by_rank, found = self.run.gather(_WORK, find), dict[str, Mistake]()
        for warning in (warning for each in by_rank.values() for warning in each):
            found.setdefault(warning.topic, warning)
        for topic, warning in found.items():
            ranks = [rank for rank, each in by_rank.items() if any(other.topic == topic for other in each)]
            self._say(warning.event(step, ranks))
        return found

    def _say(self, event: Event) -> None:
        if event.details["topic"] not in self.memory.warned:
            self.memory.warned.append(event.details["topic"])
            self.run.report(event)


def _sample(tensor: Tensor) -> Tensor:
    return sample(shards.local(tensor))
