"""Warns of slow trouble before it breaks a run. It looks at one step in `every_n_steps`."""

import math
import statistics
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from guardtrain.core.guard import Guard, options
from guardtrain.core.loop import Pass
from guardtrain.core.measurement import Measurement
from guardtrain.guards.attention import AttentionLogits
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import Hook
from guardtrain.numerics.norms import floats, is_dense, norms, sample
from guardtrain.records.event import Event, Phase

_UPDATES = 8
"""How many sampled updates show their usual size."""
_WORK = "Sampling drift"

_Warning = tuple[str, Phase, str | None, str]  # topic, phase, where, message


@dataclass
class _Memory:
    warned: list[str] = field(default_factory=list)
    first_logit: float | None = None
    updates: list[list[float]] = field(default_factory=list)
    """The size of each of the last sampled updates, and the norm of its gradient."""


@options
class DriftGuard(Guard):
    """Warns of trouble that builds up slowly, before it breaks the run.

    It samples one step now and then, and looks for growing attention logits, huge or lost updates, outputs near
    the limits of their dtype, and data-parallel replicas whose weights differ. Each of these is logged once, as
    an event of the kind `drift`. It never changes the run.

    Example:
        drift = guardtrain.DriftGuard(every_n_steps=5, attention_logit=50)
        L.Trainer(max_steps=10, callbacks=guardtrain.default_guards(drift)).fit(model, loader)

    Args:
        every_n_steps: How often it takes a sample.
        attention_logit: Warn of an attention logit above this, if it is also twice that of the first sample.
        lost_updates: Warn when rounding erases this share of the updates to 16-bit weights.
        update_growth: Warn of an update this many times the usual size, unless its gradient is as unusual.
        range_share: Warn of a block's output above this share of its dtype's largest value.
        max_elements: Warn of a block's output with this many elements, at which kernels with 32-bit indices
            go wrong.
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
        yield

    def watching(self, current: Pass) -> AbstractContextManager[None]:
        is_due = current.is_first_forward and self.run.step() % self.every_n_steps == 0
        return self._sampling() if is_due else nullcontext()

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
        if measurement.step % self.every_n_steps:
            return
        if not has_failed:
            self._check_replicas(measurement.step)
            self._report(measurement.step, lambda: [*self._check_logits(), *self._check_outputs()])
            self._sampled = measurement
            with self.run.shield(_WORK):
                self._sample_weights()
        self._logits, self._outputs = AttentionLogits(self.run.shield), []

    def _sample_weights(self) -> None:
        for name, weight in self.run.model.parameters.items():
            if (grad := weight.grad) is not None and is_dense(grad) and weight.is_floating_point():
                self._before[name] = _sample(weight).clone()
                if weight.element_size() == 2:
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
        self._report(sampled.step, lambda: [*of_size, *self._check_lost(changes, narrow)])

    def _check_size(
        self, everyone: list[tuple[dict[str, float], int]], sampled: Measurement
    ) -> Iterator[_Warning]:
        """An optimizer's update can run away before the loss or the gradient shows it.

        `everyone` has, for each rank, the norms of its sampled changes and the number of their elements.
        """
        sizes = [(size, name) for each, _ in everyone for name, size in each.items()]
        size = math.hypot(*(size for size, _ in sizes)) / math.sqrt(sum(count for _, count in everyone) or 1)
        if not 0 < size < math.inf:  # it was left out, or is for the detectors
            return
        self.run.log({"drift/update_size": size})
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
            yield "update size", "optimizer", worst, (
                f"The update moved the weights by {size:.2g} on average, {size / usual:.0f} times the usual, and "
                f"most in {worst}. The loss may follow. Check the learning rate's schedule and the optimizer's state."
            )  # fmt: skip

    def _check_lost(self, changes: dict[str, Tensor], narrow: dict[str, Tensor]) -> Iterator[_Warning]:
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
            yield "updates", "optimizer", worst, message

    def _check_logits(self) -> Iterator[_Warning]:
        if (largest := self._logits.largest()) is None:
            return
        logit, block = largest
        self.run.log({"drift/attention_logit": logit})
        first = self.memory.first_logit = (
            logit if self.memory.first_logit is None else self.memory.first_logit
        )
        if logit > max(self.attention_logit, 2 * first):
            yield "logits", "forward", block, (
                f"Attention logits in {block or 'the model'} have grown from {first:.3g} to {logit:.3g}. "
                "Runs diverge this way. Lower the learning rate, or add QK norm."
            )  # fmt: skip

    def _check_outputs(self) -> Iterator[_Warning]:
        for name, dtype, count, largest in self._outputs:
            if self.range_share * torch.finfo(dtype).max < (value := largest.item()) < torch.inf:
                limit = f"{str(dtype)[6:]} ends at {torch.finfo(dtype).max:.5g}"
                yield "range", "forward", name, f"The output of {name} reaches {value:.5g}, and {limit}."
            if count >= self.max_elements:
                yield "size", "forward", name, (
                    f"The output of {name} has {count:,} elements, and kernels with 32-bit indices fail "
                    "silently at such sizes. Use a smaller micro-batch, or compute it in chunks."
                )  # fmt: skip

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
        message = (
            "Data-parallel replicas of {} no longer agree. Something changes it, or its gradient, differently on "
            "each rank."
        )
        self._report(
            step, lambda: [("replicas", "optimizer", name, message.format(name)) for name in differing[:1]]
        )

    def _report(self, step: int, find: Callable[[], list[_Warning]]) -> None:
        """`find` gives this rank's warnings."""
        by_rank = self.run.gather(_WORK, find)
        for topic, phase, where, message in (warning for each in by_rank.values() for warning in each):
            if topic not in self.memory.warned:
                self.memory.warned.append(topic)
                ranks = [rank for rank, each in by_rank.items() if any(w[0] == topic for w in each)]
                self.run.report(
                    Event(
                        step=step,
                        kind="drift",
                        phase=phase,
                        where=where,
                        ranks=ranks,
                        message=message,
                        details={"topic": topic},
                    )
                )


def _sample(tensor: Tensor) -> Tensor:
    return sample(shards.local(tensor))
