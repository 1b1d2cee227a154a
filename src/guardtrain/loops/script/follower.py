"""Makes steps of the calls that a script is seen to make, and drives the engine with them.

A step begins with the first pass after an update, and is judged as its first optimizer is about to step. Optimizers
that follow with no pass in between share the verdict. The ranks talk to each other only around an update, since the
stages of a pipeline wait for each other at any other time.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from guardtrain.compat import pytorch
from guardtrain.compat.stacks import stack_of
from guardtrain.core.optimizers import identity, with_inner
from guardtrain.core.raising import holds_nan
from guardtrain.core.step import Engine
from guardtrain.loops.script.loop import ScriptLoop, precision_now
from guardtrain.loops.script.tally import Tally
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import Models, unwrapped
from guardtrain.records.event import Event

_MOST_CALLS = 1000
"""Of one pass. More are surely an evaluation with gradients left on, whose readings would fill the memory."""


def levels(optimizer: Any) -> list[Any]:
    """An optimizer and those inside it. A script may call the `step` of any."""
    stack = stack_of(optimizer)
    return [optimizer, *with_inner(stack.inner)] if stack else with_inner([optimizer])


def _reraise(error: Exception) -> None:
    raise error


class Follower:
    def __init__(
        self,
        engine: Engine,
        loop: ScriptLoop,
        counted: Callable[[], None] = lambda: None,
        failed: Callable[[Exception], None] = _reraise,
        faults: Sequence[Any] = (),
    ) -> None:
        """`counted` is called once for each step. `failed` gets what the engine raises around an update."""
        self._engine, self._loop, self._counted, self._failed = engine, loop, counted, failed
        self._faults = faults
        self.shield = engine.recorder.shield("Following the script")
        self.tally = Tally(loop, engine.state)
        loop.clear, loop.remeasure = self._zero_gradients, self._remeasure
        self._model: object = None
        self._modules: set[nn.Module] = set()
        self._is_open = False
        """Whether a step has begun, and has not been judged."""
        self._calls = self._backwards = 0
        """The calls since the last backward, and the backwards of this step."""
        self._saw_call = True
        self._mode: bool | None = None
        """Whether the model was in training mode at the last update. A call in the other mode is an evaluation."""
        self._stepped: list[int] = []
        """The optimizers that have come to this step's update, each by its `identity`."""
        self._together: dict[int, list[int]] = {}
        """For each optimizer that has been a step's first, all that have stepped in such a step."""
        self._judged: list[int] = []
        self._has_stopped = False
        self._passes, self._most_passes, self._enough_passes = 0, 0, math.inf
        """The calls since the last update, the most in any step, and how many suggest that steps are being dropped."""
        self._outdated_by: Event | None = None
        """A rollback that has come since this step's forward pass, in another optimizer's step."""

    # As a listener, under a trainer that has started the engine itself

    @property
    def follower(self) -> "Follower":
        return self

    def follower_of_pass(self, module: nn.Module | None) -> "Follower":
        return self

    def follower_of_update(self, optimizer: Any, has_closure: bool) -> "Follower | None":
        return self if self.knows(optimizer) else None

    def made(self, optimizer: Any) -> None:
        pass

    def knows(self, optimizer: Any) -> bool:
        return self._outer(optimizer) is not None

    def _outer(self, optimizer: Any) -> Any:
        """The loop's optimizer that is or holds this one."""
        wanted, known = identity(optimizer), self._loop.optimizers()
        same = (each for each in known if identity(each) == wanted)
        return next(same, None) or next(
            (each for each in known if wanted in map(identity, levels(each))), None
        )

    # The passes

    @property
    def awaits_backward(self) -> bool:
        return self._is_open and self._calls > 0

    @property
    def has_gradients(self) -> bool:
        return self._is_open and self._backwards > 0

    def begin_step(self, saw_call: bool = False) -> None:
        if self._is_open:
            return
        engine = self._engine
        if engine.is_in_step:  # an optimizer that was expected has not stepped
            engine.recorder.finish_step(engine.step)
        # If the forward pass has run out of sight, the buffers from before it are those that `updated` has saved.
        engine.begin_step(saves_buffers=saw_call or self._saw_call)
        self._is_open, self._calls, self._backwards, self._saw_call = True, 0, 0, False
        self.tally.begin_step()

    def begin_call(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """Whether this is a training pass of the model or of a part of it. If so, `end_scope` follows."""
        if self._passes >= self._enough_passes and module in self._modules:
            self._look_without_update()
        with self.shield:
            loop, passes = self._loop, self._engine.passes
            if self._model is not self._engine.state.model:
                self._model, self._modules = self._engine.state.model, set(loop.outermost.modules())
            if module not in self._modules or self._mode not in (None, _mode_of(loop.model)):
                return False
            self.begin_step(saw_call=True)
            self._calls, self._passes, self._saw_call = self._calls + 1, self._passes + 1, True
            if self._calls == 1:
                for fault in self._faults:
                    fault.before_pass((args, kwargs))
                loop.called, loop.precision = module, precision_now(loop.device) or "32-true"
                passes.begin_pass(({"args": args, "kwargs": kwargs},), "first call")
            elif self._calls <= _MOST_CALLS:
                passes.begin_pass((None,), "later call")
            passes.is_repeatable &= self._calls == 1 and unwrapped(module) is loop.model
            return True
        return False

    def _look_without_update(self) -> None:
        """A script that drops each step with a NaN loss never updates bad weights, and so would keep them for ever."""
        engine, self._enough_passes = self._engine, 2 * self._passes
        with self._guarding():
            if shards.world_size() == 1 and self._has_bad_weights():
                engine.abandon_step()
                engine.check_state()
                self._zero_gradients(list(map(identity, self._loop.optimizers())))
                self._is_open = False
                self._counted()

    def last_look(self) -> None:
        """At the end, when the ranks cannot talk any more."""
        engine = self._engine
        with self.shield:
            if self._has_bad_weights():
                message = "The run has ended with NaN in its weights. Check what writes to them after the last update."
                engine.run.health.open("nonfinite", message, None, is_harm=True)
            elif shards.world_size() == 1 and engine.state.is_up_to_date():
                engine.last_state = engine.passes.measure_state(with_optimizer=False)

    def _has_bad_weights(self) -> bool:
        return holds_nan([part.tensor for part in self._engine.state.parts("weights")])

    def end_scope(self) -> None:
        self._engine.passes.end_pass()

    @contextmanager
    def backward(self, *terms: Tensor) -> Iterator[None]:
        engine, passes = self._engine, self._engine.passes
        with self.shield:
            self.begin_step()
            if not self._calls:  # it is compiled, or a pipeline has run it earlier
                passes.begin_pass((None,), "first call")
                passes.is_repeatable = False
            passes.begin_pass((None,), "backward")
            rollback, node = engine.handler.last_rollback
            is_recent = rollback and engine.step <= rollback.step + len(self._loop.optimizers())
            if is_recent and pytorch.reaches_before(terms, node):
                self._outdated_by = rollback
            for term in terms:
                passes.show_loss(term)
                self.tally.add_loss(term)
        try:
            yield
        finally:
            self.end_scope()
            self._calls, self._backwards = 0, self._backwards + 1
        for fault in self._faults:
            fault.after_backward()
        with self.shield:
            self.tally.after_backward()

    def gradients_cleared(self, owner: Any) -> None:
        """The script has dropped the passes so far, as when it skips a step itself."""
        is_ours = unwrapped(owner) is self._loop.model if isinstance(owner, nn.Module) else self.knows(owner)
        if self.has_gradients and is_ours:
            self.tally.clear()
            self._backwards, self._is_open = 0, self._calls > 0
            self._engine.passes.is_repeatable = False

    def scaled_by(self, scaler: GradScaler) -> None:
        if scaler.is_enabled():
            self._loop.scaler = scaler

    def unscaled(self, optimizer: Any) -> None:
        if outer := self._outer(optimizer):
            self.tally.unscaled.add(identity(outer))

    # The update

    def may_update(self, optimizer: Any) -> bool:
        mine = identity(self._outer(optimizer))
        if self._is_open:
            with self._guarding():
                self._judge(mine)
        elif not self._stepped or mine in self._stepped:
            # It has had no pass, as when a checkpoint makes its empty state.
            self._stepped = []
            return True
        else:
            self._stepped.append(mine)
            together = self._together[self._stepped[0]]
            if mine not in together:
                together.append(mine)
        if self._has_stopped or not self._engine.is_left_out:
            return True
        self._zero_gradients([mine])
        return False

    def _judge(self, first: int) -> None:
        """Only the gradients that are about to be applied count. Another model may hold those of a skipped step."""
        engine, loop, is_new = self._engine, self._loop, first not in self._together
        if self._judged and first not in self._judged:  # its loss is its own, as for each half of a GAN
            engine.guards.each(lambda guard: guard.adapt())
        # The first time, any optimizer that has not stepped yet may follow in this step.
        seen = {each for together in self._together.values() for each in together}
        unseen = [each for each in map(identity, loop.optimizers()) if each not in seen and each != first]
        self._judged = [*self._together.setdefault(first, [first]), *(unseen if is_new else [])]
        self._is_open, self._stepped, self._mode = False, [first], _mode_of(loop.model)

        self._most_passes = max(self._most_passes, self._passes)
        self._passes, self._enough_passes = 0, self._most_passes or math.inf

        engine.state.follow()
        engine.passes.is_repeatable &= not engine.state.has_stages
        engine.state.gradient_norms = self.tally.norms(self._judged)
        engine.passes.add_loss(self.tally.loss())
        result = engine.before_update()
        self._judged = self._together[first] if result.ok else self._judged
        if result.ok and self._outdated_by:
            message = "Its forward pass ran before the rollback, on the weights that were given up."
            engine.veto(Event(step=engine.step, kind=self._outdated_by.kind, action="skip", message=message))
        self._outdated_by = None
        self._counted()
        if engine.is_left_out:
            engine.leave_out()

    def updated(self, optimizer: Any) -> None:
        engine, outer = self._engine, self._outer(optimizer)
        if self._has_stopped or self._is_open or not self._stepped:
            return
        with self._guarding():
            # The engine's own hook is left out of a compiled update, and others may write to the weights after it.
            is_last_writer = identity(outer) == identity(optimizer) and pytorch.count_step_hooks(outer) == 1
            if not (is_last_writer and engine.is_done):
                engine.on_update(outer)
            if engine.is_in_step and engine.is_done:
                engine.end_step()
                if not self._saw_call:
                    engine.state.buffers.save()

    @contextmanager
    def _guarding(self) -> Iterator[None]:
        try:
            with torch.autocast(self._loop.device.type, enabled=False):
                yield
        except Exception as error:
            self._failed(error)
            self._has_stopped = True

    def _remeasure(self) -> None:
        self._engine.state.gradient_norms = self.tally.norms(self._judged, as_applied=True)

    def _zero_gradients(self, optimizers: list[int] | None = None) -> None:
        """In place, since the script goes on with its step and may expect to find them."""
        self._engine.state.zero_gradients(self.tally.weights_of(optimizers or self._judged))


def _mode_of(model: nn.Module) -> bool:
    return any(each.training for each in model.children()) if isinstance(model, Models) else model.training
