"""Private names of torch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule as OptimizedModule
from torch._dynamo.eval_frame import DisableContext
from torch._dynamo.utils import counters
from torch.autograd.graph import Node
from torch.distributed.distributed_c10d import _get_default_store, _world
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.fsdp._flat_param import FlatParameter
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.loss import _Loss
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.hooks import RemovableHandle

from guardtrain.compat.patching import assign, replaced

Convolution, Loss, NormWithStatistics = _ConvNd, _Loss, _NormBase
WRAPPER_LEVELS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""What compiling, activation checkpointing and FSDP1 add to qualified names."""

# Tensors


def is_transforming() -> bool:
    """Whether the call is inside `vmap`, `jvp` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def foreach_norm(tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
    return torch._foreach_norm(list(tensors), 2, dtype)


@torch.no_grad()
def foreach_scale(tensors: Sequence[Tensor], factor: float) -> None:
    if tensors:
        torch._foreach_mul_(list(tensors), factor)


def foreach_copy(targets: Sequence[Tensor], sources: Sequence[Tensor], non_blocking: bool = False) -> None:
    if targets and {*map(type, sources)} <= {Tensor, nn.Parameter}:
        torch._foreach_copy_(list(targets), list(sources), non_blocking)
    else:  # a subclass may know only the plain operation
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking)


is_wrapped_by_vmap: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor


def put_back(target: Tensor, source: Tensor, non_blocking: bool = False) -> None:
    """A copy that autograd does not see. A script may still hold a graph, as a GAN does for its generator."""
    with torch.autograd._unsafe_preserve_version_counter(() if target.is_inference() else target):
        target.copy_(source, non_blocking=non_blocking)


def version(tensor: Tensor) -> int:
    """It rises with each write in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_symbolic_zero(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory. Unlike `to_local`, it adds nothing to the autograd graph."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)


def shard_offset(tensor: DTensor) -> tuple[int, ...]:
    return tuple(
        compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)[1]
    )


def cpu_has_fast_bf16() -> bool:
    return (
        torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        and torch.cpu._is_avx512_bf16_supported()
    )


# Modules. These dictionaries are the module's own, so writing to them changes it.


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


@contextmanager
def flat_weights_by_name(module: nn.Module) -> Iterator[None]:
    """During a pass, FSDP1 gives a module views of one flat weight as plain attributes. List them as its weights."""
    with ExitStack() as undo:
        for member in module.modules():
            own, weights = vars(member), member._parameters
            views = {
                n: v for n, v in own.items() if isinstance(v, Tensor) and isinstance(v._base, FlatParameter)
            }
            others = {n: w for n, w in weights.items() if not isinstance(w, FlatParameter)}
            if views or len(others) < len(weights):
                undo.callback(own.update, views, _parameters=weights)
                own["_parameters"] = others | {name: own.pop(name) for name in views}
        yield


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_pre_hooks, module._forward_hooks


def has_forward_hooks(module: nn.Module) -> bool:
    """Its own, or those of all modules."""
    return bool(module._forward_hooks or nn.modules.module._global_forward_hooks)


def keeps_graph() -> bool:
    """Whether the backward pass that is running may run again, with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def persistent_buffer_names(module: nn.Module) -> set[str]:
    return module._buffers.keys() - module._non_persistent_buffers_set


# Autograd


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def will_run(node: Node) -> bool:
    return torch._C._will_engine_execute_node(node)


def node_number(node: Node) -> int:
    return node._sequence_nr()


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def reaches_before(roots: Sequence[Tensor], number: int) -> bool:
    """Whether their graph has a node with a lower number."""
    nodes = [root.grad_fn for root in roots if root.grad_fn]
    seen = set(nodes)
    for node in nodes:
        fresh = {each for each, _ in node.next_functions if each} - seen
        seen |= fresh
        nodes += fresh
    return any(node_number(node) < number for node in nodes)


# Modes


def without_dispatch_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def without_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


@contextmanager
def without_any_modes() -> Iterator[None]:
    with without_function_modes(), without_dispatch_modes():
        yield


def is_in_custom_function() -> bool:
    """Whether this is the forward pass of a custom autograd Function. Only that turns forward gradients off."""
    return not torch._C._is_fwd_grad_enabled()


def is_writing(operation: Any) -> bool:
    return operation._schema.is_mutable


def base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def is_conversion(operation: Any) -> bool:
    return operation is torch.ops.aten._to_copy.default


# The compiler


def uncompiled(module: OptimizedModule) -> nn.Module:
    return module._orig_mod


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` was called."""
    return module._compiled_call_impl is not None


def forget_compiled_call(module: nn.Module) -> None:
    vars(module).pop("_compiled_call_impl", None)


def call_uncompiled(module: nn.Module) -> Callable[[], None]:
    """Take back `torch.compile(module)` and `module.compile()`. Returns a function that undoes that."""
    own = vars(module)
    before: dict[str, Any] = {
        name: own[name] for name in ("_compiled_call_impl", "dynamo_ctx") if name in own
    }
    forget_compiled_call(module)
    if isinstance(module, OptimizedModule):
        before["forward"], own["dynamo_ctx"] = module.forward, DisableContext()
        module._initialize()
    return lambda: own.update(before)


def has_compiled_forward(module: nn.Module) -> bool:
    forward = getattr(module, "forward", None)
    # `torch.compiler.disable`, which TE puts on its modules, leaves the same mark and one more.
    is_wrapped = isinstance(module, OptimizedModule) or hasattr(forward, "_torchdynamo_orig_callable")
    return is_wrapped and not getattr(forward, "_torchdynamo_disable", False)


def has_compiled() -> bool:
    """Whether this process has compiled anything, which may be a function that no module shows."""
    return counters["stats"]["unique_graphs"] > 0


def allow_recompiles(count: int) -> None:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, count)


def compile_with_inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    return torch._inductor.compile(graph, inputs)


# Optimizers and mixed precision


def has_step_hooks(optimizer: Any) -> bool:
    """A wrapper that never called `Optimizer.__init__` has none, or shows those of the optimizer inside it."""
    return "_optimizer_step_post_hooks" in vars(optimizer)


def count_step_hooks(optimizer: Any) -> int:
    return len(vars(optimizer).get("_optimizer_step_post_hooks", ()))


def mark_as_stepped(optimizer: Any) -> None:
    """A scheduler warns if it steps before its optimizer has."""
    optimizer._opt_called = True


def first_after_step(optimizer: Optimizer, hook: Callable[..., None]) -> RemovableHandle:
    """`register_step_post_hook`, ahead of the hooks that the optimizer has already."""
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    return handle


def unscales_in_its_step(optimizer: Optimizer) -> bool:
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def scale_of(scaler: torch.amp.GradScaler) -> Tensor | float:
    """With no wait for the device."""
    return 1.0 if scaler._scale is None else scaler._scale


def forget_step(scaler: torch.amp.GradScaler) -> None:
    """Make a scaler forget the gradients that it has seen in this step, and keep its scale."""
    if scaler._scale is not None:
        scaler.update(scaler.get_scale())


def remember_step(scaler: torch.amp.GradScaler) -> Callable[[], None]:
    """Returns a function that undoes `forget_step`: the scaler again knows which gradients it has unscaled."""
    seen = scaler._per_optimizer_states
    return lambda: setattr(scaler, "_per_optimizer_states", seen)


# Checkpoints

CHECKPOINT_METADATA = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "ChunkStorageMetadata", "TensorStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}
"""What the pickled `.metadata` of a checkpoint of tensors names, by module, beside dtypes and a path."""


# Several ranks


def collectives_so_far() -> int | None:
    """How many collectives this rank has begun, in all process groups. Not every back end counts them."""
    try:
        return sum(group._get_sequence_number_for_group() for group in _world.pg_map)  # type: ignore[attr-defined]
    except RuntimeError:
        return None


def store() -> torch.distributed.Store:
    """The key-value store through which the ranks met. It works whatever collective they are in."""
    return _get_default_store()


def abort_collectives() -> None:
    """Break this rank's connections, so that the collectives in which the others wait for it fail."""
    for group in list(_world.pg_map):
        with suppress(RuntimeError):  # gloo ignores `abort`, and closes its connections when a wait runs out
            group.recv_anysource([torch.zeros(1)], 2**30).wait(timedelta(milliseconds=1))
        group.abort()


def replicated_by_ddp(model: nn.Module) -> set[int]:
    """The ids of the weights that DDP keeps equal on all ranks. Over fewer, it may wrap a slice or a stage."""
    return {
        id(weight)
        for wrapper in model.modules()
        if isinstance(wrapper, DistributedDataParallel)
        and wrapper.process_group.size() == torch.distributed.get_world_size()
        for weight in wrapper._module_parameters
    }


def data_parallel_ranks(model: nn.Module) -> int:
    """Among how many ranks DDP or FSDP2 divides a batch."""
    sizes = [
        each.process_group.size() for each in model.modules() if isinstance(each, DistributedDataParallel)
    ]
    return max([*sizes, *(group.mesh_info.mesh.size() for group in _fsdp_groups(model))], default=1)


def has_uneven_inputs(model: nn.Module) -> bool:
    """Whether DDP is inside a `Join`, under which a rank may stop stepping before the others."""
    return any(
        isinstance(each, DistributedDataParallel) and each._join_config.enable for each in model.modules()
    )


def _fsdp_states(model: nn.Module) -> list[Any]:
    return [unit._get_fsdp_state() for unit in model.modules() if isinstance(unit, FSDPModule)]


def _fsdp_groups(model: nn.Module) -> list[Any]:
    return [group for state in _fsdp_states(model) for group in state._fsdp_param_groups]


def summed_ranks(model: nn.Module) -> float:
    """By what factor FSDP2 has been told to exceed the mean of the ranks' gradients."""
    group = next(iter(_fsdp_groups(model)), None)
    if group is None or not group.gradient_divide_factor:
        return 1
    return group.mesh_info.mesh.size() / group.gradient_divide_factor


@contextmanager
def without_mixed_precision(model: nn.Module) -> Iterator[None]:
    """FSDP2 gathers the weights in the dtype of their shards. Enter and leave it while they are sharded."""
    with ExitStack() as undo:
        for state in _fsdp_states(model):
            undo.enter_context(replaced(state, "_mp_policy", MixedPrecisionPolicy()))
        for group in _fsdp_groups(model):
            undo.callback(group._init_mp_dtypes)
            undo.enter_context(replaced(group, "mp_policy", MixedPrecisionPolicy()))
            group._init_mp_dtypes()
            for weight in group.fsdp_params:
                undo.callback(_drop_gathered, weight)
                _drop_gathered(weight)
        yield


def _drop_gathered(weight: Any) -> None:
    """FSDP2 reuses the tensors of its first gather, and with them their dtype."""
    assign(weight, "all_gather_outputs", [])
    vars(weight).pop("_unsharded_param", None)


def expect_backward(model: DistributedDataParallel, loss: Tensor) -> Tensor:
    """Do what DDP does at the end of its forward pass, so that the backward pass of `loss` is reduced."""
    return model._post_forward(loss)
