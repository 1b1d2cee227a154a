"""One rank of nanoGPT, Megatron-Core or torchtitan, as `benchmarks.stacks` starts it. It knows nothing of the guards.

None of their files is edited. This stands in for their calls of CUDA, plants faults, and saves the outcome.
"""

import hashlib
import json
import math
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.optim.optimizer import register_optimizer_step_pre_hook

STEPS, BAD_ACTIVATION, BAD_WEIGHT = 26, 8, 23
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
CPU = torch.device("cpu")


def local(tensor: Any) -> torch.Tensor:
    return getattr(tensor.detach(), "to_local", tensor.detach)()


class Trial:
    def __init__(self, folder: str, has_faults: bool, leave_out: list[int]) -> None:
        self.folder, self.leave_out, self.step = Path(folder), leave_out, -1
        self.has_faults = has_faults and RANK == RANKS - 1
        self.reported: dict[int, tuple[float | None, float | None]] = {}
        """The loss and the gradient norm of each step, as the stack itself has them."""
        if leave_out:
            register_optimizer_step_pre_hook(self._drop_gradients)

    def _drop_gradients(self, optimizer: Any, *_: Any) -> None:
        for group in optimizer.param_groups if self.step in self.leave_out else ():
            for weight in group["params"]:
                weight.grad = None

    def next_step(self, model: nn.Module, layer: Callable[[], nn.Module]) -> None:
        """Faults strike `layer`, on the last rank."""
        self.step, self.model = self.step + 1, model
        if self.has_faults and self.step == BAD_ACTIVATION:
            self._hook = layer().register_forward_hook(self._spoil)
        if self.has_faults and self.step == BAD_WEIGHT:
            local(layer().weight)[0, 0] = math.nan

    def _spoil(self, module: nn.Module, args: Any, output: Any) -> Any:
        self._hook.remove()
        return (output[0] * math.nan, *output[1:]) if isinstance(output, tuple) else output * math.nan

    def save(self) -> None:
        weights = b"".join(
            local(w).flatten().view(torch.uint8).numpy().tobytes() for w in self.model.parameters()
        )
        outcome = {"weights": hashlib.sha256(weights).hexdigest(), "reported": self.reported}
        (self.folder / f"rank-{RANK}.json").write_text(json.dumps(outcome))


def nanogpt(trial: Trial, checkout: str, *settings: str) -> None:
    """It calls `zero_grad` at the end of each step, and the script's globals are those of that call."""
    zero_grad = torch.optim.AdamW.zero_grad

    def end_step(optimizer: Any, **options: Any) -> None:
        model = sys._getframe(1).f_globals["raw_model"]
        zero_grad(optimizer, **options)
        trial.next_step(model, lambda: model.transformer.h[1].mlp.c_fc)

    torch.optim.AdamW.zero_grad, trial.step = end_step, 0
    sizes = (
        "n_layer=3 n_head=2 n_embd=32 block_size=32 batch_size=4 gradient_accumulation_steps=2 dropout=0.1"
    )
    schedule = f"max_iters={STEPS - 1} warmup_iters=5 eval_interval=10 eval_iters=2 out_dir={trial.folder}"
    words = f"{sizes} {schedule} device=cpu dataset=shakespeare_char".split()
    sys.argv[1:] = [f"--{setting}" for setting in (*words, *settings)]
    os.chdir(checkout)
    sys.path.insert(0, checkout)
    runpy.run_path("train.py", run_name="__main__")


def megatron(trial: Trial, layout: str, precision: str = "fp32") -> None:
    def on_cpu(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return make(*args, **kwargs | ({"device": CPU} if kwargs.get("device") == "cuda" else {}))

    def type_name(tensor: torch.Tensor, *args: Any, own: Any = torch.Tensor.type) -> Any:
        return own(tensor, *args) if args else own(tensor).replace("torch.", "torch.cuda.")

    sys.modules["transformer_engine"] = None  # type: ignore[assignment]
    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, partial(on_cpu, getattr(torch, name)))
    vars(torch.cuda).update(
        current_device=lambda: CPU, synchronize=lambda: None, get_rng_state=torch.get_rng_state
    )
    torch.Tensor.cuda, torch.Tensor.type = lambda tensor, *_, **__: tensor, type_name
    from megatron.core import distributed, optimizer, parallel_state, pipeline_parallel, transformer
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    CudaRNGStatesTracker.fork = lambda *_: nullcontext()
    dist.init_process_group("gloo")
    slices, stages, is_distributed = (
        1 + (layout == "tensor"),
        1 + (layout == "pipeline"),
        layout == "optimizer",
    )
    parallel_state.initialize_model_parallel(slices, stages)
    torch.manual_seed(0)
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    sixteen = {"bf16": precision == "bf16", "params_dtype": dtype}
    config = transformer.TransformerConfig(
        **{"num_layers": 4, "hidden_size": 32, "num_attention_heads": 4} | sixteen,
        tensor_model_parallel_size=slices,
        pipeline_model_parallel_size=stages,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        pipeline_dtype=dtype,
        finalize_model_grads_func=distributed.finalize_model_grads,
    )
    ends = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    gpt = GPTModel(config, gpt_layer_specs.get_gpt_layer_local_spec(), 64, 16, *ends)
    wrapping = distributed.DistributedDataParallelConfig(use_distributed_optimizer=is_distributed)
    inner = transformer.module.Float16Module(config, gpt) if precision == "bf16" else gpt
    model = distributed.DistributedDataParallel(config, wrapping, inner)
    settings = optimizer.OptimizerConfig(
        lr=3e-3, clip_grad=0.1, use_distributed_optimizer=is_distributed, **sixteen
    )
    adam = optimizer.get_megatron_optimizer(settings, [model])
    data = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())

    def forward(_: None, model: nn.Module) -> Any:
        tokens = (torch.randint(64, (4, 1), generator=data) + 3 * torch.arange(17)) % 64
        positions, later = torch.arange(16).repeat(4, 1), torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1)
        losses = model(tokens[:, :-1], positions, later, labels=tokens[:, 1:])
        return losses, lambda losses: (losses.mean(), losses.mean().item())

    for step in range(STEPS):
        trial.next_step(gpt, lambda: gpt.decoder.layers[1].mlp.linear_fc1)
        model.zero_grad_buffer()
        adam.zero_grad()
        sizes = {"num_microbatches": 2, "seq_length": 16, "micro_batch_size": 4}
        losses = pipeline_parallel.get_forward_backward_func()(
            forward_step_func=forward, data_iterator=None, model=model, **sizes
        )
        trial.reported[step] = sum(losses) / 2 if losses else None, float(adam.step()[1])


def torchtitan(trial: Trial, assets: str, *settings: str) -> None:
    words = (
        f"model.name=llama3 model.flavor=debugmodel model.hf_assets_path={assets} job.dump_folder={trial.folder} "
        f"training.dataset=c4_test training.dataset_path={assets}/text training.steps={STEPS} training.seq_len=16 "
        "training.local_batch_size=4 training.mixed_precision_param=float32 lr_scheduler.warmup_steps=5 "
        "metrics.log_freq=1 debug.seed=0"
    )
    sys.argv[1:] = [f"--{setting}" for setting in (*words.split(), *settings)]
    device = MagicMock(wraps=torch.cpu)
    device.get_device_name, device.memory_stats = lambda _: "A100", lambda _: {}
    device.get_device_properties = lambda _: SimpleNamespace(total_memory=1)
    device.reset_peak_memory_stats = device.empty_cache = lambda: None
    dist.barrier = partial(lambda own, group=None, device_ids=None: own(group), dist.barrier)
    sys.modules["torchtitan.models.moe.kernels"] = MagicMock()  # Triton's
    divide = fsdp.FSDPModule.set_gradient_divide_factor
    fsdp.FSDPModule.set_gradient_divide_factor = lambda module, factor: (  # gloo has only plain sums
        divide(module, factor),
        module.set_force_sum_reduction_for_comms(True),
    )
    vars(torch._utils).update(_get_available_device_type=lambda: "cpu", _get_device_module=lambda _: device)
    from torchtitan import train

    take_step = train.Trainer.train_step

    def train_step(trainer: Any, batches: Any) -> None:
        model = trainer.model_parts[0]
        trainer.metrics_processor.log = lambda step, loss, _, norm, **__: trial.reported.update(
            {step - 1: (loss if loss > 0 else None, norm)}
        )
        trial.next_step(model, lambda: model.layers["4"].feed_forward.w1)
        take_step(trainer, batches)

    train.Trainer.train_step = train_step
    train.main(train.Trainer)


if __name__ == "__main__":
    trial = Trial(**json.loads(os.environ["TRIAL"]))
    globals()[sys.argv[1]](trial, *sys.argv[2:])
    trial.save()
