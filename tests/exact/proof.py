"""The proof of exact recovery that every loop with retries shares, in one process and on two ranks."""

from dataclasses import replace

import pytest
import torch

from guardtrain import DivergenceProbe, DriftGuard, Fault, Recovery, default_guards
from guardtrain.numerics import shards
from tests.support.loops import LitNet, Net, Run
from tests.support.toy import LeaveOut, assert_same, fit, read_lines

STEPS = 17
FAULTS = (
    ("retry", Fault(target="activation", where="blocks.1", step=0, rank=1)),
    (
        "skip",
        Fault(
            target="activation_gradient",
            where="blocks.0.up",
            kind="inf",
            step=1,
            until=1,
            lasting=True,
            rank=0,
        ),
    ),
    ("retry", Fault(target="activation_gradient", where="blocks.1.up", step=2, rank=1)),
    ("retry", Fault(target="gradient", where="blocks.0.up.weight", kind="scale", step=3, rank=0)),
    ("skip", Fault(target="batch", step=5, rank=1)),
    ("retry", Fault(target="activation", where="first", kind="-inf", step=6, rank=1)),
    ("rollback", Fault(target="weight", where="first.weight", step=9, rank=1)),
    ("rollback", Fault(target="optimizer_state", where="blocks.1.down.weight", kind="inf", step=15, rank=1)),
)
"""Each with the action that it calls for. In one process, all strike rank 0."""
SPOILED_BUFFER = 7
"""The step in which `in_loop` adds a fault that `Fault` cannot plant."""


def prove(train, root, *, is_scaled=False, is_compiled=False, state="exp_avg", also=()):
    """`train` takes a folder, and either `guards` or the steps to `leave_out`.

    `also` has the events of faults that `train` plants by itself.
    """
    spared = set()
    if is_scaled:  # bad gradients beside a sound loss are the scaler's to handle
        spared |= {"gradient", "activation_gradient"}
    if is_compiled:  # the fault would be compiled into the graph
        spared |= {"activation", "activation_gradient"}
    planted = [
        (action, replace(fault, state=state, rank=fault.rank % shards.world_size()))
        for action, fault in FAULTS
        if fault.target not in spared
    ]
    probe = [] if is_compiled else [DivergenceProbe("blocks.*", every_n_steps=7), DriftGuard(every_n_steps=4)]
    guards = default_guards(Recovery(snapshot_every_n_steps=4), *probe)

    faulty = train(root / "faulty", guards=[*(fault for _, fault in planted), *guards])
    expected = sorted([*((fault.step, action, [fault.rank]) for action, fault in planted), *also])
    assert [(event["step"], event["action"], event["ranks"]) for event in faulty.events] == expected, (
        faulty.actions
    )
    first, second = (event["restored_step"] for event in faulty.events[-2:])
    assert first == 8 and second > 10, "or the second rollback would hide what the first has left"
    assert (faulty.summary["status"], faulty.summary["steps"]) == ("finished", STEPS)
    assert "watch_failures" not in faulty.summary
    assert_same(faulty, train(root / "oracle", leave_out=faulty.left_out))

    if shards.world_size() == 1:  # two ranks are slow, and the sound steps above show the same there
        healthy = train(root / "healthy", guards=guards)
        assert healthy.events == []
        assert_same(healthy, train(root / "clean"))


def in_loop(loop, root, **settings):
    """In one of the four loops of `tests.support.loops`."""

    def train(folder, **options):
        run = Run(
            steps=STEPS, model=LitNet() if loop == "lightning" else Net(), root=folder, **settings, **options
        )
        if folder.name == "faulty" and shards.rank() == 0:
            spoil_a_buffer_once(run)
        return run.under(loop)

    is_scaled = settings.get("precision") == "16-mixed"
    also = [(SPOILED_BUFFER, "retry", [0])]
    prove(train, root, is_scaled=is_scaled, is_compiled=settings.get("compile"), also=also)
    if is_scaled:  # the gradient's norm is logged without the scale
        Run(default_guards(), 1, settings["accumulate"], root=root / "unscaled").under(loop)
        ours, theirs = (read_lines(root / name / "metrics.jsonl")[0] for name in ("healthy", "unscaled"))
        assert ours["grad_norm/total"] == pytest.approx(theirs["grad_norm/total"], rel=0.02)


def spoil_a_buffer_once(run):
    model, due = run.model, [run.batch(SPOILED_BUFFER * run.accumulate)["y"]]

    def loss(output, y):
        if due and torch.equal(y, due[0]):
            model.blocks[0].norm.running_mean.data[0] = torch.nan
            due.clear()
        return Net.loss(model, output, y)

    model.loss = loss


def in_lightning(make_module, make_options, root, **traits):
    """With what only Lightning's Trainer has. Each run gets a module and the Trainer's options anew."""

    def train(folder, guards=(), leave_out=()):
        callbacks = [LeaveOut(leave_out)] if leave_out else guards
        return fit(make_module(), callbacks, root=folder, max_steps=STEPS, **make_options())

    prove(train, root, **traits)
