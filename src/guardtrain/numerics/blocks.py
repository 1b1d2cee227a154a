"""Finding the blocks of any model, and hooking into them without changing what they compute."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from guardtrain.compat import pytorch

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_WRAPPING = (
    *("torch._dynamo.", "torch.nn.parallel.", "torch.distributed.fsdp.fully_sharded_data_parallel"),
    *("deepspeed.", "megatron.", "lightning.fabric."),
)
_INSIDE = ("_orig_mod", "module", "_fsdp_wrapped_module", "_forward_module")
"""The libraries that wrap a whole model, and what they call it."""
FUSED_IN_EVAL = (nn.TransformerEncoderLayer, nn.MultiheadAttention)


class Models(nn.Module):
    """Holds the models of a script that trains several."""


def plain_name(name: str) -> str:
    """A qualified name without the levels that compilation and checkpointing wrappers add."""
    return ".".join(p for p in name.split(".") if p not in pytorch.WRAPPER_LEVELS)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of `torch.compile`, data parallelism and precision, whose names users know."""
    children = pytorch.own_children(model)
    is_librarys = any(kind.__module__.startswith(_WRAPPING) for kind in type(model).__mro__)
    inner = next((children[name] for name in _INSIDE if name in children), None)
    return unwrapped(inner) if is_librarys and inner is not None else model


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): weight for name, weight in module.named_parameters()}


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Modules by plain name. Of a wrapper and what it wraps, the wrapper is kept, unless that is FSDP1's, outside
    which the weights are not gathered."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if not isinstance(module, FullyShardedDataParallel):
            found.setdefault(plain_name(name), module)
    return found


def matches(pattern: str, name: str) -> bool:
    """A glob over qualified names, in which `*` stops at a dot."""
    return re.fullmatch(re.escape(pattern).replace(r"\*", "[^.]*").replace(r"\?", "[^.]"), name) is not None


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Cut a model into the members of its lists and sequences, and the parts around them."""

    def size(module: nn.Module) -> int:
        return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))

    total = size(model)
    blocks: dict[str, nn.Module] = {}

    def visit(prefix: str, parent: nn.Module) -> None:
        for name, child in parent.named_children():
            is_member = isinstance(parent, _CONTAINERS) and not isinstance(
                child, nn.ModuleList | nn.ModuleDict
            )
            holds_blocks = not is_member and any(isinstance(m, _CONTAINERS) for m in child.modules())
            if any(True for _ in child.children()) and (holds_blocks or size(child) > 0.9 * total):
                visit(f"{prefix}{name}.", child)
            else:
                blocks[plain_name(prefix + name)] = child

    visit("", model)
    return blocks


def block_of(name: str, blocks: Mapping[str, Any]) -> str | None:
    """The block that holds the module or parameter `name`."""
    while name and name not in blocks:
        name = name.rpartition(".")[0]
    return name or None


def with_parents(name: str | None) -> list[str]:
    """A module's name and those of its parents, innermost first: `a.b.c`, `a.b`, `a`."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]


def is_compiled_itself(module: nn.Module) -> bool:
    """Whether this module, or its forward, has been given to `torch.compile`."""
    return pytorch.is_compiled_in_place(module) or pytorch.has_compiled_forward(module)


def is_compiled(model: nn.Module) -> bool:
    return any(map(is_compiled_itself, model.modules()))


def hookable(module: nn.Module) -> set[nn.Module]:
    """The modules that take a hook with no effect on what runs.

    One inside a compiled graph would compile again, a scripted one refuses, and torch's encoder layer in
    eval mode would leave its fused path, which gives other numbers.
    """
    if (
        pytorch.is_compiled_in_place(module)
        or isinstance(module, torch.jit.ScriptModule)
        or has_fused_path(module)
    ):
        return set()
    children = () if pytorch.has_compiled_forward(module) else module.children()
    return {module}.union(*map(hookable, children))


def has_fused_path(module: nn.Module) -> bool:
    return isinstance(module, FUSED_IN_EVAL) and not module.training


def talks_to_other_ranks(module: nn.Module) -> bool:
    """Whether a pass holds a collective, so that one rank cannot run it alone."""
    return any(isinstance(member, nn.SyncBatchNorm) for member in module.modules())


@torch.compiler.disable
def _uncompiled(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


class Hook:
    """A module hook that stays out of compiled graphs and out of copies of the module.

    Inside a graph it would change what is fused, and so the run's rounding.
    """

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling() or self._function is None:
            return None
        return _uncompiled(self._function, *args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()
