"""Uses of `GuardedLoop` that would train on half of the data or half of the gradient, with no sign of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from guardtrain.compat import pytorch
from guardtrain.errors import InputError
from guardtrain.numerics.norms import is_dense, is_readable, sample

_ATTACH = "keep your own loop and call guardtrain.attach(model, optimizer)"


def refuse_accumulation(*parts: Any) -> None:
    """accelerate and DeepSpeed divide the loss, and drop updates, by a count of their own."""
    for part in parts:
        count = getattr(getattr(part, "gradient_state", None), "num_steps", 1)
        if isinstance(part, nn.Module) and type(part).__module__.startswith("deepspeed."):
            count = part.gradient_accumulation_steps()  # type: ignore[operator]
        if count > 1:
            raise InputError(
                f"{type(part).__name__} accumulates {count} micro-batches, and GuardedLoop would count them too. "
                f"Set gradient_accumulation_steps to 1, or {_ATTACH}."
            )


class SharedBuffers:
    """A loader that refills its tensors has overwritten each micro-batch with the last, before we get any of them.

    A batch may also be given twice on purpose, or share a mask. So it takes the second step to tell.
    """

    def __init__(self) -> None:
        self._before: dict[object, tuple[Tensor, object]] = {}
        """Each shared tensor is kept, so that no new one can get its address."""

    def check(self, micro_batches: Sequence[Any]) -> None:
        if len(micro_batches) < 2:
            return
        first, last = _tensors_in(micro_batches[0]), _tensors_in(micro_batches[-1])
        now = {place: (tensor, _contents(tensor)) for place, tensor in first.items() if place in last}
        refilled = [
            place for place in now.keys() & self._before.keys() if now[place][1] != self._before[place][1]
        ]
        self._before = now
        if refilled and 2 * len(refilled) >= len(first):
            raise InputError(
                "The micro-batches share one buffer, which the loader refills, so each holds the last one's data. "
                f"Clone each as it comes, or {_ATTACH}."
            )


def _tensors_in(batch: Any) -> dict[object, Tensor]:
    leaves = pytorch.tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    tensors = (each for each in leaves if isinstance(each, Tensor) and is_dense(each) and is_readable(each))
    return {(each.data_ptr(), each.shape, each.stride()): each for each in tensors}


def _contents(tensor: Tensor) -> object:
    """NumPy writes without torch's knowledge, and reading a device would wait for it."""
    return repr(sample(tensor).tolist()) if tensor.is_cpu else pytorch.version(tensor)
