"""Imports TE with its references to CUDA rewritten to the CPU."""

import ast
import contextlib
import hashlib
import importlib
import importlib.util
import marshal
import os
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch

from guardtrain.errors import InputError
from guardtrain.files import atomic, cache_dir
from guardtrain.te_reference import standins

# TE's own switches for its plain PyTorch paths. In the environment, they would reach a child process on a GPU.
_SWITCHES = {
    "NVTE_FUSED_ATTN": "0",
    "NVTE_FLASH_ATTN": "0",
    "NVTE_MASKED_SOFTMAX_FUSION": "0",
    "NVTE_TORCH_COMPILE": "0",
    "NVTE_UNFUSED_FP8_UPDATE": "1",
}
# Replacing TE's wrappers of Triton and ONNX, and not those packages, keeps stand-ins away from torch.
_GPU_ONLY = (
    "transformer_engine.pytorch.triton",
    "transformer_engine.common.triton",
    "transformer_engine.pytorch.onnx_extensions",
)
_RULES = Path(__file__).read_bytes() + importlib.util.MAGIC_NUMBER
"""Part of the key under which rewritten code is cached, so that a change to this file or to Python renews it."""


def install() -> None:
    """Make Transformer Engine run on the CPU, with plain PyTorch kernels, for the rest of this process.

    Call it before anything imports TE. It takes no arguments, and a second call does nothing. Leave it out on
    a GPU. Where there is none, `.cuda()` then leaves a tensor on the CPU. To build a model that names the device
    "cuda" too, do that in `with te_reference.cuda_on_cpu():`.

    Example:
        from guardtrain import te_reference

        te_reference.install()
        import transformer_engine.pytorch as te

        y = te.Linear(16, 16, device="cpu")(torch.randn(4, 16))

    Raises:
        InputError: If TE has already been imported with its CUDA kernels.

    Limits:
        - The kernels round as NVIDIA's do, but do not give the same bits, and say nothing about speed.
        - Attention takes TE's unfused path. A TE option whose kernel has no reference raises an error.
    """
    if is_installed():
        return
    reveal_te()
    if "transformer_engine" in sys.modules:
        raise InputError(
            "Transformer Engine is already imported with its CUDA kernels. "
            "Call guardtrain.te_reference.install() before anything imports it."
        )
    sys.modules["transformer_engine_torch"] = standins.extension()
    sys.meta_path.insert(0, _Finder())
    if not torch.cuda.is_available():
        torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor  # type: ignore[method-assign]


def reveal_te() -> None:
    """Let TE be imported, although `_guardtrain_startup` has hidden it for its lack of kernels."""
    for folder, finder in list(sys.path_importer_cache.items()):
        if hasattr(finder, "hides_te"):
            del sys.path_importer_cache[folder]


def is_installed() -> bool:
    """Whether `install` has been called in this process."""
    return any(isinstance(finder, _Finder) for finder in sys.meta_path)


class _ToCpu(ast.NodeTransformer):
    """Rewrites each way in which TE's source names CUDA. `RewritingLoader` supplies `__cuda__` and `__matmuls__`."""

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if node.value in ("cuda", "cuda:0"):
            node.value = "cpu"
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Attribute(ast.Name("torch"), "cuda"):
                return ast.Name("__cuda__", node.ctx)
            case ast.Attribute(ast.Name("torch"), "bmm" | "baddbmm"):
                node.value = ast.Name("__matmuls__", ast.Load())
            case ast.Attribute(ast.Attribute(_, "version"), "cuda"):
                return ast.Constant("13.0")
            case ast.Attribute(_, "is_cuda"):
                node.attr = "is_cpu"
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        """Older TE scripts its dropout even with compiling off. TorchScript rounds differently once it is warm."""
        match node:
            case ast.Assign([ast.Name("dropout_fuser")], ast.Attribute(_, "script")):
                node.value = ast.Name("jit_fuser", ast.Load())
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Attribute(_, "cuda") as method):
                method.attr = "cpu"
            case ast.Call(ast.Attribute(_, "device"), [ast.Constant("cpu"), _]):
                del node.args[1]
            case ast.Call(ast.Attribute(_, "is_autocast_enabled"), []):
                node.args = [ast.Constant("cpu")]
            case ast.Call(ast.Attribute(_, "getenv" | "get"), [ast.Constant(str(name)), *_]) if (
                name in _SWITCHES
            ):
                return ast.Constant(_SWITCHES[name])
        return node


class RewritingLoader(SourceFileLoader):
    """Loads a file that was written for CUDA so that it runs on the CPU."""

    cuda = standins.Cuda()
    """What the file finds as `torch.cuda`."""

    def get_code(self, fullname: str) -> CodeType:
        """Rewritten code has a cache of its own: in `__pycache__`, a GPU run would pick it up."""
        source = self.get_data(self.path)
        cached = cache_dir() / "te" / hashlib.sha256(_RULES + os.fsencode(self.path) + source).hexdigest()
        with contextlib.suppress(OSError, ValueError, EOFError):
            return marshal.loads(cached.read_bytes())
        tree = ast.fix_missing_locations(_ToCpu().visit(ast.parse(source, self.path)))
        code = compile(tree, self.path, "exec", dont_inherit=True)
        with contextlib.suppress(OSError), atomic(cached) as scratch:
            scratch.write_bytes(marshal.dumps(code))
        return code

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__cuda__=self.cuda, __matmuls__=standins.Matmuls)
        if module.__name__ == "transformer_engine.common":
            self._exec_without_libraries(module)
            return
        if module.__name__ == "transformer_engine.pytorch.cpp_extensions":
            vars(module)["__getattr__"] = lambda name: _submodule_or_kernel(module, name)
        super().exec_module(module)
        if module.__name__ == "transformer_engine.pytorch.distributed":  # these two bypass torch.cuda
            vars(module)["_get_cuda_rng_state"] = self.cuda.get_rng_state
            vars(module)["_set_cuda_rng_state"] = self.cuda.set_rng_state

    def _exec_without_libraries(self, module: ModuleType) -> None:
        os.environ["NVTE_PROJECT_BUILDING"] = "1"  # TE's own switch for loading no shared library
        try:
            super().exec_module(module)
        finally:
            del os.environ["NVTE_PROJECT_BUILDING"]
        vars(module)["load_framework_extension"] = lambda framework: None


def _submodule_or_kernel(package: ModuleType, name: str) -> Any:
    """The package re-exports the extension with `import *`, which misses the kernels that we lack."""
    if PathFinder.find_spec(name, package.__path__):
        return importlib.import_module(f"{package.__name__}.{name}")
    return getattr(sys.modules["transformer_engine_torch"], name)


class _GpuOnlyLoader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return standins.KernelModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        module.__path__ = []


class _Finder(MetaPathFinder):
    """Sends every import of TE to `RewritingLoader`, or to an empty stand-in for a module that only a GPU can use."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] != "transformer_engine":
            return None
        if fullname == "transformer_engine.jax":
            raise ImportError("The reference kernels serve TE's PyTorch side only.")
        if fullname.startswith(_GPU_ONLY):
            return ModuleSpec(fullname, _GpuOnlyLoader())
        spec = PathFinder.find_spec(fullname, path)
        if spec and spec.origin:
            spec.loader = RewritingLoader(fullname, spec.origin)
        return spec
