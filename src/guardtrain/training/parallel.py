"""Shards and compiles a model, and picks the Lightning strategy to match."""

from datetime import timedelta
from types import MethodType

import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from guardtrain.errors import InputError
from guardtrain.models.llama import Llama
from guardtrain.training.config import CompileConfig, TrainerConfig
from guardtrain.training.objects import construct, instantiate


def device_type(config: TrainerConfig) -> str:
    wants_gpu = config.accelerator in ("cuda", "gpu") or (
        config.accelerator == "auto" and torch.cuda.is_available()
    )
    visible = torch.cuda.device_count()
    if wants_gpu and visible < config.devices:
        raise InputError(
            f"trainer.devices={config.devices} needs that many GPUs, and torch sees {visible}. "
            "Lower it, or set trainer.accelerator=cpu."
        )
    return "cuda" if wants_gpu else "cpu"


def strategy_for(config: TrainerConfig) -> Strategy | str:
    timeout = timedelta(minutes=config.timeout_minutes)
    if config.strategy == "fsdp":
        # This is Lightning's strategy for FSDP2. Its defaults would give no data parallelism.
        return ModelParallelStrategy(
            data_parallel_size=config.world_size, tensor_parallel_size=1, timeout=timeout
        )
    return DDPStrategy(timeout=timeout) if config.strategy == "ddp" else "auto"


def shard(model: Llama, config: TrainerConfig, device: torch.device) -> None:
    """Each block is a unit, and the rest another. Master weights and gradient sums stay in fp32."""
    shape = {"replicate": config.replicas} if config.replicas > 1 else {}
    shape["shard"] = config.world_size // config.replicas
    mesh = init_device_mesh(device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
    policy = MixedPrecisionPolicy(param_dtype=model.compute_dtype, reduce_dtype=torch.float32)
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)


def compile_parts(model: Llama, config: CompileConfig) -> None:
    """Only `forward` is compiled, so that the hooks of FSDP and the guards stay outside the graph."""
    parts = [*(model.blocks if config.blocks else ()), *([model.head] if config.head else ())]
    if not parts:
        return
    backend = (
        config.backend if isinstance(config.backend, str) else instantiate("compile.backend", config.backend)
    )
    # Validation, the probe and experiments each add variants. Past the limit, torch would run them uncompiled.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    mode = None if config.mode == "default" else config.mode
    for part in parts:
        # Static shapes: a probe on part of a batch must not swap the run's kernels for dynamic ones.
        forward = construct(
            "compile", torch.compile, type(part).forward, backend=backend, mode=mode, dynamic=False
        )
        part.forward = MethodType(forward, part)
