"""A run that has got worse and stayed finite is no success, and keeps a checkpoint from before."""

import pytest

from benchmarks.harness import run
from guardtrain.cli import exits
from guardtrain.reports.run import Run
from guardtrain.trainer.checkpoint_files import list_checkpoints
from tests.support.cli import QUICK

JOB = (
    *QUICK,
    "recipe=native_llama",
    "trainer.strategy=single",
    "trainer.max_steps=45",
    "checkpoint.every_n_steps=10",
    "checkpoint.keep=1",
)
DAMAGE = "faults=[{target:weight,where:head.out,kind:scale,factor:50,step:25}]"


@pytest.mark.parametrize(
    ("overrides", "health", "code", "kept"),
    [
        ((), "healthy", 0, [45]),
        ((DAMAGE,), "recovered", 0, [45]),
        ((DAMAGE, "guards.regression.roll_back=false"), "degraded", 3, [20, 45]),
    ],
)
def test_health_the_exit_code_and_the_checkpoints(overrides, health, code, kept):
    done = run(*JOB, *overrides)
    assert (done.summary["health"], exits.for_summary(done.summary)) == (health, code)
    checkpoints = list_checkpoints(done.folder.checkpoints)
    assert list(checkpoints) == kept and done.summary["healthy_checkpoint"] == checkpoints[kept[0]].name
    assert ("got worse at step 25" in Run.load(done.folder.path).verdict()) == (health == "degraded")


@pytest.mark.parametrize("seed", [0, 1])
def test_a_run_that_keeps_exploding_is_judged_by_the_weights_that_it_ends_with(seed):
    sgd = "optimizer._target_=torch.optim.SGD ~optimizer.betas ~optimizer.eps ++optimizer.momentum=0.9 optimizer.lr=1"
    unclipped = "trainer.gradient_clip_val=null", "schedule.warmup_fraction=0", "trainer.max_steps=1000"

    def until(step):
        return run(*JOB, *sgd.split(), *unclipped, f"seed={seed}", f"trainer.stop_after_step={step}")

    # The run is chaotic, so the step of its first rollback differs between processors.
    back = next(event["step"] for event in until(100).events if event["action"] == "rollback")
    during, after = until(back - 2).summary, until(back).summary
    assert during["val_loss"] > 12 and during["health"] == "degraded"
    assert after["val_loss"] < 12 and (after["health"], after["ailments"]) == ("recovered", [])


def test_a_run_without_guards_is_not_called_healthy():
    assert run(*JOB, "guards=off", "trainer.max_steps=2").summary["health"] is None
