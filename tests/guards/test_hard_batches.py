"""A spike that repeats is the data, and is applied. One that does not is a fault. Extra passes leave no trace."""

import copy
import itertools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import guardtrain
from guardtrain import BlowupGuard, Fault, Recovery, default_guards
from guardtrain.records.event import label
from tests.healthy.parts import Curve, mlp, regression
from tests.support.runs import actions, of_kind, train, train_unguarded
from tests.support.toy import Toy, assert_same, batches, fit

HARD = range(40, 100, 10)


def with_hard_batches(model=None, **changes):
    task = Curve()

    def batch(step):
        x, y = task()
        return x, y + 10 * (step in HARD)

    return regression(model or mlp(8, 16, 1), task, batch=batch, **changes)


def spoiling(passes, factor):
    """Multiplies the loss in the passes with these numbers, whatever their batch."""

    def build():
        training, count = regression(mlp(8, 16, 1), Curve()), itertools.count()
        plain = training.loss
        training.loss = lambda batch: plain(batch) * (factor if next(count) in passes else 1)
        return training

    return build


@pytest.mark.parametrize("replay", [True, False])
def test_hard_batches_are_applied_and_the_first_three_logged(replay):
    result = train(with_hard_batches, 100, Recovery(replay=replay))
    assert not result.differences(train_unguarded(with_hard_batches, 100)) and not actions(result)
    spikes = of_kind(result, "spike")
    assert [event["step"] for event in spikes] == [40, 50, 60]
    assert label(spikes[0]) == ("hard batch" if replay else "spike")
    assert result.summary["hard_batches"] == len(HARD)


@pytest.mark.parametrize("factor", [1e4, math.nan])
@pytest.mark.parametrize("passes", [{40}, {40, 41}], ids=["once", "in the retry too"])
def test_a_fault_that_does_not_last_is_retried_exactly(passes, factor):
    result = train(spoiling(passes, factor), 50)
    assert [(e["step"], e["action"], e["cause"]) for e in result.events] == [(40, "retry", "transient")]
    assert not result.differences(train_unguarded(spoiling((), 1), 50))
    assert (result.summary["health"], result.summary["hard_batches"]) == ("recovered", 0)


@pytest.mark.parametrize("every", [1, 2])
def test_a_fault_that_keeps_coming_back_is_not_transient(every):
    result = train(spoiling(range(5, 50, every + 1)[:5], math.nan), 20)  # a retry is a pass too
    assert [event["cause"] for event in result.events] == ["transient"] * 2 + ["unknown"] * 3
    assert "comes back" in result.events[-1]["message"]


def test_a_transient_spike_is_skipped_once_the_retries_are_spent():
    assert actions(train(spoiling({40}, 1e4), 45, Recovery(max_retries=0))) == [(40, "skip")]


def test_a_nan_on_a_hard_batch_is_retried():
    fault = Fault(target="activation", where="0", step=40)
    result = train(with_hard_batches, 45, fault)
    assert actions(result) == [(40, "retry")]
    assert not result.differences(train_unguarded(with_hard_batches, 45))


@pytest.mark.parametrize("replay", [True, False])
def test_bad_batches_in_a_row_cost_only_their_own_updates(replay):
    fault = Fault(target="batch", step=25, until=32, lasting=True)
    outcome = fit(Toy(), [fault, *default_guards(Recovery(replay=replay))], max_steps=36)
    assert outcome.actions == [(step, "skip") for step in range(25, 33)]


def test_a_finding_of_the_users_is_skipped_whatever_its_kind():
    class Picky(guardtrain.Detector):
        def check(self, measurement):
            return guardtrain.Finding("Too high", "spike") if measurement.loss > 50 else None

    assert actions(train(with_hard_batches, 45, Picky())) == [(40, "skip")]


class Stateful(nn.Module):
    """Each pass changes every kind of state that a module can hold, and all of it reaches the output."""

    def __init__(self):
        super().__init__()
        self.net, self.norm, self.rows = mlp(8, 16, 1), nn.BatchNorm1d(8), nn.Embedding(4, 1, sparse=True)
        self.calls, self.seen, self.total = 0, [], torch.zeros(())
        self.streams = torch.Generator().manual_seed(0), random.Random(0), np.random.default_rng(0)
        self.torch, self.python, self.numpy = self.streams
        self.legacy = np.random.RandomState(0)

    def forward(self, x):
        self.calls += 1
        self.seen.append(1)
        self.total += 1
        draws = (
            torch.rand((), generator=self.torch),
            self.python.random(),
            self.numpy.random(),
            self.legacy.rand(),
        )
        offset = (self.calls + len(self.seen) + self.total + sum(draws)) / 1000
        return (
            self.net(F.dropout(self.norm(x), 0.05)) + self.rows(torch.tensor(self.calls % 4)) / 100 + offset
        )


def test_extra_passes_leave_no_trace_in_the_modules_state():
    def build():
        model = Stateful()
        return with_hard_batches(model, optimizer=torch.optim.SGD(model.parameters(), 0.01))

    result = train(build, 60)
    assert result.summary["hard_batches"] == 2 and not result.differences(train_unguarded(build, 60))


def test_extra_passes_leave_the_weights_that_a_forward_pass_writes():
    def build():
        net, table = mlp(8, 16, 1), nn.Embedding(64, 8, max_norm=0.1)
        average = copy.deepcopy(net).requires_grad_(False)

        def loss(batch):
            for old, new in zip(average.parameters(), net.parameters(), strict=True):
                old.data = old.data.lerp(new.data, 0.1)
            x = batch[0] + table((batch[0][0, 0].abs() * 20).long() % 64)
            return F.mse_loss(net(x), batch[1]) + F.mse_loss(net(x), average(x))

        return with_hard_batches(nn.ModuleList([net, table, average]), loss=loss, error=lambda: 0)

    result = train(build, 60)
    assert result.summary["hard_batches"] == 2 and not result.differences(train_unguarded(build, 60))


def test_extra_passes_leave_the_gradients_of_tensors_outside_the_model():
    scales = []

    def build():
        training = with_hard_batches()
        plain, scale = training.loss, torch.ones((), requires_grad=True)
        training.loss = lambda batch: plain(batch) * scale
        scales.append(scale)
        return training

    assert train(build, 45).summary["hard_batches"] == 1
    train_unguarded(build, 45)
    assert torch.equal(scales[0].grad, scales[1].grad)


@pytest.mark.parametrize("optimizer", ["adam", "fused"])
def test_a_hard_batch_under_a_grad_scaler(optimizer):
    data = batches()
    data[40][1] *= 10

    def run(callbacks):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0))
        return fit(Toy(optimizer), callbacks, data, max_steps=43, plugins=plugin)

    outcome = run(default_guards())
    assert outcome.actions == [(40, "log")]
    assert_same(outcome, run([]))


def test_a_limit_that_is_passed_holds_whatever_the_units():
    def build():
        task, model = Curve(), nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        return regression(
            model, task, optimizer=optimizer, batch=lambda step: (task()[0], torch.full((32, 1), 2e6))
        )

    assert not actions(train(build, 5))
    assert actions(train(build, 1, BlowupGuard(limit=1e12))) == [(0, "skip")]
    assert actions(train(build, 2, BlowupGuard(growth=100)))[0] == (1, "rollback")


@pytest.mark.parametrize("value", [torch.finfo().max, -math.inf])
def test_a_stand_in_for_infinity_is_no_damage_and_a_nan_in_it_is(value):
    def build():
        model = mlp(8, 16, 1)
        model.lowest = nn.Buffer(torch.tensor([value, 0]))
        model.mask = nn.Parameter(torch.tensor([value, 0]), requires_grad=False)
        return regression(model, Curve())

    result = train(build, 6, Fault(target="weight", where="mask", step=3))
    assert actions(result) == [(3, "rollback")] and result.events[0]["where"] == "mask"
