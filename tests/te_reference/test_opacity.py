"""NVIDIA's kernels bypass torch's dispatcher, and so do ours. The diagnosis must find their faults anyway."""

import math
import sys

import lightning as L
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from benchmarks.harness import TINY, run
from guardtrain import default_guards
from guardtrain.te_reference import kernels
from tests.support.toy import fit


def test_no_mode_sees_inside_a_kernel(te):
    seen = []

    def note(self, func, types, args=(), kwargs=None):
        seen.append(func)
        return func(*args, **kwargs or {})

    x = torch.randn(4, 8)
    for mode, hook in ((TorchDispatchMode, "__torch_dispatch__"), (TorchFunctionMode, "__torch_function__")):
        with type("Watch", (mode,), {hook: note})():
            y = sys.modules["transformer_engine_torch"].swiglu(x, None)
            assert seen == []
            y.neg()
        assert seen.pop() and not seen


@pytest.fixture
def spoil(te, monkeypatch):
    """Makes the nth kernel that runs for a module write one bad value, forward or backward, at every pass."""
    armed = {"left": None}

    def spoiling(function):
        def kernel(*args):
            result = function(*args)
            if armed["left"] is not None:
                armed["left"] -= 1
                if armed["left"] == 0:
                    result.view(-1)[0] = armed["value"]
            return result

        return kernel

    monkeypatch.setattr(kernels, "_emit", spoiling(kernels._emit))  # the end of GEMMs, norms and activations

    def spoil(module, phase, nth=1, value=math.nan):
        def arm(*_):
            armed.update(left=nth, value=value)

        def disarm(*_):
            armed["left"] = None

        def arm_backward(module, args, output):
            node = (output[0] if isinstance(output, tuple) else output).grad_fn
            while node and not isinstance(node, torch.autograd.function.BackwardCFunction):
                node = node.next_functions[0][0]
            if node:
                node.register_prehook(arm)
                node.register_hook(disarm)

        if phase == "forward":
            module.register_forward_pre_hook(arm)
        module.register_forward_hook(disarm if phase == "forward" else arm_backward)

    return spoil


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(
    ("part", "nth"),
    [
        ("layernorm_mlp", 1),
        ("layernorm_mlp", 3),
        ("self_attention.layernorm_qkv", 1),
        ("self_attention.proj", 1),
    ],
)
def test_the_llamas_submodule_is_named(spoil, monkeypatch, phase, part, nth):
    from guardtrain.trainer.module import LlamaModule

    monkeypatch.setattr(
        LlamaModule, "on_train_start", lambda self: spoil(self.blocks[1].get_submodule(part), phase, nth)
    )
    job = (
        *TINY,
        "model.n_layers=3",
        "trainer.max_steps=1",
        "trainer.val_batches=1",
        "guards.probe.enabled=false",
    )
    event = run(*job).events[0]
    assert (event["action"], event["phase"], event["where"]) == ("skip", phase, f"blocks.1.{part}")


class Stack(L.LightningModule):
    """TE's layer with its defaults: LayerNorm, GELU, biases, dropout, and time first."""

    def __init__(self, te, reentrant=None):
        super().__init__()
        self.first, self.reentrant = nn.Linear(8, 32), reentrant
        self.layers = nn.ModuleList(te.TransformerLayer(32, 64, 2) for _ in range(3))
        self.norm, self.last = te.LayerNorm(32), te.Linear(32, 16)

    def training_step(self, batch):
        x = self.first(batch[0].view(8, 4, 8))
        for layer in self.layers:
            with set_checkpoint_early_stop(False):  # which cannot pass through the TorchScript of older TE
                x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return self.last(self.norm(x)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize(
    ("where", "phase", "reentrant", "value"),
    [
        ("layers.0.layernorm_mlp", "forward", None, math.nan),
        ("layers.0.layernorm_mlp", "forward", None, 1e30),
        ("layers.1.self_attention.proj", "forward", True, -math.inf),
        ("norm", "forward", None, 1e30),
        ("last", "forward", None, -math.inf),
        ("last", "backward", None, 1e30),
        ("layers.1.layernorm_mlp", "backward", None, -math.inf),
        ("layers.1.layernorm_mlp", "backward", False, math.nan),
        ("layers.1.layernorm_mlp", "backward", True, 1e30),
        ("layers.2.self_attention.layernorm_qkv", "backward", True, math.nan),
    ],
)
def test_the_submodule_of_anybodys_model_is_named(te, spoil, where, phase, reentrant, value):
    module = Stack(te, reentrant)
    spoil(module.get_submodule(where), phase, value=value)
    (event,) = fit(module, default_guards(), max_steps=1).events
    assert (event["phase"], event["where"]) == (phase, where)


def test_a_nan_that_only_passes_through_kernels_is_blamed_on_its_source(te):
    module = Stack(te)
    module.first.register_forward_hook(lambda module, args, y: y.log())
    (event,) = fit(module, default_guards(), max_steps=1).events
    assert (event["phase"], event["where"], event["operation"]) == ("forward", "first", "log")


def test_a_mask_that_a_kernel_is_given_is_not_blamed():
    class Fused(nn.Module):
        def forward(self, x, mask):
            with _disable_current_modes():
                return x * math.nan

    class Masked(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.first, self.attention = nn.Linear(8, 8), Fused()

        def training_step(self, batch):
            return self.attention(self.first(batch[0]), mask=torch.full((4, 4), -math.inf).triu(1)).mean()

        configure_optimizers = Stack.configure_optimizers

    (event,) = fit(Masked(), default_guards(), max_steps=1).events
    assert (event["where"], event["operation"]) == ("attention", "a kernel outside torch")
