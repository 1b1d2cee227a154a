"""The step under audit. A check runs it as often as it likes, each time from the same state, and compares the traces.

The checks run on the first rank alone. The others run each pass that it asks for, on their own batches. So no
check holds a collective, and none can take another way on another rank.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import set_checkpoint_early_stop

from guardtrain.auditing import changes
from guardtrain.auditing.backup import Backup
from guardtrain.auditing.baseline import Baseline
from guardtrain.auditing.changes import Arithmetic, Change, Pass
from guardtrain.auditing.trace import Key, Trace, Tracer
from guardtrain.compat import pytorch
from guardtrain.compat.patching import replaced
from guardtrain.core import ranks
from guardtrain.errors import InputError, cause_of
from guardtrain.numerics import rng, shards
from guardtrain.numerics.blocks import named_modules, unwrapped, weights_of
from guardtrain.numerics.graphs import nodes_of
from guardtrain.numerics.norms import is_dense, norms
from guardtrain.numerics.trees import copy_tensors, tensors_in
from guardtrain.records.audit import CannotTell

T = TypeVar("T")
JITTER = partial(changes.moved, size=0.1, seed="jitter")
"""At their first values, weights of zero hide leaks and put inputs exactly on kinks."""
_LEAST_BUDGET = 2**30
_WIDE_ROUNDINGS = 8
"""Wide passes can afford to allow for this many rounding errors, so that even one number can be compared."""


class Request(NamedTuple):
    changes: Sequence[Change]
    backward: bool
    batch: int


class Subject:
    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any], Tensor],
        batches: Sequence[Any],
        budget: float | None = None,
    ) -> None:
        self._outermost, self.model, self._loss_fn, self.batches = model, unwrapped(model), loss_fn, batches
        shards.reshard(self.model)
        self.weights = {name: w for name, w in weights_of(self.model).items() if w.requires_grad}
        if not self.weights or any(map(nn.parameter.is_lazy, self.weights.values())):
            raise InputError(
                "The audit needs a model with trainable weights that have their values. Check requires_grad, and "
                "call a model with lazy layers once before."
            )
        is_flat = any(isinstance(module, FullyShardedDataParallel) for module in model.modules())
        if is_flat or any(hasattr(weight, "ds_tensor") for weight in self.weights.values()):
            raise InputError(
                "The audit cannot run a model under FSDP1 or ZeRO 3. Audit it with FSDP2, DDP or neither."
            )
        self.device = shards.device_of(self.model, ())
        shards.gather_on(self.device)
        self.notes: list[str] = []
        self.passes = 0
        self._memory: dict[str, Any] = {}
        self._results: dict[Hashable, Any] = {}
        self._budget, self._backup = budget, Backup(self.model, self.device)
        self.is_sharded = changes.is_sharded(self.model)

    # Running

    def on_all_ranks(self, experiment: Callable[[], Any]) -> Any:
        """The first rank runs `experiment` while the others follow, and all get its result or its error."""
        if shards.rank() == 0:
            try:
                outcome = experiment()
            except ranks.OutOfStep:
                raise
            except Exception as error:
                shards.gather(error if isinstance(error, InputError) else RuntimeError(cause_of(error)))
                raise
            return shards.gather([outcome])[0][0]
        while isinstance(message := shards.gather(None)[0], Request):
            try:
                self._run_together(message)
            except ranks.OutOfStep:
                raise
            except Exception:  # the first rank has heard of it
                continue
        if isinstance(message, Exception):
            raise message
        return message[0]  # type: ignore[index]

    def run(self, *changes: Change, backward: bool = False, batch: int = 0) -> Trace:
        request = Request(changes, backward, batch)
        shards.gather(request)
        self.passes += 1
        return self._run_together(request)

    def _run_together(self, request: Request) -> Trace:
        trace, collectives = Trace(), pytorch.collectives_so_far()
        try:
            self._run(request, trace)
        except Exception as error:
            if self.is_sharded or pytorch.collectives_so_far() != collectives:
                ranks.confirm_failure("A pass of the audit", error)
            shards.gather(cause_of(error))
            raise
        finally:
            self._backup.restore()
        trace.has_collectives = pytorch.collectives_so_far() != collectives
        everyone: list[Any] = shards.gather(trace.means)
        for rank, means in enumerate(everyone):
            if isinstance(means, str):
                raise CannotTell(f"it raised {means} on rank {rank}")
        keys = dict.fromkeys(key for means in everyone for key in means)
        trace.means = {key: sum(means.get(key, 0.0) for means in everyone) / len(everyone) for key in keys}
        return trace

    def _run(self, request: Request, trace: Trace) -> None:
        with ExitStack() as scope:
            run = self._set_up(request, trace, scope)
            weights, before = run.weights, rng.capture(self.device)

            def take_gradient(name: str, weight: Tensor) -> None:
                """At once, so that a pass never holds all of them."""
                if weight.grad is not None:
                    with pytorch.without_any_modes():
                        for listener in (trace.add_gradient, *run.on_gradient):
                            listener(name, weight.grad)
                    weight.grad = None

            for name, weight in weights.items():
                if weight is not self.weights.get(name):
                    scope.enter_context(
                        weight.register_post_accumulate_grad_hook(partial(take_gradient, name))
                    )
            with ExitStack() as forward:
                for context in run.around_forward:
                    forward.enter_context(context)
                loss = run.loss_fn(run.batch)
            run.tracer.catch_up()
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
                raise InputError("loss_fn must return the loss as a tensor with one element and a gradient.")
            trace.add(Key("loss"), None, loss)
            trace.means["loss"] = shards.full(loss).item()
            trace.is_random = rng.has_moved(before, self.device)

            if request.backward:
                leaves = {node.variable for node in nodes_of(loss) if hasattr(node, "variable")}
                for leaf in leaves.difference(weights.values()):  # which are not the model's
                    scope.callback(setattr, leaf, "grad", leaf.grad)
                    leaf.grad = None
                loss.backward()
                for name, weight in reversed(weights.items()):
                    take_gradient(name, weight)

    def _set_up(self, request: Request, trace: Trace, scope: ExitStack) -> Pass:
        batch, tracer = copy_tensors(self.batches[request.batch % len(self.batches)]), Tracer(trace)
        run = Pass(
            self.model,
            self._outermost,
            named_modules(self.model),
            self._loss_fn,
            batch,
            Arithmetic(self._backup.keep),
            tracer,
            scope,
            self._memory,
        )
        for each in (run, tracer):  # changes tie them in circles, which would keep the pass's memory
            scope.callback(vars(each).clear)
        for wrapper in self._outermost.modules():
            if isinstance(wrapper, DistributedDataParallel):  # it would wait for its own weights' gradients
                scope.enter_context(replaced(wrapper, "forward", wrapper.module))
        self.model.zero_grad()
        run.replace_tensors(lambda tensor: tensor)
        with rng.forked(self.device):
            for change in request.changes:
                change(run)
        trace.inputs = [x.detach().to("cpu", copy=True) for x in tensors_in(run.batch) if is_dense(x)]

        scope.enter_context(torch.enable_grad())
        scope.enter_context(tracer.hooking(run.hooked))
        if not run.is_compiled:
            scope.enter_context(set_checkpoint_early_stop(False))
            scope.enter_context(torch.compiler.set_stance("force_eager"))
            if not self.is_sharded:  # FSDP writes to buffers of its own, and frees them
                run.arithmetic.undo = scope.enter_context(ExitStack())
            scope.enter_context(run.arithmetic)
            run.around_forward.insert(0, tracer)
        return run

    # The passes that several checks share

    @cached_property
    def plain(self) -> Trace:
        """The user's own pass, uncompiled."""
        trace = self.run(_noting_writes, backward=True)
        if not trace.crossings and not any(map(trace.has_gradient, self.weights)):
            raise InputError(
                "loss_fn does not use the model that the audit was given. Pass the one that it calls."
            )
        return trace

    @cached_property
    def as_given(self) -> Baseline:
        return Baseline(self.run, (), self.plain.eps, backward=True, reference=self.plain)

    @cached_property
    def precision(self) -> "Precision":
        """The widest dtype, and then the most samples, with which the model runs within the memory budget."""
        plain, total = self.plain, changes.samples_in(self.batches[0])
        weights = [shards.local(weight) for weight in self.model.parameters()]
        size, count = sum(w.nbytes for w in weights), sum(w.numel() for w in weights)
        gradients = sum(shards.local(weight).nbytes for weight in self.weights.values())
        activations = plain.elements * (2 if plain.eps > torch.finfo(torch.float32).eps else 4)
        budget = self._budget or max(3 * (size + gradients + activations), _LEAST_BUDGET)
        held = size * (2 if self.device.type == "cpu" else 1)  # the backup is on the host

        candidates = [] if self.is_sharded else [(torch.float64, total)]
        candidates.append((torch.float32, total))
        while candidates[-1][1] > 2:
            candidates.append((torch.float32, max(candidates[-1][1] // 2, 2)))
        for dtype, samples in candidates:
            copies = 0 if self.is_sharded or size == count * dtype.itemsize else count
            if held + dtype.itemsize * (copies + plain.elements * (samples / total if total else 1)) > budget:
                continue
            fewer: list[Change] = [partial(changes.cut, samples=samples)] if samples < total else []
            wide: tuple[Change, ...] = (*fewer, changes.without_fp8, partial(changes.widened, dtype=dtype))
            try:
                trace = self.run(*wide, JITTER, backward=True)
            except (ranks.OutOfStep, InputError):
                raise
            except Exception:  # an operation lacks that dtype, or the memory is full
                continue
            if fewer:
                self.notes.append(f"To fit the memory, the passes in fp32 took {samples} of {total} samples.")
            return Precision(wide, torch.finfo(dtype).eps, trace)
        self.notes.append(
            "The model did not run in fp32 within the memory budget, so small effects go unseen."
        )
        return Precision(
            (changes.without_fp8,), plain.eps, self.run(changes.without_fp8, JITTER, backward=True)
        )

    def once(self, function: Callable[..., T], *args: Hashable) -> T:
        """The result of `function(self, *args)`, which several checks may need."""
        if (function, *args) not in self._results:
            self._results[function, *args] = function(self, *args)
        return self._results[function, *args]

    def wide(self, *more: Change) -> Baseline:
        """For experiments that look for small effects: in the widest precision, and a little off the first weights."""
        return self.once(_wide_baseline, *more)

    def close(self) -> None:
        """Frees the backup and the traces at once. They point back here, and training may need their memory."""
        vars(self).clear()


class Precision(NamedTuple):
    changes: tuple[Change, ...]
    eps: float
    trace: Trace
    """With these changes and `JITTER`, forward and backward."""

    @property
    def is_wide(self) -> bool:
        return self.eps <= torch.finfo(torch.float32).eps


def _wide_baseline(subject: Subject, *more: Change) -> Baseline:
    if subject.plain.extras.get("writes"):
        raise CannotTell(
            "the pass writes to weights that are trained. If only the first does, call the model once"
        )
    precision = subject.precision
    eps = precision.eps * (_WIDE_ROUNDINGS if precision.is_wide else 1)
    baseline = Baseline(subject.run, (*precision.changes, JITTER, *more), eps, is_wide=precision.is_wide)
    baseline.require_repeatable()
    return baseline


def _noting_writes(run: Pass) -> None:
    """As when a layer sets its scale from the first batch. No experiment on the weights can then hold them still."""

    def state() -> object:
        weights = list(run.weights.values())
        return list(map(id, weights)), norms(weights, torch.device("cpu")).nan_to_num().tolist()

    def note() -> None:
        run.trace.extras["writes"] = state() != before

    if not changes.is_sharded(run.model):
        before = state()
        run.around_forward.append(after := ExitStack())
        after.callback(note)
