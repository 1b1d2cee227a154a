"""Remedies in each of the four loops, through a resume, and on two ranks."""

import math
from functools import partial

import pytest
import torch

from guardtrain import Fault, Remedies, default_guards
from guardtrain.numerics import shards
from tests.support import toy
from tests.support.loops import LOOPS, Run
from tests.support.ranks import run_on_ranks


@pytest.fixture
def fragile(monkeypatch):
    monkeypatch.setattr(toy.Block, "forward", fragile_forward)


def fragile_forward(self, x):
    """It divides by a sum that bf16 rounds away, on the last rank only."""
    y = self.down(self.drop(self.up(self.norm(x))))
    one, small = torch.ones_like(y), 2.0**-10
    return x + (y * small / ((one + small) - one) if shards.rank() == shards.world_size() - 1 else y)


class Unstable(Run):
    def optimize(self, model):
        optimizer = torch.optim.Adam(model.parameters(), 1e4)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def guards(*more, **options):
    return [*more, *default_guards(Remedies(**options))]


def acted(run):
    assert "watch_failures" not in run.summary and run.halt is None
    return [(step, action) for step, action in run.actions if action != "log"]


def in_force(run):
    return [remedy["name"] for remedy in run.summary["remedies"]]


def precision(loop, root=None, **options):
    place = {"root": root / "healed"} if root else {}
    healed = Run(guards(), precision="bf16-mixed", accumulate=2, **place, **options).under(loop)
    assert (acted(healed), in_force(healed)) == ([(0, "remedy")], ["fp32:blocks.*"])
    place = {"root": root / "from the start"} if root else {}
    permanent = Run(
        guards(start_with=in_force(healed)), precision="bf16-mixed", accumulate=2, **place, **options
    )
    toy.assert_same(healed, permanent.under(loop))
    assert acted(permanent) == []


@pytest.mark.parametrize("loop", LOOPS)
def test_a_cured_step_is_the_step_of_a_run_that_had_the_remedy_from_the_start(fragile, loop):
    precision(loop)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_lower_rate_is_a_factor_on_the_schedule(loop):
    class Halved(Run):
        def optimize(self, model):
            optimizer = torch.optim.AdamW(model.parameters(), 3e-3 / 2)
            return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)

    # It leaves from inside `optimizer.step`.
    skip = partial(Fault, target="batch", step=4, until=4, lasting=True)
    lowered = Run(guards(skip(), start_with=["rate:0.5"])).under(loop)
    toy.assert_same(lowered, Halved([skip(), *default_guards()]).under(loop))
    assert acted(lowered) == [(4, "skip")]


def test_a_search_inside_the_step_of_the_optimizer_leaves_the_lower_rate_as_it_is(fragile):
    job = partial(Run, precision="bf16-mixed")
    found = job(guards(start_with=["rate:0.5"])).under("lightning")
    toy.assert_same(found, job(guards(start_with=["rate:0.5", "fp32:blocks.*"])).under("lightning"))
    assert found.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(3e-3 * 0.97**12)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_resumed_run_keeps_its_remedy(fragile, loop, tmp_path):
    job = partial(Run, precision="bf16-mixed", save_at=5)
    whole = job(guards()).under(loop)
    job(guards(), steps=5, root=tmp_path).under(loop)
    resumed = job(guards(), root=tmp_path, resume=True).under(loop)
    toy.assert_same(whole, resumed)
    assert acted(resumed) == acted(whole) and resumed.summary["remedies"] == whole.summary["remedies"]


@pytest.mark.parametrize(
    "loop", ["lightning", "plain", "transformers"]
)  # Fabric saves as the plain loop does
def test_a_resumed_run_goes_back_to_before_its_checkpoint(loop, tmp_path):
    whole = Unstable(guards(), steps=40).under(loop)
    first, second, *_ = (event for event in whole.events if event["action"] == "remedy")
    assert second["restored_step"] == 0
    stop = first["step"] + 2
    Unstable(guards(), steps=stop, save_at=stop, root=tmp_path).under(loop)
    resumed = Unstable(guards(), steps=40, root=tmp_path, resume=True).under(loop)
    toy.assert_same(whole, resumed)
    assert resumed.summary["remedies"] == whole.summary["remedies"]


# Two ranks


def precision_on_ranks(loop, parallel, root):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toy.Block, "forward", fragile_forward)
        precision(loop, root, parallel=parallel)


def rate_on_ranks(loop, parallel, root):
    guard = Remedies()
    run = Unstable(default_guards(guard), steps=30, parallel=parallel, root=root).under(loop)
    assert "remedy" in dict(acted(run)).values() and in_force(run)[0].startswith("rate:")
    mine, theirs = shards.gather(guard.state_dict())
    assert mine == theirs


def rows_on_ranks(loop, parallel, root):
    """The row is in the second rank's shard."""
    fault = Fault(target="optimizer_state", where="first.weight", row=12, step=3, lasting=True)
    run = Run(guards(fault), parallel=parallel, root=root).under(loop)
    assert ([action for _, action in acted(run)], in_force(run)) == (
        ["rollback", "remedy"],
        ["rows:first.weight"],
    )
    assert all(math.isfinite(tensor.sum()) for tensor in run.state.values())


SCENARIOS = {
    f"{scenario.__name__}-{loop}-{parallel}": partial(scenario, loop, parallel)
    for scenario in (precision_on_ranks, rate_on_ranks, rows_on_ranks)
    for loop, parallel in (("plain", "fsdp"), ("lightning", "ddp"))
}


@pytest.fixture(scope="module")
def results():
    return run_on_ranks("tests.remedies.test_loops:SCENARIOS")


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(results, name):
    assert results[name] == "ok", results[name]
