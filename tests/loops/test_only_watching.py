"""In every loop, the guards judge what would be applied, and nothing that comes after an update gets its NaN."""

import math
from functools import partial

import lightning as L
import pytest
import torch
import transformers
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import guardtrain
from guardtrain import Fault, Recovery, default_guards
from guardtrain.reports.run import Run as Stored
from tests.support.loops import LOOPS, LitNet, Net, Run, hf_trainer
from tests.support.toy import Toy, assert_same, fit

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
every_loop = pytest.mark.parametrize("loop", LOOPS)


def net_for(loop, loss):
    """`loss` gets the model, its usual loss and the number of the call."""
    model, calls = (LitNet if loop == "lightning" else Net)(), []

    def changed(*args):
        calls.append(None)
        return loss(model, Net.loss(model, *args), len(calls) - 1)

    model.loss, model.calls = changed, calls
    return model


@every_loop
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_nan_loss_with_sound_gradients_is_applied_logged_a_few_times_and_then_counted(loop, precision):
    def run(guards):
        model = net_for(loop, lambda _, loss, call: loss + (math.nan if call % 4 == 3 else 0))
        return Run(guards, accumulate=2, precision=precision, model=model).under(loop)

    guarded = run(default_guards())
    assert_same(guarded, run(None))
    assert guarded.actions == [(1, "log"), (3, "log"), (5, "log")] and len(guarded.model.calls) == 24
    assert "targets are all ignored" in guarded.events[0]["message"]
    assert (guarded.summary["nonfinite_applied"], guarded.summary["health"]) == (6, "healthy")
    assert Stored.load(guarded.root).failure() is None


def test_hugging_face_logs_the_same_around_a_nan_loss_as_without_guards():
    def history(guards):
        model = net_for("plain", lambda _, loss, call: loss + (math.nan if call % 5 == 3 else 0))
        trainer = hf_trainer(Run(guards, accumulate=2, model=model), logging_steps=2)
        trainer.train()
        return [(row["loss"], row["grad_norm"]) for row in trainer.state.log_history[:-1]]

    assert history(default_guards()) == history(None)


@pytest.mark.parametrize("mends", [True, False])
@pytest.mark.parametrize("loop", ["lightning", "transformers"])
def test_a_step_is_judged_after_the_users_own_code_has_had_its_gradients(loop, mends):
    def run(guards):
        def loss(model, loss, call):
            return loss + (model.last.bias.exp() * (run.step() != 4)).sqrt().sum()

        def clean(*_, **__):
            seen.append(run.step())
            for weight in each.model.parameters() if mends else ():
                weight.grad.nan_to_num_()

        each, seen = Run(guards, model=net_for(loop, loss)), []
        if loop == "lightning":
            each.model.on_before_optimizer_step, run.step = clean, lambda: each.trainer.global_step
            return each.under(loop), seen
        callback, run.step = transformers.TrainerCallback(), lambda: each.trainer.state.global_step
        callback.on_pre_optimizer_step = clean
        hf_trainer(each).add_callback(callback)
        each.trainer.train()
        return each, seen

    guarded, seen = run(default_guards())
    assert guarded.summary["skips"] == (not mends)
    if mends:
        assert_same(guarded, run(None)[0])
        assert seen == list(range(12)) and len(guarded.model.calls) == 12
        assert guarded.summary["nonfinite_applied"] == 1


@every_loop
def test_an_average_that_a_hook_on_the_optimizer_keeps_gets_no_nan(loop):
    def average(optimizer, *_):
        totals.append(sum(weight.sum().item() for weight in optimizer.param_groups[0]["params"]))

    def spoil(optimizer, *_):
        if len(totals) == 5:
            next(iter(optimizer.state.values()))["exp_avg"].fill_(torch.nan)

    class Averaging(Run):
        def optimize(self, model):
            optimizer, scheduler = super().optimize(model)
            optimizer.register_step_pre_hook(spoil)
            optimizer.register_step_post_hook(average)
            return optimizer, scheduler

    totals = []
    run = Averaging(default_guards(), steps=8).under(loop)
    assert run.actions == [(5, "rollback")]
    assert len(totals) == 8 and all(map(math.isfinite, totals))


def test_lightnings_weight_averaging_gets_no_nan_wherever_it_stands():
    averaging = L.pytorch.callbacks.WeightAveraging()
    fault = Fault(target="optimizer_state", where="last", step=5)
    run = Run([averaging, fault, *default_guards()]).under("lightning")
    assert run.actions == [(5, "rollback")]
    assert all(tensor.isfinite().all() for tensor in run.state.values())


@every_loop
@pytest.mark.parametrize(
    "kind", [nn.Buffer, partial(nn.Parameter, requires_grad=False)], ids=["buffer", "frozen"]
)
@pytest.mark.parametrize("is_read", [False, True])
def test_the_users_own_tensor_is_rolled_back_only_if_it_breaks_a_step(loop, kind, is_read):
    def spoil(optimizer, *_):
        updates.append(None)
        if len(updates) == 6:
            model.own.data.fill_(torch.nan)

    model, updates = net_for(loop, lambda model, loss, _: loss * model.own if is_read else loss), []
    model.own = kind(torch.ones(()))
    with register_optimizer_step_post_hook(lambda *args: type(args[0]) is torch.optim.AdamW and spoil(*args)):
        run = Run(default_guards(Recovery(snapshot_every_n_steps=4)), model=model).under(loop)
    found = [(e["step"], e["action"], e["where"], e["restored_step"]) for e in run.events]
    assert found == ([(6, "rollback", "own", 4)] if is_read else [])
    assert model.own.isnan() != is_read


def test_a_finding_of_the_users_has_the_kind_custom_and_an_infinite_budget_is_no_limit():
    class Picky(guardtrain.Detector):
        def check(self, measurement):
            return guardtrain.Finding("Not this one") if measurement.step == 2 else None

    unlimited = Recovery(snapshot_budget_gb=math.inf), guardtrain.Diagnosis(bundle_budget_gb=math.inf)
    run = Run(default_guards(Picky(), *unlimited, Fault(target="weight", where="last", step=5))).under(
        "plain"
    )
    found = [(event["kind"], event["action"]) for event in run.events]
    assert found == [("custom", "skip"), ("nonfinite", "rollback")]
    assert "watch_failures" not in run.summary and run.summary["hard_batches"] == 0
    assert (run.root / run.events[1]["bundle"]).is_dir()


def test_a_save_between_the_passes_and_the_update_does_not_cost_that_update_its_look(tmp_path):
    class Counting(guardtrain.GradNormMonitor):
        def after_step(self, measurement):
            steps.append(measurement.step)

    model, steps = nn.Linear(2, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guards = default_guards(Counting())
    with guardtrain.GuardedLoop(model, optimizer, lambda x: model(x).sum(), tmp_path, guards=guards) as loop:
        for step in range(3):
            assert loop.forward_backward(torch.ones(2))
            loop.state_dict()
            model.bias.grad *= math.nan if step == 1 else 1
            optimizer.step()
            assert model.bias.isfinite()
    assert steps == [0, 1, 2]


@pytest.mark.parametrize("spoiled_at", [5, 6])
def test_with_an_optimizer_that_steps_in_every_other_step_a_rollback_is_timely_and_exact(
    spoiled_at, tmp_path
):
    def train(folder, spoiled_at=None, left_out=()):
        model = Net()
        model.eval()
        always, sometimes = (torch.optim.Adam(part.parameters()) for part in (model.blocks, model.last))
        guards = default_guards(Recovery(snapshot_every_n_steps=4))
        with guardtrain.GuardedLoop(
            model, [always, sometimes], lambda x: model(x).square().mean(), folder, guards=guards
        ) as loop:
            for step in range(9):
                assert loop.forward_backward(Run().batch(step)["x"])
                model.blocks[0].up.bias.grad *= math.nan if step == spoiled_at else 1
                for optimizer in [] if step in left_out else [always, sometimes][: 2 - step % 2]:
                    optimizer.step()
                    assert model.blocks[0].up.bias.isfinite().all()
        return list(model.parameters())

    expected = train(tmp_path / "oracle", left_out=range(4, spoiled_at + 1))
    assert all(map(torch.equal, train(tmp_path / "faulty", spoiled_at), expected))


@pytest.mark.filterwarnings("ignore:guardtrain. With manual")
def test_with_manual_optimisation_the_rest_of_the_step_gets_no_nan():
    class Manual(Toy):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(
                super().training_step(batch, batch_idx) * (math.nan if batch_idx == 5 else 1)
            )
            self.optimizers().step()
            totals.append(self.last.weight.sum().item())

    module, totals = Manual(), []
    module.automatic_optimization = False
    assert fit(module, default_guards()).actions == [(5, "skip")] and all(map(math.isfinite, totals))
