"""The core needs a model and an optimizer: no step function, no loss and no framework."""

import subprocess
import sys
from types import SimpleNamespace

import torch
from torch import nn

from guardtrain.core.loop import Coverage, Loop
from guardtrain.guards.monitor import GradNormMonitor
from guardtrain.guards.recovery import Recovery
from guardtrain.guards.spike import SpikeGuard
from guardtrain.loops.session import Session
from guardtrain.numerics import shards
from tests.support.toy import read_lines


class Bare(Loop):
    name, precision, device, coverage = "bare", "32-true", torch.device("cpu"), Coverage(reruns=False)
    checkpoints = SimpleNamespace(latest_step=lambda: None)

    def __init__(self, model):
        self.model = self.outermost = model
        self.optimizer, self.steps = torch.optim.Adam(model.parameters(), 0.01), 0

    def step(self):
        return self.steps

    def optimizers(self):
        return [self.optimizer]


def train(model, root=None, spoil=lambda loop: None, left_out=()):
    """Without a `root` it is unguarded. `spoil` is called after each backward pass."""
    loop, session = Bare(model), Session()
    guards = [SpikeGuard(), GradNormMonitor(), Recovery(snapshot_every_n_steps=4)]
    engine = root and session.start(loop, guards, str(root), [], 1, shards.rank() == 0)
    for step in range(10):
        if engine:
            engine.begin_step()
        loop.optimizer.zero_grad()
        model(torch.full((2, 4), step / 10)).square().mean().backward()
        spoil(loop)
        if engine and not engine.before_update():
            engine.leave_out()
        elif step not in left_out:
            loop.optimizer.step()
        loop.steps += 1
        if engine:
            engine.end_step()
    session.stop()
    return list(model.parameters())


def layers(*names):
    torch.manual_seed(0)
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(4, 4))
    return model


def spoil_last_layer(loop):
    weight = loop.model[-1].weight
    if loop.steps == 2:
        weight.grad[0, 0] = torch.nan
    if loop.steps == 6:
        loop.optimizer.state[weight]["exp_avg"][0, 0] = torch.nan


def test_a_loop_that_shows_only_its_gradients_is_skipped_and_rolled_back_exactly(tmp_path):
    guarded = train(layers("a", "b"), tmp_path, spoil_last_layer)
    found = [(e["step"], e["action"], e["where"]) for e in read_lines(tmp_path / "events.jsonl")]
    assert found == [(2, "skip", "b.weight"), (6, "rollback", "b.weight")]
    assert all(map(torch.equal, guarded, train(layers("a", "b"), left_out={2, 4, 5, 6})))
    assert not any("train/loss" in row for row in read_lines(tmp_path / "metrics.jsonl"))


def test_it_imports_no_framework():
    modules = (
        "guardtrain.core.step, guardtrain.guards.spike, guardtrain.diagnosis.guard, guardtrain.remedies.guard"
    )
    program = f"import sys, {modules}; print({{'lightning', 'transformers'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
