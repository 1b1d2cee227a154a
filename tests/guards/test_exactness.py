"""A healthy run is untouched, and recovery is exact: bit for bit, with dropout and batch norm on."""

import itertools

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

import guardtrain
from guardtrain import Fault, Recovery, default_guards
from tests.support.toy import LeaveOut, Toy, assert_same, batches, fit


def fp16():
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))}


# name: the module's options and a function that makes the trainer's
SETUPS = {
    "plain": ({}, dict),
    "accumulation": ({}, lambda: {"accumulate_grad_batches": 3}),
    "bf16-mixed": ({}, lambda: {"precision": "bf16-mixed"}),
    "16-mixed": ({}, lambda: fp16() | {"gradient_clip_val": 1.0, "accumulate_grad_batches": 2}),
    "16-mixed fused": ({"optimizer": "fused"}, fp16),
    "clip norm fused": ({"optimizer": "fused"}, lambda: {"gradient_clip_val": 0.5}),
    "clip value": (
        {"optimizer": "sgd"},
        lambda: {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
    ),
    "scheduler": ({"scheduler": True}, dict),
    "frozen, unused, tied": ({"odd_parameters": True}, dict),
    "dicts": ({"as_dict": True}, lambda: {"data": batches(nested=True)}),
    "checkpointing": ({"checkpointing": False}, dict),
    "reentrant checkpointing": ({"checkpointing": True}, dict),
    "several epochs": ({}, lambda: {"data": batches(5), "accumulate_grad_batches": 2}),
    "validation": ({}, lambda: {"val": batches(2, seed=1), "val_check_interval": 4}),
}


def faults():
    return [
        Fault(target="activation", where="blocks.1", step=0),
        Fault(target="activation_gradient", where="blocks.0.up", step=1, kind="inf", lasting=True, until=1),
        Fault(target="batch", step=3),
        Fault(target="weight", where="blocks.2.down.weight", step=7),
        Fault(target="activation", where="first", step=9, kind="-inf"),
    ]


def check(make_module, options, is_scaled=False):
    def guards():
        probe = guardtrain.DivergenceProbe(modules="blocks.*", every_n_steps=5)
        return default_guards(
            Recovery(snapshot_every_n_steps=4), guardtrain.DriftGuard(every_n_steps=3), probe
        )

    healthy = fit(make_module(), guards(), **options())
    assert healthy.events == []
    assert_same(healthy, fit(make_module(), **options()))

    # Under a GradScaler, bad gradients beside a sound loss are the scaler's business.
    planted = [fault for fault in faults() if not (is_scaled and fault.target == "activation_gradient")]
    faulty = fit(make_module(), [*planted, *guards()], **options())
    expected = [(0, "retry"), (1, "skip"), (3, "skip"), (7, "rollback"), (9, "retry")]
    assert faulty.actions == [action for action in expected if not (is_scaled and action[0] == 1)]
    assert faulty.left_out >= {3, 4, 5, 6, 7}
    assert faulty.trainer.global_step == 12
    assert_same(faulty, fit(make_module(), [LeaveOut(faulty.left_out)], **options()))


@pytest.mark.parametrize("name", SETUPS)
def test_matrix(name):
    module_options, options = SETUPS[name]
    check(lambda: Toy(**module_options), options, is_scaled="16-mixed" in name and "bf16" not in name)


def test_with_a_logger(tmp_path):
    check(Toy, lambda: {"logger": CSVLogger(tmp_path), "log_every_n_steps": 1})


@pytest.mark.parametrize("whole", [True, False], ids=["whole module", "each block"])
def test_compiled(whole):
    def make():
        torch._dynamo.reset()
        module = Toy()
        if whole:
            module.log = lambda *args, **kwargs: None  # torch cannot compile Lightning's
            return torch.compile(module, backend="aot_eager")
        module.blocks = torch.nn.ModuleList(
            torch.compile(b, backend="aot_eager", fullgraph=True) for b in module.blocks
        )
        return module

    clean = fit(make())
    healthy = fit(make(), default_guards())
    assert healthy.events == []
    assert_same(healthy, clean)
    planted = [
        Fault(target="gradient", where="first.weight", step=2),
        Fault(target="batch", step=4),
        Fault(target="weight", where="last.weight", step=8),
    ]
    faulty = fit(make(), [*planted, *default_guards(Recovery(snapshot_every_n_steps=6))])
    assert faulty.actions == [(2, "retry"), (4, "skip"), (8, "rollback")]
    assert_same(faulty, fit(make(), [LeaveOut({4, 6, 7, 8})]))


def test_guards_do_not_break_a_compiled_graph():
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    module = Toy()
    module.forward = torch.compile(module.forward, backend=count, fullgraph=True)
    assert fit(module, default_guards(guardtrain.DriftGuard(every_n_steps=2))).events == []
    assert len(graphs) == 1


@pytest.mark.parametrize("order", list(itertools.islice(itertools.permutations(range(8)), 0, None, 9973)))
def test_any_order(order):
    guards = default_guards()
    outcome = fit(Toy(), [*(guards[i] for i in order), *faults()])
    assert [(e["action"], e["where"], e["cause"]) for e in outcome.events] == [
        ("retry", "blocks.1", "transient"),
        ("skip", "blocks.0.up", "state"),
        ("skip", None, "batch"),
        ("rollback", "blocks.2.down.weight", "state"),
        ("retry", "first", "transient"),
    ]


@pytest.mark.parametrize("name", ["NonFiniteGuard", "BlowupGuard", "SpikeGuard", "Recovery", "Diagnosis"])
def test_each_recovering_guard_works_alone(name):
    outcome = fit(Toy(), [getattr(guardtrain, name)(), *faults()])
    assert [action for _, action in outcome.actions] == ["retry", "skip", "skip", "rollback", "retry"]
    assert_same(outcome, fit(Toy(), [LeaveOut(outcome.left_out)]))
