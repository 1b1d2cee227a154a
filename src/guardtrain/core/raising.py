"""A forward pass that raises because of a NaN, before there is a loss to measure.

`binary_cross_entropy`, `torch.distributions` and users' own assertions do that. Such a pass is given a NaN
for its loss, so that it is retried, skipped or rolled back like any other. The hard parts are to tell it from
an ordinary bug, which must reach the user unchanged, and to keep in step with ranks that did not raise.
"""

import math
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from guardtrain.compat import pytorch
from guardtrain.core.state import State
from guardtrain.numerics import shards
from guardtrain.numerics.blocks import Hook, talks_to_other_ranks
from guardtrain.numerics.norms import floats, is_readable, peak

NEVER_NUMERICAL = (
    *(AttributeError, ImportError, KeyError, NameError, NotImplementedError, StopIteration, TypeError),
    *(MemoryError, OSError, torch.OutOfMemoryError, dist.DistError),
    torch.AcceleratorError,  # a failed assertion in a kernel leaves the device unusable
)


def bad_tensors_in(error: Exception, scalars_only: bool) -> list[Tensor]:
    """What the model had computed, in the frames that raised, and is NaN or an infinite scalar.

    Only tensors of the autograd graph count, and infinities in larger ones do not, because masks hold them.
    """
    values = [
        value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values()
    ]
    computed = [t for t in floats([v for v in values if isinstance(v, Tensor)]) if t.grad_fn is not None]
    return [t for t in computed if (t.numel() == 1 or not scalars_only) and _is_bad(shards.local(t))]


def holds_nan(tree: Any) -> bool:
    return any(is_readable(t) and math.isnan(peak(t)) for t in map(shards.local, floats(tree)))


def _is_bad(tensor: Tensor) -> bool:
    if not is_readable(tensor):
        return False
    value = peak(tensor)
    return math.isnan(value) or (math.isinf(value) and tensor.numel() == 1)


class StandIn:
    """Makes a NaN loss whose backward pass takes part in the same collectives as the other ranks' losses.

    That is possible only if the forward pass had done all of its own collectives. So they are counted, and
    compared with those of the passes that came to their end.
    """

    def __init__(self, state: State) -> None:
        model = self.model = state.model
        self._state, self._device = state, state.device
        self._units = list(shards.outermost_sharded(model.module))
        self._hooks = {unit: Hook(self._keep_output) for unit in model.hookable() & {*self._units}}
        self._outputs: dict[nn.Module, list[Tensor]] = {}
        self._usual: dict[int, set[int]] = defaultdict(set)
        self._is_alone = shards.world_size() == 1

    def during_forward(self, micro_batch: int) -> AbstractContextManager[None]:
        return nullcontext() if self._is_alone and not self._units else self._counting(micro_batch)

    @contextmanager
    def _counting(self, micro_batch: int) -> Iterator[None]:
        self._micro_batch, self._start, self._was_used = micro_batch, pytorch.collectives_so_far(), False
        with ExitStack() as stack:
            stack.callback(self._outputs.clear)
            for unit, hook in self._hooks.items():
                stack.enter_context(unit.register_forward_hook(hook))
            yield
        if not self._was_used and (count := self._collectives_of_pass()) is not None:
            self._usual[micro_batch].add(count)

    def _collectives_of_pass(self) -> int | None:
        now = pytorch.collectives_so_far()
        return None if now is None or self._start is None else now - self._start

    def _keep_output(self, unit: nn.Module, args: Any, output: Any) -> None:
        self._outputs.setdefault(unit, []).extend([t for t in floats(output) if t.requires_grad][:1])

    def loss(self) -> Tensor | None:
        """None if the ranks could not stay in step."""
        model, is_alone = self.model, self._is_alone
        is_in_step = is_alone or self._collectives_of_pass() in self._usual[self._micro_batch]
        if self._units:  # FSDP gathers and reduces as backward passes through each unit
            anchors = [tensor for outputs in self._outputs.values() for tensor in outputs]
            is_in_step &= len(self._outputs) == len(self._units)
        else:  # DDP waits for a gradient of each weight
            anchors = [
                p for p in model.module.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)
            ]
            is_in_step &= is_alone or (self._state.is_whole and not talks_to_other_ranks(model.module))
        if not is_in_step or self._state.stacks or any(isinstance(anchor, DTensor) for anchor in anchors):
            return None
        self._was_used = True
        with pytorch.without_dispatch_modes():  # a tracer must not take this NaN for the fault
            loss = torch.full((), math.nan, device=self._device, requires_grad=True)
            loss = sum(((0 * anchor.sum().real).to(loss) for anchor in anchors), loss)
            for wrapper in model.outermost.modules():
                if isinstance(wrapper, DistributedDataParallel):
                    return pytorch.expect_backward(wrapper, loss)
        return loss
