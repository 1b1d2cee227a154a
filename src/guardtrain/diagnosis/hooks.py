"""Hooks on each block that keep evidence of its output and of its gradient, in every training pass.

A transient fault is gone when the step runs again, so this is the only evidence of it. It is rarely needed, and
a healthy step should pay as little for it as can be. So nothing is read by the host until a step fails. Of a large
tensor the hook keeps norms, on the device. A small one is kept as it is, since reading it would cost more than its
memory does. `readings.py` finds the block at fault from both.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import repeat
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from guardtrain.compat import pytorch
from guardtrain.compat.pytorch import is_wrapped_by_vmap, write_count
from guardtrain.diagnosis.origin import Origin
from guardtrain.diagnosis.readings import Place, Reading, first_bad, has_bad_output, read, size_of
from guardtrain.numerics.blocks import FUSED_IN_EVAL, Hook, has_fused_path, plain_name
from guardtrain.numerics.norms import floats, is_dense
from guardtrain.numerics.shards import local
from guardtrain.shield import Shield

_BUDGET, _TINY = 2**22, 2**12
"""The outputs of a step that are kept as they are share `_BUDGET` elements. One of `_TINY` is kept in any case."""
_REVIEWED_PER_STEP = 1024
"""Reviewing a healthy step's log takes time for each item, so a longer log is reviewed less often."""

_Log = list[Any]
"""One pass: a `Place`, its tensor, that tensor's write count, the next `Place`, and so on.
It is flat, because a tuple for each entry would set off more garbage collections."""


class _BlockHook(Hook):
    """The forward hook of one block. Its quick path calls no Python, so the compiler finds nothing to trace."""

    def __init__(self, name: str, log: _Log, measure: Callable[[str, Any], None], keeps_up_to: int) -> None:
        super().__init__(partial(measure, name))
        self.keeps_up_to = keeps_up_to
        """The most elements of an output that it keeps as it is."""
        self.is_on_trial = True
        """Until a step has shown that what it keeps stays unchanged, it takes norms as well."""
        self._log = log
        self._output, gradient = Place("output", name, is_norm=False), Place("gradient", name, is_norm=False)
        self._watch_gradient = pytorch.gradient_hook(
            lambda grad: None if grad is None else log.extend((gradient, grad, write_count(grad)))
        )

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if is_compiling():
            return
        if (
            type(output) is Tensor
            and 0 < output.numel() <= self.keeps_up_to
            and (node := output.grad_fn) is not None
            and not (output.output_nr or is_wrapped_by_vmap(output))
        ):
            self._log.extend((self._output, output, write_count(output)))
            self._watch_gradient(node)
            if not self.is_on_trial:
                return
        super().__call__(output)


class ActivationHooks:
    def __init__(
        self, model: nn.Module, blocks: Mapping[str, nn.Module], shield: Shield, may_keep_tensors: bool
    ) -> None:
        """`blocks` must all be hookable. A compiled model may write over its outputs, so those are not kept."""
        self._model = model
        self._shielded = partial(shield.wrap, "A hook on a block")
        self._on_gradient = self._shielded(self._record)
        self._log: _Log = []
        self._passes: dict[int, _Log] = {}
        """This step's finished passes, by micro-batch."""
        self._healthy: dict[int, _Log] = {}
        self._healthy_steps = 0
        self._is_recording = False
        self._hooked_weights = WeakIdKeyDictionary()
        measure = self._shielded(self._measure_output)
        self._largest = _share_of(len(blocks)) if may_keep_tensors else 0
        self._by_name = {name: _BlockHook(name, self._log, measure, self._largest) for name in blocks}
        self._hooks = pytorch.ForwardHooks({blocks[name]: hook for name, hook in self._by_name.items()})
        self._may_be_fused = {block for block in blocks.values() if isinstance(block, FUSED_IN_EVAL)}

    @contextmanager
    def on_weights(self) -> Iterator[None]:
        """Also read each weight's gradient, before it is averaged with the other ranks'."""
        with ExitStack() as hooks:
            self._hook_weights(hooks, "", self._model)
            for name, module in self._model.named_modules():
                if isinstance(module, FSDPModule):
                    self._hook_gathered_weights(hooks, name, module)
            yield

    @contextmanager
    def recording(self, micro_batch: int) -> Iterator[None]:
        """Hooked anew for each pass, they come after all other hooks, and validation never meets them."""
        if self._passes:  # the last pass's graph must not outlive it
            last = next(reversed(self._passes))
            self._passes[last] = _detached(self._passes[last])
        self._log.clear()
        self._hooks.add(leave_out=filter(has_fused_path, self._may_be_fused))
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False
            self._hooks.remove()
            self._passes[micro_batch] = self._passes.pop(micro_batch, []) + self._log
            self._log.clear()

    def finish_step(self, healthy: bool) -> None:
        if healthy and self._passes:
            if self._healthy_steps % (1 + sum(map(len, self._passes.values())) // _REVIEWED_PER_STEP) == 0:
                self._review()
            self._healthy_steps += 1
        self._passes = {}

    def _review(self) -> None:
        """Keep this step to compare with, and go back to norms for each block whose tensors cannot be kept.

        One that was changed in place, as by `ReLU(inplace=True)`, is no evidence any more. A slice would keep the
        whole of a larger tensor alive.
        """
        unfit = {
            p.name
            for _, p, t, writes in _entries(self._healthy)
            if not p.is_norm and write_count(t) != writes
        }
        kept = [
            (place, tensor, writes)
            for _, place, tensor, writes in _entries(self._passes)
            if not place.is_norm
        ]
        unfit |= {place.name for place, tensor, writes in kept if not _may_be_kept(tensor, writes)}
        largest = min(self._largest, _share_of(len(kept) // 2))
        if unfit or largest < self._largest or not self._healthy_steps:
            for name, hook in self._by_name.items():
                hook.keeps_up_to = 0 if name in unfit else min(hook.keeps_up_to, largest)
                hook.is_on_trial = False
        self._largest, self._healthy = largest, {index: [] for index in self._passes}
        for index, place, tensor, writes in _entries(self._passes):
            if place.is_norm or (self._healthy_steps and place.name not in unfit):
                self._healthy[index] += place, tensor.detach() if tensor.requires_grad else tensor, writes

    def _readings(self, passes: Mapping[int, _Log]) -> list[Reading]:
        """While the hooks are on trial, they have taken norms of all that they have kept."""
        readings = []
        for index, place, tensor, writes in _entries(passes):
            if place.is_norm or (self._healthy_steps and write_count(tensor) == writes):
                readings.append(read(index, place, tensor))
            elif self._healthy_steps and place.side == "gradient":  # it still shows which block ran next
                readings.append(read(index, place, tensor.new_zeros(1)))
        return list(filter(None, readings))

    def saw_bad_output(self) -> bool:
        """Whether a block has put out NaN, or an infinity that it did not in a recent healthy step."""
        return has_bad_output(self._readings({**self._passes, -1: self._log}), self._readings(self._healthy))

    def origin(self, loss_is_bad: bool, finite: bool) -> Origin | None:
        """Where this rank's pass went wrong. With `finite`, look for a jump and not for absurd values."""
        return first_bad(
            self._readings(self._passes), self._readings(self._healthy) if finite else None, loss_is_bad
        )

    def _measure_output(self, name: str, output: Any) -> None:
        for tensor in floats(output)[:1]:
            self._record(Place("output", name), tensor)
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(self._on_gradient, Place("gradient", name)))

    def _on_weight_gradient(self, place: Place, weight: Tensor) -> None:
        self._record(place, weight.grad)

    def _record(self, place: Place, tensor: Tensor | None) -> None:
        if self._is_recording and tensor is not None and (place.side == "output" or is_dense(tensor)):
            self._log.extend((place, size_of(place, local(tensor)), 0))

    def _hook_weights(self, hooks: ExitStack, prefix: str, module: nn.Module) -> None:
        for name, weight in module.named_parameters(prefix):
            is_hookable = (
                weight.requires_grad and not isinstance(weight, DTensor) and not nn.parameter.is_lazy(weight)
            )
            if is_hookable and weight not in self._hooked_weights:
                self._hooked_weights[weight] = True
                record = partial(self._on_weight_gradient, Place("weight", plain_name(name)))
                hooks.enter_context(weight.register_post_accumulate_grad_hook(Hook(self._shielded(record))))

    def _hook_gathered_weights(self, hooks: ExitStack, name: str, module: Any) -> None:
        """FSDP makes the gathered weights in its first forward pass, and reuses them ever after."""

        def once(module: nn.Module, args: Any) -> None:
            self._hook_weights(hooks, name, module)
            handle.remove()

        handle = hooks.enter_context(module.register_forward_pre_hook(Hook(self._shielded(once))))


def _share_of(outputs: int) -> int:
    return max(_BUDGET // max(outputs, 1), _TINY)


def _may_be_kept(tensor: Tensor, writes: int) -> bool:
    """FSDP frees the memory under a view of a weight."""
    is_unchanged = is_dense(tensor) and write_count(tensor) == writes
    return is_unchanged and 0 < tensor.untyped_storage().nbytes() <= 4 * tensor.nbytes


def _detached(log: _Log) -> _Log:
    return [each.detach() if isinstance(each, Tensor) and each.requires_grad else each for each in log]


def _entries(passes: Mapping[int, _Log]) -> Iterator[tuple[int, Place, Tensor, int]]:
    """Each with its micro-batch."""
    for index, log in passes.items():
        yield from zip(repeat(index), log[::3], log[1::3], log[2::3])
