"""The same faults and the same promises in all four loops, in one process and on two ranks."""

import os
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import guardtrain
from guardtrain import Diagnosis, Fault, Recovery, default_guards
from guardtrain.records.bundle import read_manifest
from guardtrain.reports.pages import write_report
from guardtrain.reports.run import Run as Stored
from tests.support.loops import LOOPS, LitNet, Net, Run, hf_trainer
from tests.support.ranks import run_on_ranks
from tests.support.toy import assert_same, read_lines

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
every_loop = pytest.mark.parametrize("loop", LOOPS)
DIAGNOSIS = ("step", "action", "kind", "phase", "where", "cause")


@pytest.fixture(scope="module")
def faulty():
    def run(loop):
        planted = [
            Fault(target="activation", where="blocks.1", step=1),
            Fault(target="gradient", where="blocks.0.up.weight", step=2, kind="scale"),
            Fault(target="batch", step=4),
            Fault(target="activation_gradient", where="blocks.1.up", step=6, until=6, lasting=True),
            Fault(target="weight", where="first.weight", step=10),
            Fault(target="optimizer_state", where="blocks.0.up.weight", step=12, kind="inf"),
        ]
        guards = default_guards(Recovery(snapshot_every_n_steps=4), Diagnosis(max_investigations=6))
        return Run([*planted, *guards], steps=15).under(loop)

    return {loop: run(loop) for loop in LOOPS}


@every_loop
def test_all_give_the_same_events_metrics_and_report(loop, faulty):
    run, other = faulty[loop], faulty["lightning"]
    assert [[event[key] for key in DIAGNOSIS] for event in run.events] == [
        [1, "retry", "nonfinite", "forward", "blocks.1", "transient"],
        [2, "retry", "blowup", "backward", "blocks.0.up.weight", "transient"],
        [4, "skip", "nonfinite", "data", None, "batch"],
        [6, "skip", "nonfinite", "backward", "blocks.1.up", "state"],
        [10, "rollback", "nonfinite", "optimizer", "first.weight", "state"],
        [12, "rollback", "nonfinite", "optimizer", "blocks.0.up.weight", "state"],
    ]
    assert [event.keys() for event in run.events] == [event.keys() for event in other.events]
    rows, others = (read_lines(each.root / "metrics.jsonl") for each in (run, other))
    assert [(row["step"], row.keys()) for row in rows] == [(row["step"], row.keys()) for row in others]
    assert rows[0]["train/loss"] == pytest.approx(others[0]["train/loss"], rel=0.2)
    assert run.summary | {"run_id": None} == other.summary | {"run_id": None}
    assert "with 2 retries, 2 skips, 2 rollbacks" in write_report(Stored.load(run.root)).read_text()


@every_loop
@pytest.mark.parametrize("replayer", ["lightning", "plain", "transformers"])
def test_the_bundles_of_any_loop_replay_in_any_other(loop, replayer, faulty):
    model = LitNet() if replayer == "lightning" else Net()
    model.run = Run()
    target = hf_trainer(Run(model=model)) if replayer == "transformers" else model
    options = (
        {"loss_fn": lambda batch: model.loss(model(batch["x"]), batch["y"])} if replayer == "plain" else {}
    )
    transient, _, batch, _, weight, state = faulty[loop].events
    assert guardtrain.replay(transient["bundle"], target, **options) is None
    for recorded in (batch, weight, state):
        again = guardtrain.replay(recorded["bundle"], target, **options)
        assert [again[key] for key in DIAGNOSIS[2:]] == [recorded[key] for key in DIAGNOSIS[2:]]


def a_nan_that_makes_the_loss_raise(loop, root, rank=None, **settings):
    def run(name, guards=None, **more):
        return Run(guards, model=Net("sampled"), root=root / name, **settings, **more).under(loop)

    transient = Fault(target="activation", where="last", step=4, rank=rank)
    cured = run("cured", [transient, *default_guards()])
    (event,) = cured.events
    assert [event[key] for key in ("step", "action", "where", "ranks")] == [4, "retry", "last", [rank or 0]]
    if loop == "transformers":  # its folder may be published, so only the bundle has the text
        assert event["exception"] == "ValueError"
        event = read_manifest(Path(event["bundle"]))["event"]
    assert event["exception"].startswith("ValueError: Expected parameter loc")
    assert_same(cured, run("clean"))

    planted = [
        Fault(target="batch", step=4, rank=rank),
        Fault(target="weight", where="first", step=8, rank=rank),
    ]
    faulty = run("faulty", [*planted, *default_guards()])
    assert faulty.actions == [(4, "skip"), (8, "rollback")] and faulty.events[0]["phase"] == "data"
    assert all(tensor.isfinite().all() for tensor in faulty.state.values())


@every_loop
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_nan_that_makes_the_loss_raise(loop, accumulate, tmp_path):
    a_nan_that_makes_the_loss_raise(loop, tmp_path, accumulate=accumulate)


@every_loop
def test_any_other_exception_reaches_the_user_unchanged(loop):
    calls, error, model = iter(range(100)), RuntimeError("a bug"), Net()

    def fail_once():
        if next(calls) == 3:
            raise error

    model.before_loss = fail_once
    run = Run(default_guards(), model=model)
    with pytest.raises(RuntimeError) as raised:
        run.under(loop)
    assert raised.value is error and (run.summary["status"], run.summary["events"]) == ("crashed", 0)
    assert not any(module._forward_hooks for module in run.model.modules())


def halts_with_healthy_weights_saved(loop, root, rank=None, **settings):
    planted = Fault(target="weight", where="first", step=6, lasting=True, rank=rank)
    guards = default_guards(Recovery(max_rollbacks=1, snapshot_every_n_steps=4))
    run = Run([planted, *guards], root=root / "halted", **settings).under(loop)
    assert run.actions == [(6, "rollback"), (7, "halt")] and run.summary["status"] == "halted"
    assert_same(
        run,
        Run(
            steps=run.halt.event["restored_step"] or 1, leave_out={0}, root=root / "oracle", **settings
        ).under(loop),
    )
    state, path = run.state, run.halt.event["checkpoint"]
    if loop == "transformers":
        saved = safetensors.torch.load_file(f"{path}/model.safetensors")
    elif os.path.isfile(path):
        saved = torch.load(path)["state_dict" if loop == "lightning" else "model"]
    else:
        return  # Lightning's sharded checkpoint, which test_distributed.py resumes from
    assert saved.keys() == state.keys() and torch.equal(saved["last.weight"], state["last.weight"])


@every_loop
def test_a_halt_saves_healthy_weights(loop, tmp_path):
    halts_with_healthy_weights_saved(loop, tmp_path)


@every_loop
def test_a_resumed_run_keeps_its_records_and_budgets_and_ends_on_the_same_weights(loop, tmp_path):
    def run(**settings):
        planted = [Fault(target="batch", step=step) for step in (2, 7, 9)]
        return Run([*planted, *default_guards(Recovery(max_skips=2))], **settings).under(loop)

    run(steps=8, save_at=6, root=tmp_path)
    if loop == "transformers":  # it also saves at its last step
        os.rename(tmp_path / "checkpoint-8", tmp_path / "unused")
    resumed = run(resume=True, root=tmp_path)
    assert resumed.actions == [(2, "skip"), (7, "skip"), (9, "halt")] and resumed.summary["skips"] == 2
    assert [row["step"] for row in read_lines(tmp_path / "metrics.jsonl")] == list(range(10))
    assert_same(resumed, run())


@every_loop
def test_a_bad_last_update_is_rolled_back(loop):
    def spoil(optimizer, *_):
        if type(optimizer) is torch.optim.AdamW and next(updates) == 5:
            run.model.last.weight.data[0, 0] = torch.nan

    updates, run = iter(range(100)), Run(default_guards(), steps=6)
    with register_optimizer_step_post_hook(spoil):
        run.under(loop)
    assert run.actions == [(5, "rollback")] and run.state["last.weight"].isfinite().all()


def a_rank_that_raises_before_a_collective_of_its_pass_is_not_excused(root):
    """Both raise here, so that the test does not wait for a timeout."""
    model = Net("sampled")

    def loss_fn(batch):
        loss = model.loss(model(batch["x"]), batch["y"])
        dist.all_reduce(loss.detach().clone())
        return loss

    guards = [Fault(target="batch", step=3), *default_guards()]
    loop = guardtrain.GuardedLoop(model, torch.optim.SGD(model.parameters()), loss_fn, root, guards=guards)
    with pytest.raises(ValueError, match="Expected parameter loc"), loop:
        for step in range(5):
            loop.forward_backward(Run().batch(step))


SCENARIOS = {
    **{
        f"halts-{loop}-{parallel}": partial(halts_with_healthy_weights_saved, loop, rank=1, parallel=parallel)
        for loop in LOOPS
        for parallel in ("ddp", "fsdp")
        if (loop, parallel) != ("transformers", "fsdp")
    },
    **{
        f"raises-{loop}-{parallel}": partial(a_nan_that_makes_the_loss_raise, loop, rank=1, parallel=parallel)
        for loop, parallel in (
            ("lightning", "fsdp"),
            ("plain", "ddp"),
            ("fabric", "fsdp"),
            ("transformers", "ddp"),
        )
    },
    "raises before a collective": a_rank_that_raises_before_a_collective_of_its_pass_is_not_excused,
}


@pytest.fixture(scope="module")
def results():
    return run_on_ranks("tests.loops.test_conformance:SCENARIOS")


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(results, name):
    assert results[name] == "ok", results[name]
