"""The four runs that show a loop to be guarded: plain, guarded, with faults, and plain without the lost updates.

A *set-up* is a function that trains as somebody's script would. It knows its `Trial`, and nothing of the guards.
"""

import math
import os
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import guardtrain
from guardtrain.loops.script.attach import Attachment
from tests.support.cli import events, summary
from tests.support.toy import read_lines

STEPS, BAD_ACTIVATION, BAD_WEIGHT = 25, 6, 22
CLIP = 0.05
"""Below every gradient norm, so that a norm from after clipping would be wrong."""


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def last_rank():
    return dist.get_world_size() - 1 if dist.is_initialized() else 0


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow, self.dropout = nn.Linear(12, 24), nn.Linear(24, 12), nn.Dropout(0.1)

    def branch(self, x):
        return self.narrow(self.wide(x).tanh())

    def forward(self, x):
        return x + self.dropout(self.branch(x))


class Tower(nn.Module):
    def __init__(self, layer=Layer, inputs=6, outputs=2):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.layers = nn.Linear(inputs, 12), nn.Sequential(layer(), layer(), layer())
        self.last = nn.Linear(12, outputs)

    def forward(self, x):
        return self.last(self.layers(self.first(x)))


def batch(step, part=0):
    x = torch.randn(16, 6, generator=torch.Generator().manual_seed(100 * step + part))
    return x, x[:, :2] * x[:, 2:4]


def loss_on(model, step, part=0, dtype=torch.float32):
    x, y = batch(step, part)
    return F.mse_loss(model(x.to(dtype)).float(), y)


def shard(weight):
    weight = getattr(weight, "ds_tensor", weight).detach()
    return weight.to_local() if hasattr(weight, "to_local") else weight


class Trial:
    def __init__(self, folder=None, faults_on=None, leave_out=(), finds=True, steps=STEPS):
        """With `finds` the guards must find the model, as under `guardtrain run`. Otherwise `attach` is told."""
        self.folder, self.leave_out, self.finds, self.length = folder, leave_out, finds, steps
        self.pending = {BAD_ACTIVATION, BAD_WEIGHT} if faults_on == rank() else set()
        self.step, self.calls, self.losses, self.norms = 0, 0, {}, {}

    def run(self, setup):
        with ExitStack() as self.guarding:
            if self.folder and self.finds:
                self.guarding.enter_context(Attachment(os.fspath(self.folder), None, [], 0))
            setup(self)
        self.weights = [shard(weight).clone() for weight in self.model.parameters()]
        if dist.is_initialized():
            dist.barrier()
        return self

    def watch(self, model, where="layers.1"):
        """Call it before the model is wrapped."""
        self.model, self.where = model, where
        if self.pending:
            self.block = model.get_submodule(where)
            next(m for m in self.block.modules() if isinstance(m, nn.Linear)).register_forward_hook(
                self.spoil
            )
        for module in model.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(lambda *_: setattr(self, "calls", self.calls + 1))
        return model

    def spoil(self, module, args, output):
        return output * math.nan if torch.is_grad_enabled() and self.strikes(BAD_ACTIVATION) else None

    def strikes(self, step):
        is_due = self.step == step and step in self.pending
        self.pending -= {step} if is_due else set()
        return is_due

    def steps(self, model, optimizer):
        if self.folder and not self.finds:
            self.guarding.enter_context(guardtrain.attach(model, optimizer, self.folder))
        for step in range(self.length):
            self.step = step
            yield step
            if self.strikes(BAD_WEIGHT):
                next(w for w in map(shard, self.block.parameters()) if w.numel()).view(-1)[0] = math.nan

    def drop_gradients_if_left_out(self, optimizer, *_):
        for group in optimizer.param_groups if self.step in self.leave_out else ():
            for weight in group["params"]:
                weight.grad = None

    def updating(self, optimizer):
        if self.leave_out:
            optimizer.register_step_pre_hook(self.drop_gradients_if_left_out)
        return optimizer

    def adamw(self, weights):
        return self.updating(torch.optim.AdamW(weights, 1e-2))

    def note(self, loss=None, norm=None):
        """This rank's loss, and the norm of the whole gradient before clipping."""
        for record, value in ((self.losses, loss), (self.norms, norm)):
            if value is not None:
                record[self.step] = torch.as_tensor(value).item()


def same(first, second):
    return all(map(torch.equal, first.weights, second.weights))


def acted(folder):
    return [event for event in events(folder) if event["action"] != "log"]


def lost_updates(folder):
    return {s for e in acted(folder) for s in range(e.get("restored_step") or e["step"], e["step"] + 1)}


def check_healthy(setup, folder, finds=True, tolerance=1e-3, steps=5):
    """A few steps are enough beside `check_faults`, whose run goes on past the checks and the snapshot of step 20."""
    plain, guarded = Trial(steps=steps).run(setup), Trial(folder, finds=finds, steps=steps).run(setup)
    assert same(plain, guarded) and (plain.calls, plain.losses) == (guarded.calls, guarded.losses)
    assert events(folder) == [] and "watch_failures" not in summary(folder), events(folder)
    assert (summary(folder)["status"], summary(folder)["steps"]) == ("finished", steps)

    losses = [plain.losses] * (last_rank() + 1)
    if dist.is_initialized():
        dist.all_gather_object(losses, plain.losses)
    losses = list(filter(None, losses))
    rows = read_lines(folder / "metrics.jsonl")
    assert losses and plain.norms and [row["step"] for row in rows] == list(range(steps))
    for step, row in enumerate(rows):
        loss, norm = sum(each[step] for each in losses) / len(losses), plain.norms.get(step, math.nan)
        assert row["train/loss"] == pytest.approx(loss, tolerance), (row, loss)
        assert not math.isfinite(norm) or row["grad_norm/total"] == pytest.approx(norm, tolerance), (
            row,
            norm,
        )


def check_faults(setup, folder, finds=True, on=None):
    on = last_rank() if on is None else on
    faulty = Trial(folder, on, finds=finds).run(setup)
    skip, rollback = events(folder)
    assert (skip["step"], skip["action"], skip["phase"]) == (BAD_ACTIVATION, "skip", "forward"), skip
    assert (rollback["action"], rollback["restored_step"]) == ("rollback", 20), rollback
    assert rollback["step"] in (BAD_WEIGHT, BAD_WEIGHT + 1)
    for event in (skip, rollback):
        assert event["ranks"] == [on] and (rank() != on or faulty.where in event["where"]), event
    assert "watch_failures" not in summary(folder), summary(folder)
    assert same(faulty, Trial(leave_out=lost_updates(folder)).run(setup))


def check(setup, folder, finds=True, tolerance=1e-3):
    check_healthy(setup, folder / "healthy", finds, tolerance)
    check_faults(setup, folder / "faulty", finds)
