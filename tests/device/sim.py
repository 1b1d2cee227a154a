"""Importing this gives torch the device "sim", and Lightning an accelerator for it.

`device.cpp` lists its rules. It becomes the accelerator of the whole process, for good, so only the
process that runs the scenarios imports it.
"""

import hashlib
import os
import subprocess
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from types import ModuleType

import torch
from lightning.pytorch import Callback
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

from guardtrain.files import atomic, cache_dir


def _build():
    source, root = Path(__file__).with_name("device.cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()
    library = cache_dir() / "sim" / f"{key}.so"
    if not library.exists():
        flags = ["-std=c++20", "-shared", "-fPIC", f"-isystem{root}/include", f"-L{root}/lib"]
        with atomic(library) as scratch:
            command = [os.environ.get("CXX", "c++"), *flags, source, "-lc10", "-ltorch_cpu", "-o", scratch]
            subprocess.run(command, check=True)
    return library


torch.ops.load_library(_build())
torch.utils.rename_privateuse1_backend("sim")
DEVICE, _ops = torch.device("sim", 0), torch.ops.sim
syncs, pinned_bytes, take_peak_bytes = _ops.syncs, _ops.pinned_bytes, _ops.take_peak_bytes


class _Stream(torch.cpu.Stream):
    """For FSDP2 and sharded checkpoints. All streams are in effect one."""

    def synchronize(self):
        torch.zeros((), device="sim").item()


_STREAM = _Stream()
_module = ModuleType("torch.sim")
_module.is_available = _module.is_initialized = lambda: True
_module._is_in_bad_fork = lambda: False
_module._initialized = True  # or checkpointing would not keep its random state
_module.device_count, _module.current_device = lambda: 1, lambda: 0
_module.set_device, _module.device = lambda device: None, nullcontext
_module.manual_seed = _module.manual_seed_all = _ops.seed
_module.get_rng_state = lambda device=None: _ops.get_rng_state()
_module.set_rng_state = lambda state, device=None: _ops.set_rng_state(state)
_module.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
_module.Stream, _module.Event, _module.stream = _Stream, torch.cpu.Event, nullcontext
_module.current_stream = lambda device=None: _STREAM
torch._register_device_module("sim", _module)

_kernels = torch.library.Library("aten", "IMPL")


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Fused where it can be, as on a GPU, so that it keeps no scores for backward."""
    aten = torch.ops.aten
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.to(query.dtype).log()
    if dropout_p or attn_mask is not None or query.ndim != 4:
        math = aten._scaled_dot_product_attention_math
        return math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, 0.0, is_causal, scale=options.get("scale"))[0]


_kernels.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        assert device == DEVICE

    @staticmethod
    def get_parallel_devices(devices):
        return [DEVICE]


AcceleratorRegistry.register("sim", Accelerator)


def strategy():
    return SingleDeviceStrategy(DEVICE)


def on_device():
    """Arguments for a `Trainer`."""
    return {"accelerator": "sim", "strategy": strategy()}


class SyncCounter(Callback):
    """How often the host waits for the device in each step but the last."""

    def __init__(self):
        self._totals, SyncCounter.last = {}, self

    def on_train_batch_start(self, trainer, *_):
        self._totals.setdefault(trainer.global_step, syncs())

    @property
    def by_step(self):
        return [after - before for before, after in pairwise(self._totals.values())]
