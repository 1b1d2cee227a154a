"""Trains a user's own block, or their whole model.

Unlike ours, their code is built for real on the CPU and then sharded. So it keeps its own initial weights,
buffers and ties, and need not work on the meta device. It runs under autocast, and need not cast for itself.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from guardtrain.numerics import rng
from guardtrain.trainer import contract
from guardtrain.trainer.config import RunConfig, Spec
from guardtrain.trainer.models import weights
from guardtrain.trainer.models.layers import Linear, at_least_fp32
from guardtrain.trainer.module import LlamaModule, TrainingModule
from guardtrain.trainer.objects import construct, instantiate, resolve, with_objects

_CPU = torch.device("cpu")
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def build_module(run: RunConfig, initial_weights: weights.Source | None = None) -> TrainingModule:
    """The module that the config asks for: our Llama, our Llama with the user's blocks, or the user's model."""
    if run.model.own_key == "module":
        return OwnModel(run)
    return (OwnBlocks if run.model.own_key else LlamaModule)(run, initial_weights)


def build_own(key: str, spec: Spec, run: RunConfig, layer_index: int | None = None) -> nn.Module:
    """Call `_target_` with the other entries, and with those of the run's settings that it names.

    Its random draws depend on the seed and the layer alone, so all ranks build the same.
    """
    model = run.model if layer_index is None else run.model.of_layer(layer_index)
    offered = dict(model) | {"config": model, "seq_len": run.data.seq_len, "head_dim": model.head_size}
    offered = {name: value for name, value in offered.items() if name not in ("block", "module", "check")}
    offered |= {} if layer_index is None else {"layer_index": layer_index}
    factory, options = resolve(key, spec)
    with contract.explaining(key, "cannot be built"), rng.forked(_CPU), torch.device(_CPU):
        rng.seed(f"{run.seed}/own/{layer_index}", _CPU)
        signature = inspect.signature(factory)
        arguments = {name: offered[name] for name in signature.parameters if name in offered}
        arguments |= with_objects(key, options, instantiate)
        construct(key, signature.bind, **arguments)
        module = factory(**arguments)
        contract.check_weights(key, module)
        _finish_weights(module, "" if layer_index is None else f"blocks.{layer_index}", run)
    return module.train()


def _finish_weights(module: nn.Module, prefix: str, run: RunConfig) -> None:
    """Cast the weights to fp32, and initialise any of our own layers that the user's code contains.

    Ours are built as NaN and filled later, which matters for a subclass of our block.
    """
    first_values = weights.random_weights(run.model, run.seed)
    for path, layer in module.named_modules(prefix=prefix):
        for name, weight in layer.named_parameters(path, recurse=False):
            if isinstance(layer, Linear) and weight.isnan().all():
                weight.data = first_values(name, weight.shape)
            elif weight.is_floating_point():
                weight.data = weight.data.float()


def _autocast(run: RunConfig, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16, enabled=run.trainer.precision == "bf16")


def _repeatable(block: nn.Module, device: torch.device) -> Callable[[Tensor], Any]:
    """Wrap `block` so that activation checkpointing recomputes it with the first call's buffers and random state.

    The recomputation runs on copies of the buffers. `Buffers.restore` would not do here: it writes in place,
    and backward may still need the values that it overwrites.
    """
    buffers, streams = {name: buffer.clone() for name, buffer in block.named_buffers()}, rng.capture(device)
    calls = itertools.count()

    def call(x_BTD: Tensor) -> Any:
        if next(calls) == 0:
            return block(x_BTD)
        with rng.forked(device):
            rng.restore(streams, device)
            return functional_call(
                block, {name: buffer.clone() for name, buffer in buffers.items()}, (x_BTD,)
            )

    return call


class OwnBlocks(LlamaModule):
    """Our embedding and head, around blocks of `model.block`."""

    def __init__(self, run: RunConfig, initial_weights: weights.Source | None = None) -> None:
        super().__init__(run, initial_weights)
        ours = nn.ModuleDict({"embed": self.embed, "head": self.head}).to_empty(device=_CPU)
        self.tie()
        weights.fill(self if run.model.pretrained else ours, run.model, self._initial_weights)

    def new_block(self, index: int) -> nn.Module:
        return build_own("model.block", self.config.block, self.run, index)

    def run_block(self, block: nn.Module, x_BTD: Tensor, recompute: Callable[..., Tensor] | None) -> Tensor:
        call = _repeatable(block, x_BTD.device) if recompute else block

        def run(x_BTD: Tensor) -> Tensor:
            with _autocast(self.run, x_BTD.device):
                return contract.hidden_state(call(x_BTD), x_BTD).to(x_BTD.dtype)

        return recompute(run, x_BTD) if recompute else run(x_BTD)

    def place(self, device: torch.device) -> None:
        self.to(device)
        if self.fp8:
            self.fp8.create_state(self)
        contract.check_passes(self, self.run, device)


class OwnModel(TrainingModule):
    """`model.module`, under the name `model`."""

    def __init__(self, run: RunConfig) -> None:
        super().__init__()
        self.run = run
        self.model = build_own("model.module", run.model.module, run)

    def named_blocks(self) -> dict[str, nn.Module]:
        first_names: dict[nn.Module, str] = {}
        for name, block in _members("model", self.model):
            first_names.setdefault(block, name)
        return {name: block for block, name in first_names.items() if any(True for _ in block.parameters())}

    def forward(self, tokens_BT: Tensor, targets_BT: Tensor | None = None) -> Tensor:
        with _autocast(self.run, tokens_BT.device):
            output = self.model(tokens_BT.contiguous())
        logits_BTV = at_least_fp32(contract.logits(output, tokens_BT, self.run.model.vocab_size))
        if targets_BT is None:
            return logits_BTV
        return F.cross_entropy(logits_BTV.flatten(0, 1), targets_BT.flatten(), reduction="none").view_as(
            targets_BT
        )

    def place(self, device: torch.device) -> None:
        self.to(device)
        contract.check_passes(self, self.run, device)


def _members(name: str, parent: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The blocks under `parent`, with their names.

    A block is a numbered member of a list that has layers of its own. That tells it from an embedding or a
    head.
    """
    for key, child in parent.named_children():
        is_called = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(parent, _LISTS) and key.isdigit() and is_called and any(True for _ in child.children()):
            yield f"{name}.{key}", child
        else:
            yield from _members(f"{name}.{key}", child)
