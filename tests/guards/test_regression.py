"""A model that has got worse is reported, and damage is rolled back. The healthy suite has the other side."""

import json
import math

import pytest
import torch

import guardtrain
from guardtrain import Fault, Recovery, RegressionGuard, SpikeGuard
from guardtrain.numerics.validation import ValidationLosses
from tests.healthy.parts import Blobs, Curve, classification, mlp, regression
from tests.support.runs import actions, at, of_kind, train, train_unguarded
from tests.support.toy import LeaveOut, Toy, assert_same, batches, fit


def fitting(**changes):
    return regression(mlp(8, 32, 1), Curve(noise=0.3), **changes)


def scaled(step, factor=30):
    return Fault(target="weight", where="2.weight", kind="scale", factor=factor, step=step)


@pytest.mark.parametrize("step", [39, 40, 45], ids=["before a snapshot", "at one", "after one"])
def test_damage_is_rolled_back_exactly(step):
    planted = Fault(target="weight", where="last.weight", kind="scale", factor=30, step=step)
    outcome = fit(Toy(), [planted, SpikeGuard()], max_steps=50)  # it brings the guard along
    first, last = outcome.events
    assert (first["step"], first["action"], first["cause"]) == (step, "log", "unknown")
    assert (last["kind"], last["action"], last["where"]) == ("regression", "rollback", "last.weight")
    assert (last["since"], last["restored_step"]) == (step, 20 if step <= 40 else 40)
    assert_same(outcome, fit(Toy(), [LeaveOut(outcome.left_out)], max_steps=50))


def test_without_replays_damage_is_judged_from_the_norms():
    result = train(fitting, 100, scaled(65), Recovery(replay=False))
    assert actions(result) == [(68, "rollback")] and result.summary["health"] == "recovered"


@pytest.mark.parametrize("guard", [RegressionGuard(roll_back=False), Recovery(snapshot_budget_gb=0)])
@pytest.mark.filterwarnings("ignore:guardtrain")
def test_damage_that_is_not_rolled_back_is_reported(guard):
    result = train(fitting, 75, scaled(65), guard)
    assert not actions(result) and [event["since"] for event in of_kind(result, "regression")] == [65]
    assert result.summary["health"] == "degraded" and "since step 65" in result.summary["ailments"][0]


def test_a_lasting_rise_with_no_jump_in_a_norm_may_be_the_data_and_is_only_suspect():
    def build():
        training = fitting()
        training.before_step = at(70, lambda: training.model[2].weight.abs_())
        training.scheduler = torch.optim.lr_scheduler.StepLR(training.optimizer, 65)
        return training

    result = train(build, 110)
    assert not actions(result) and result.summary["health"] == "suspect"
    assert [event["since"] for event in of_kind(result, "regression")] == [70]


def climbing(steps):
    """An error in the gradients that always points the same way, and grows from step 100."""

    def build():
        training = classification(mlp(8, 32, 4), Blobs(noise=1.5))
        errors = [torch.randn_like(weight) for weight in training.model.parameters()]

        def update(step):
            for weight, error in zip(training.model.parameters(), errors, strict=True):
                weight.grad += error * weight.grad.std() * max(step - 100, 0) / steps
            training.optimizer.step()

        training.update = update
        return training

    return build


@pytest.mark.parametrize(("steps", "seed"), [(60, 1), (400, 0)])
def test_a_slow_climb_is_reported_once_with_its_start(steps, seed):
    build = climbing(steps)
    result = train(build, 150 + steps, seed=seed)
    (event,) = of_kind(result, "regression")
    assert event["action"] == "log" and 60 < event["since"] < event["step"]
    assert result.summary["health"] in ("suspect", "degraded")
    assert steps == 60 or result.summary["health"] == "degraded", "it ends far above the untrained model"
    assert not result.differences(train_unguarded(build, 150 + steps, seed))


def test_weights_that_are_wiped_out_for_good_are_no_new_level():
    def build():
        training = fitting()
        plain = training.loss
        training.loss = lambda batch: plain(batch) - 1
        training.before_step = at(100, lambda: [weight.zero_() for weight in training.model.parameters()])
        training.optimizer = torch.optim.SGD(training.model.parameters(), 0.05)  # momentum would revive them
        return training

    result = train(build, 200)
    assert [event["since"] for event in of_kind(result, "regression")] == [100]
    assert result.summary["health"] == "suspect"


def test_a_model_that_fades_away_by_small_steps_stays_suspect_although_its_loss_has_a_large_constant():
    def build():
        training = regression(mlp(8, 32, 1), Curve())
        plain, optimizer = training.loss, torch.optim.AdamW(training.model.parameters(), 1e-2)
        training.loss, training.optimizer = lambda batch: plain(batch) + 100, optimizer
        training.before_step = lambda step: optimizer.param_groups[0].update(
            weight_decay=max(step - 100, 0) / 10
        )
        return training

    result = train(build, 400)
    assert of_kind(result, "regression") and result.summary["health"] == "suspect"


def test_a_run_that_is_ruined_in_its_last_step_is_degraded():
    result = train(fitting, 66, scaled(65))
    assert not actions(result) and result.summary["health"] == "degraded"


@pytest.mark.parametrize(
    "guard", [Recovery(replay=False), SpikeGuard(skip=True)], ids=["no replays", "skipping"]
)
def test_other_settings_do_not_hide_a_climb(guard):
    assert train(climbing(200), 350, guard).summary["health"] == "degraded"


def test_a_slightly_higher_level_does_not_hold_an_old_snapshot_for_ever():
    def build():
        training, extra = regression(mlp(8, 32, 1), Curve(noise=0.3)), torch.zeros(())
        batches = [training.batch(0), training.batch(1)]
        training.loss = lambda batch: training.model(batch[0]).square().mean() * 1e-6 + 1 + batch[1]
        training.batch = lambda step: (batches[step % 2][0], extra + 0.12 * (step >= 40))
        return training

    faults = [Fault(target="weight", where="2.weight", step=step) for step in (225, 228)]
    assert [event["restored_step"] for event in of_kind(train(build, 230, *faults), "nonfinite")] == [
        220,
        200,
    ]


@pytest.mark.parametrize(("factor", "health"), [(4, "healthy"), (30, "suspect")])
def test_a_rise_is_over_only_if_the_loss_comes_all_the_way_back(factor, health):
    result = train(fitting, 400, scaled(65, factor), RegressionGuard(roll_back=False))
    assert (result.error < 1.5 * train_unguarded(fitting, 65).error) == (health == "healthy")
    assert len(of_kind(result, "regression")) == 1 and result.summary["health"] == health


@pytest.mark.parametrize("seed", range(2))
def test_a_run_that_explodes_before_it_has_learned_is_degraded_or_rolled_back_wherever_it_ends(seed):
    def build():
        training = fitting()
        training.optimizer = torch.optim.SGD(training.model.parameters(), lr=0.001)
        training.before_step = at(12, lambda: training.optimizer.param_groups[0].update(lr=1.0))
        return training

    untrained = train_unguarded(build, 0, seed).error
    # A run sees what an update has done only in the step after it.
    ruined = [n + 1 for n in range(13, 18) if train_unguarded(build, n, seed).error > 5 * untrained]
    assert ruined
    for result in (train(build, steps, seed=seed) for steps in ruined):
        assert result.summary["health"] == "degraded" or result.summary["rollbacks"]


def test_a_regression_outlasts_a_resume(tmp_path):
    torch.manual_seed(0)
    training, state = fitting(), None
    for steps in (75, 5):
        guards = guardtrain.default_guards(scaled(65), RegressionGuard(roll_back=False))
        with guardtrain.GuardedLoop(
            training.model, training.optimizer, training.loss, tmp_path, guards=guards
        ) as loop:
            if state:
                loop.load_state_dict(state)
            for step in range(steps):
                if loop.forward_backward(training.batch(step)):
                    training.optimizer.step()
            state = loop.state_dict()
    assert '"degraded"' in (tmp_path / "summary.json").read_text()
    assert (tmp_path / "events.jsonl").read_text().count('"regression"') == 1


def test_an_update_far_larger_than_usual_is_seen_before_the_loss_moves():
    def build():
        training = fitting()
        training.before_step = at(150, lambda: training.optimizer.param_groups[0].update(lr=1.0))
        return training

    (event,) = train(build, 151).events
    assert (event["step"], event["kind"], event["topic"]) == (150, "drift", "update size")


class TestValidation:
    def judged(self, training, validations):
        losses = ValidationLosses()
        for loss in training:
            losses.trained(loss)
        return [losses.validated("val", step, loss) for step, loss in enumerate(validations)]

    def test_a_loss_far_above_its_best_is_harm_until_it_is_back_and_is_said_once(self):
        verdicts = self.judged([4] + [2] * 20, [2.2, 2.0, 2.6, 3.5, 3.6, 2.1])
        assert [each.is_worse for each in verdicts] == [False, False, False, True, True, False]
        assert [(step, each.since) for step, each in enumerate(verdicts) if each.news] == [(3, 1)]

    @pytest.mark.parametrize(("loss", "words"), [(4.1, "eval mode"), (0.1, "leaks")])
    def test_a_loss_far_from_trainings(self, loss, words):
        (verdict,) = self.judged([4] + [2] * 20, [loss])
        assert words in verdict.news and not verdict.is_worse

    @pytest.mark.parametrize(
        ("training", "validations"),
        [
            ([2] + [0.001] * 20, [0.01, 0.05, 0.02]),
            ([3] + [-2] * 20, [-1.5, -1.9, -1.7]),
            ([4 * math.exp(-step / 5) for step in range(20)], [0.1]),
            ([7] + [2.5] * 20, [1.0]),
        ],
        ids=["near zero", "negative", "falling fast", "with heavy augmentation"],
    )
    def test_healthy_losses(self, training, validations):
        assert not any(each.news or each.is_worse for each in self.judged(training, validations))

    @pytest.mark.parametrize(("also_in_validation", "health"), [(False, "suspect"), (True, "degraded")])
    @pytest.mark.parametrize(
        ("onset", "high", "interval"),
        [(31, 2.7, 20), (59, 20.0, 20), (59, 20.0, 60)],
        ids=["a lasting rise", "a leap at the end", "a leap before the only validation"],
    )
    def test_validation_tells_harder_data_from_a_worse_model(
        self, also_in_validation, health, onset, high, interval, tmp_path
    ):
        class Rises(Toy):
            def training_step(self, batch, batch_idx):
                return 0 * self(batch[0]).mean() + self.level(True)

            def validation_step(self, batch, batch_idx):
                self.log("val_loss", self.level(also_in_validation))

            def level(self, rises):
                return 4.0 if self.global_step < 5 else high if rises and self.global_step >= onset else 2.0

        options = {"val": batches(1), "val_check_interval": interval, "max_steps": 60, "root": tmp_path}
        assert not fit(Rises(), guardtrain.default_guards(), **options).left_out
        assert json.loads((tmp_path / "summary.json").read_text())["health"] == health

    def test_under_lightning(self, tmp_path):
        class BreaksInEvalMode(Toy):
            def forward(self, x):
                return super().forward(x) + 5 * (not self.training and self.global_step > 10)

        options = {"val": batches(2), "val_check_interval": 10, "max_steps": 30, "root": tmp_path}
        (event,) = fit(BreaksInEvalMode(), guardtrain.default_guards(), **options).events
        assert [event[key] for key in ("step", "kind", "phase", "since")] == [
            20,
            "regression",
            "validation",
            10,
        ]
        assert '"degraded"' in (tmp_path / "summary.json").read_text()
