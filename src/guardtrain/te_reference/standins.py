"""What TE's modules find in place of the compiled extension, `torch.cuda`, Triton and ONNX."""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

from guardtrain.compat import pytorch
from guardtrain.te_reference import enums
from guardtrain.te_reference.kernels import KERNELS
from guardtrain.te_reference.refusals import missing_kernel


def _refusal(name: str) -> Callable[..., NoReturn]:
    """TE binds many kernels at import that a Llama never calls, so only a call is an error."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise missing_kernel(name)

    return refuse


class _Labels(type):
    """An enumeration that TE only keeps in tables and hands back, so any distinct values will do.

    Its members differ between releases: each is made when TE first names it.
    """

    __members__: dict[str, int]

    def __getattr__(cls, name: str) -> int:
        if not (name.startswith("NVTE_") or name.isupper()):
            raise AttributeError(name)
        member = cls.__members__[name] = cls(len(cls.__members__))
        member.name = name
        setattr(cls, name, member)
        return member


class KernelModule(ModuleType):
    """A module of GPU kernels, none of which has a reference."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = _Labels(name, (int,), {"__members__": {}}) if name[0].isupper() else _refusal(name)
        setattr(self, name, value)
        return value


def _opaque(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Like a CUDA kernel, a reference kernel is out of sight of autograd, autocast and torch's modes.

    Otherwise the guards would see more on a CPU than they can on a GPU.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        with (
            pytorch.without_any_modes(),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            return kernel(*args, **kwargs)

    return call


def extension() -> ModuleType:
    """The module that TE imports as `transformer_engine_torch`."""
    module = KernelModule("transformer_engine_torch")
    vars(module).update({name: _opaque(kernel) for name, kernel in KERNELS.items()})
    vars(module).update(
        DType=enums.installed_dtypes(),
        FP8FwdTensors=enums.FP8FwdTensors,
        FP8BwdTensors=enums.FP8BwdTensors,
        get_cudnn_version=lambda: 91500,
    )
    return module


class Cuda:
    """The CPU, described as a Hopper GPU so that TE allows FP8. The rest is the real `torch.cuda`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)

    def is_available(self) -> bool:
        return True

    def current_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: Any = None) -> SimpleNamespace:
        return SimpleNamespace(major=9, minor=0, multi_processor_count=1)

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return 9, 0

    def is_current_stream_capturing(self) -> bool:
        return False

    def synchronize(self, device: Any = None) -> None:
        """The CPU has nothing in flight."""

    def get_rng_state(self, device: Any = None, **options: bool) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: Any = None, **options: bool) -> None:
        torch.set_rng_state(state)


class Matmuls:
    """The two products in TE's unfused attention, with fp32 accumulation and one rounding.

    That is what a GPU does. It also avoids torch's bf16 matmul, which is slow on most CPUs.
    """

    @staticmethod
    def bmm(a: Tensor, b: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return torch.bmm(a.float(), b.float()).to(b.dtype)

    @staticmethod
    def baddbmm(addend: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return torch.baddbmm(addend.float(), a.float(), b.float(), **scales).to(b.dtype)
