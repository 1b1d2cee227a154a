"""A spike is applied, and its step is not run again. A step that has failed is."""

import itertools
import math

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import guardtrain
from guardtrain import BlowupGuard, Fault, Recovery, SpikeGuard, default_guards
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


def test_hard_batches_are_applied_and_the_first_three_logged():
    result = train(with_hard_batches, 100)
    assert not result.differences(train_unguarded(with_hard_batches, 100)) and not actions(result)
    spikes = of_kind(result, "spike")
    assert [event["step"] for event in spikes] == [40, 50, 60]
    assert (result.summary["hard_batches"], result.calls) == (len(HARD), 100)


@pytest.mark.parametrize(
    ("passes", "factor"),
    [({40}, math.nan), ({40, 41}, math.nan), ({40}, 1e4)],
    ids=["once", "in the retry too", "a spike that is to be skipped"],
)
def test_a_fault_that_does_not_last_is_retried_exactly(passes, factor):
    result = train(spoiling(passes, factor), 50, SpikeGuard(skip=True))
    assert [(e["step"], e["action"], e["cause"]) for e in result.events] == [(40, "retry", "transient")]
    assert not result.differences(train_unguarded(spoiling((), 1), 50))
    assert (result.summary["health"], result.summary["hard_batches"]) == ("recovered", 0)


@pytest.mark.parametrize("every", [1, 2])
def test_a_fault_that_keeps_coming_back_is_not_transient(every):
    result = train(spoiling(range(5, 50, every + 1)[:5], math.nan), 20)  # a retry is a pass too
    assert [event["cause"] for event in result.events] == ["transient"] * 2 + ["unknown"] * 3
    assert "comes back" in result.events[-1]["message"]


def test_a_transient_fault_is_skipped_once_the_retries_are_spent():
    assert actions(train(spoiling({40}, math.nan), 45, Recovery(max_retries=0))) == [(40, "skip")]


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
    assert actions(train(build, 2, BlowupGuard(growth=100)))[0] == (0, "rollback")
