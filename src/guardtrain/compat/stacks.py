"""Private names of DeepSpeed and Megatron-Core, whose optimizers keep gradients and fp32 weights of their own.

Neither is imported here: each is known by the optimizer that it has made.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from contextlib import ExitStack
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from guardtrain.compat.patching import replaced


class Stack(ABC):
    """An optimizer whose `step` unscales, clips, calls torch's optimizers on master weights, and copies them back."""

    name: str
    inner: list[Optimizer]
    is_in_memory = True
    """False if it keeps state on disk, where no snapshot reaches."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    @abstractmethod
    def trains(self, weight: Tensor) -> bool: ...

    @abstractmethod
    def gradient(self, weight: Tensor) -> Tensor | None:
        """This rank's share of the reduced gradient, between the last backward pass and the update."""

    @abstractmethod
    def gradient_shares(self, weight: Tensor) -> int:
        """Among how many of the ranks that hold the same elements of `weight` its gradient is divided."""

    @abstractmethod
    def loss_scale(self) -> Tensor | float: ...

    def part(self, weight: Tensor) -> Hashable:
        """Equal on the ranks that hold the same elements. None if the framework leaves no mark."""
        return None

    def held(self) -> list[Tensor]:
        return [weight for each in self.inner for group in each.param_groups for weight in group["params"]]

    def zero_gradients(self, weights: Iterable[Tensor]) -> None:
        for gradient in map(self.gradient, weights):
            if gradient is not None:
                gradient.detach().zero_()

    def step_idle(self) -> None:
        """Go through `step` with its bookkeeping, and with no update."""
        with ExitStack() as idle:
            for each in self.inner:
                idle.enter_context(replaced(each, "step", lambda *args, **kwargs: None))
            self.optimizer.step()

    def drop_gathered_weights(self) -> None:  # noqa: B027
        """Call after writing to the shards, so that the next pass gathers them anew."""


def stack_of(optimizer: object) -> Stack | None:
    bases = {kind.__name__ for kind in type(optimizer).__mro__}
    if "DeepSpeedZeroOptimizer_Stage3" in bases:
        return _Zero3(optimizer)
    if "DeepSpeedOptimizer" in bases:
        return _DeepSpeed(optimizer)
    return _Megatron(optimizer) if "MegatronOptimizer" in bases else None


def stacks_of(optimizers: Iterable[object]) -> list[Stack]:
    return list(filter(None, map(stack_of, optimizers)))


def expert_of(weight: Any) -> int | None:
    """Which of DeepSpeed's experts this rank holds. They all begin as equal copies, so their values do not tell."""
    groups = sys.modules.get("deepspeed.utils.groups")
    return (
        groups._get_expert_parallel_rank(weight.group_name)
        if groups and hasattr(weight, "group_name")
        else None
    )


class _DeepSpeed(Stack):
    """ZeRO 1 and 2, and the wrappers for 16-bit weights without ZeRO. Each rank has the whole weights."""

    name = "DeepSpeed"

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        own = vars(optimizer)
        self.inner = [own[name] for name in ("optimizer", "backup_optimizer") if own.get(name)]
        groups = own.get("bit16_groups") or own.get("bf16_groups") or optimizer.fp16_groups
        self._trained = {id(weight) for group in groups for weight in group}

    def trains(self, weight: Tensor) -> bool:
        return id(weight) in self._trained

    def gradient(self, weight: Any) -> Tensor | None:
        if hasattr(weight, "_hp_grad"):
            return weight._hp_grad
        if not hasattr(weight, "_hp_mapping"):
            return weight.grad
        try:
            return weight._hp_mapping and weight._hp_mapping.get_lp_grad_fragment(
                weight._index_in_param_group
            )
        except ValueError:  # there has been no backward pass
            return None

    def gradient_shares(self, weight: Any) -> int:
        is_divided = hasattr(weight, "_hp_mapping") and not hasattr(weight, "_hp_grad")
        return weight._dp_group.size() if is_divided else 1

    def loss_scale(self) -> float:
        return getattr(self.optimizer, "loss_scale", 1.0)  # the wrapper for bf16 has none


class _Zero3(_DeepSpeed):
    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self.is_in_memory = not (optimizer.swap_optimizer or optimizer.params_in_nvme_and_cpu)

    def gradient(self, weight: Any) -> Tensor:
        if weight.ds_id not in self.optimizer._offload_boundary_param_ids:
            self.optimizer._fill_missing_grad_partitions()  # or an unused weight would show its last gradient
        return self.optimizer._get_fp32_grad_state_partition(weight, release_swap_buffers=True)[0]

    def part(self, weight: Any) -> Hashable:
        return weight.ds_process_group.rank()

    def held(self) -> list[Tensor]:
        return list(self.optimizer.fp32_partitioned_groups_flat)  # its groups are empty between updates

    def drop_gathered_weights(self) -> None:
        self.optimizer._partition_all_parameters()
        self.optimizer.invalidate_secondary_tensor()


class _Megatron(Stack):
    name = "Megatron-Core"

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        members = vars(optimizer).get("chained_optimizers", [optimizer])
        self.inner = [each.optimizer for each in members if each.optimizer]
        distributed = [each for each in members if hasattr(each, "gbuf_ranges")]
        self._shares = {
            id(weight): buffer.data_parallel_world_size
            for each in distributed
            for buffer in each.buffers
            for weight in buffer.params
        }
        self._ranges = {
            id(weight): ranges["param"]
            for each in distributed
            for by_dtype in each.gbuf_ranges
            for bucket in chain.from_iterable(by_dtype.values())
            for weight, ranges in bucket["param_map"].items()
        }

    def trains(self, weight: Tensor) -> bool:
        return hasattr(weight, "main_grad")

    def gradient(self, weight: Any) -> Tensor | None:
        if getattr(weight, "shared", False):  # a tied embedding counts on the first stage
            return None
        if id(weight) not in self._shares:
            return weight.main_grad
        mine = self._ranges.get(id(weight))
        return None if mine is None else weight.main_grad.view(-1)[mine.start : mine.end]

    def gradient_shares(self, weight: Tensor) -> int:
        return self._shares.get(id(weight), 1)

    def zero_gradients(self, weights: Iterable[Any]) -> None:
        for weight in weights:
            weight.main_grad.zero_()

    def loss_scale(self) -> Tensor:
        return self.optimizer.get_loss_scale()

    def part(self, weight: Tensor) -> Hashable:
        ranks = sys.modules["megatron.core.parallel_state"]
        if not ranks.model_parallel_is_initialized():
            return None
        is_expert, is_sliced = (
            not getattr(weight, "allreduce", True),
            getattr(weight, "tensor_model_parallel", False),
        )
        within = ranks.get_expert_tensor_parallel_rank if is_expert else ranks.get_tensor_model_parallel_rank
        return (
            ranks.get_pipeline_model_parallel_rank(),
            is_expert and ranks.get_expert_model_parallel_rank(),
            is_sliced and within(),
        )
