"""Shards and compiles a model, and picks the Lightning strategy to match."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from types import MethodType
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from guardtrain.compat import pytorch
from guardtrain.errors import InputError
from guardtrain.trainer.config import CompileConfig, RunConfig, TrainerConfig
from guardtrain.trainer.objects import construct, instantiate


class Fsdp2Strategy(ModelParallelStrategy):
    """Lightning's strategy for FSDP2, which by itself would reduce the gradients of every micro-batch."""

    def __init__(self, config: TrainerConfig, timeout: timedelta) -> None:
        # The defaults would give no data parallelism.
        super().__init__(data_parallel_size=config.world_size, tensor_parallel_size=1, timeout=timeout)
        self._has_replicas = config.replicas > 1 and config.reduce_gradients != "micro_batch"

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Surrounds each micro-batch but the last. Leaving out the sum over replicas costs no memory."""
        model: Any = self.lightning_module
        if not (model.reduces_once or self._has_replicas):
            yield
            return
        require = model.set_requires_gradient_sync if model.reduces_once else model.set_requires_all_reduce
        require(False)
        try:
            yield
        finally:
            require(True)


def strategy_for(config: TrainerConfig, may_leave_weights_unused: bool = False) -> Strategy | str:
    timeout = timedelta(minutes=config.timeout_minutes)
    if config.strategy == "fsdp":
        return Fsdp2Strategy(config, timeout)
    if config.strategy == "ddp":
        return DDPStrategy(timeout=timeout, find_unused_parameters=may_leave_weights_unused)
    return "auto"


def shard(
    model: nn.Module, blocks: Sequence[nn.Module], dtype: torch.dtype, run: RunConfig, device: torch.device
) -> None:
    """Each block is a unit, and the rest another. Master weights and gradient sums stay in fp32."""
    config = run.trainer
    for name in (name for name, weight in model.named_parameters() if weight.ndim == 0):
        raise InputError(f"FSDP cannot shard {name}, which has no dimension. Give it the shape [1].")
    shape = {"replicate": config.replicas} if config.replicas > 1 else {}
    shape["shard"] = config.world_size // config.replicas
    mesh = init_device_mesh(device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
    # A new group would wait for the 10 minutes that NCCL has by default.
    for group in {*mesh.get_all_groups()} - {torch.distributed.group.WORLD}:
        group.set_timeout(timedelta(minutes=config.timeout_minutes))
    # A user's code gets fp32 weights and autocast, as under the other strategies, so that its buffers fit them.
    policy = MixedPrecisionPolicy(None if run.model.own_key else dtype, torch.float32)
    for unit in (*sharing_nothing(model, blocks), model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    # Ranks may use different experts, and then their collectives would not match.
    if run.model.own_key:
        model.set_reduce_scatter_unused_params(True)  # type: ignore[operator]


def sharing_nothing(model: nn.Module, blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """A block that shares a weight with another part cannot be gathered by itself, and stays with the rest."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [block for block in blocks if all(everywhere[weight] == n for weight, n in uses(block).items())]


def compile_parts(parts: Sequence[nn.Module], config: CompileConfig) -> None:
    """Only `forward` is compiled, so that the hooks of FSDP and the guards stay outside the graph."""
    if not parts:
        return
    backend = (
        config.backend if isinstance(config.backend, str) else instantiate("compile.backend", config.backend)
    )
    # Validation, the probe and experiments each add variants. Past the limit, torch would run them uncompiled.
    pytorch.allow_recompiles(64)
    mode = None if config.mode == "default" else config.mode
    for part in parts:
        # Static shapes: a probe on part of a batch must not swap the run's kernels for dynamic ones.
        forward = construct(
            "compile", torch.compile, type(part).forward, backend=backend, mode=mode, dynamic=False
        )
        part.forward = MethodType(forward, part)
