"""The remedies that change the updates, on runs in which nothing is planted and on models that are not ours."""

import copy
import math
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from guardtrain import Fault, GuardedLoop, Recovery, Remedies, default_guards
from guardtrain.core.health import Health
from guardtrain.records.folder import RunFolder
from guardtrain.remedies.history import History
from guardtrain.remedies.instability import Instabilities
from guardtrain.remedies.updates import MendRows
from guardtrain.shield import Shield
from tests.healthy import RUNS
from tests.healthy.registry import Run, Training
from tests.support.runs import actions, train, train_unguarded


def in_force(result):
    return [remedy["name"] for remedy in result.summary["remedies"]]


def remedies(result):
    return [event for event in result.events if event["action"] == "remedy"]


def neox(rate, compiled=False):
    """Each token is a noisy function of the two before it."""
    config = transformers.GPTNeoXConfig(
        vocab_size=16, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    model, table = transformers.GPTNeoXForCausalLM(config), torch.randint(16, (16,))
    if compiled:
        model.gpt_neox.layers[0].compile(backend="eager")

    def batch(step, size=16):
        ids = torch.randint(16, (size, 16))
        for position in range(2, 16):
            ids[:, position] = table[ids[:, position - 2]].where(torch.rand(size) < 0.7, ids[:, position])
        return ids

    def loss(ids):
        return model(ids, labels=ids, use_cache=False).loss

    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95), weight_decay=0)
    return Training(model, optimizer, batch, loss, lambda: loss(batch(0, 256)), clip=1.0)


@pytest.fixture(scope="module")
def best_and_sick():
    return [train_unguarded(partial(neox, rate), 300).error for rate in (0.005, 0.5)]


@pytest.mark.parametrize("compiled", [False, True])
def test_logits_that_run_away_bring_a_lower_rate(compiled, best_and_sick):
    healed = train(partial(neox, 0.5, compiled), 300, Remedies())
    first = remedies(healed)[0]
    assert (first["kind"], first["restored_step"]) == ("drift", 0) and "run away" in first["message"]
    assert healed.summary["health"] == "recovered"
    best, sick = best_and_sick
    assert healed.error < 1.1 * best < sick


def regression(rate, schedule=None, optimizer=torch.optim.SGD):
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = optimizer(model.parameters(), rate)

    def batch(step, size=64):
        x = torch.randn(size, 8)
        return x, x[:, :4].sum(-1, keepdim=True) + 0.3 * torch.randn(size, 1)

    def loss(batch):
        return F.mse_loss(model(batch[0]), batch[1])

    scheduler = schedule and torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    return Training(model, optimizer, batch, loss, lambda: loss(batch(0, 2000)), scheduler=scheduler)


@pytest.mark.parametrize("rate", [2.0, 500.0])
def test_a_rate_that_blows_up_is_lowered_until_it_does_not(rate):
    assert train(partial(regression, rate), 100).halt
    healed = train(partial(regression, rate), 400, Remedies())
    assert (healed.halt, healed.summary["health"]) == (None, "recovered") and healed.error < 0.2
    assert len(in_force(healed)) == 1


def climbing(step):
    return min(1 + max(step - 150, 0), 200)


def test_a_slow_regression_goes_back_further_than_memory_reaches():
    def run(*guards):
        def build():
            training = regression(0.004, climbing, torch.optim.Adam)
            training.before_step = lambda step: held.append(recovery.bytes_held())
            return training

        recovery, held = Recovery(), []
        return train(build, 340, recovery, *guards), max(held)

    (sick, usual_bytes), (healed, held_bytes) = run(), run(Remedies())
    first = remedies(healed)[0]
    assert first["kind"] == "regression" and first["step"] - first["restored_step"] >= 100
    # The sick run may end just after a rollback, on good weights, so its error is no yardstick.
    unguarded = train_unguarded(partial(regression, 0.004, climbing, torch.optim.Adam), 340)
    assert sick.summary["ailments"] and healed.error < unguarded.error / 1.5
    assert held_bytes == usual_bytes


def test_the_run_equals_one_with_the_logged_updates_and_rates(tmp_path):
    """The scheduler is one that reads the last rate, so it would show a factor that was left in the groups."""

    def build():
        training = regression(1.0, optimizer=partial(torch.optim.SGD, momentum=0.9))
        training.scheduler = torch.optim.lr_scheduler.ExponentialLR(training.optimizer, 0.999)
        return training

    healed = Run("", "", "", 150, math.inf, build).train(default_guards(Remedies()), tmp_path)
    rows, start = {row["step"]: row for row in RunFolder(tmp_path).metrics}, remedies(healed)[-1]
    assert start["restored_step"] == 0 and actions(healed)[-1] == (start["step"], "remedy")
    assert rows[149]["train/lr"] == pytest.approx(0.999**149)

    def oracle():
        training = build()

        def update(step):
            if step > start["step"]:
                (group,) = training.optimizer.param_groups
                rate, group["lr"] = group["lr"], group["lr"] * factors[step]
                training.optimizer.step()
                group["lr"] = rate

        training.update = update
        return training

    factor, later = float(in_force(healed)[0].removeprefix("rate:")), range(start["step"] + 1, 150)
    factors = {step: factor * min((step - start["step"]) / 50, 1) for step in later}
    assert {step: rows[step]["guards/lr_factor"] for step in later} == pytest.approx(factors)
    assert not healed.differences(train_unguarded(oracle, 150))


def test_a_few_snapshots_are_on_disk_and_none_after_a_healthy_run(tmp_path):
    def build():
        training = regression(0.02)
        training.before_step = lambda step: counts.append(len(list(tmp_path.glob("remedy_snapshots/*"))))
        return training

    counts = []
    Run("", "", "", 100, math.inf, build).train(default_guards(Remedies(reach=10)), tmp_path)
    assert 2 <= max(counts) <= 3 and not (tmp_path / "remedy_snapshots").exists()


def test_faults_from_outside_are_no_reason_to_lower_the_rate():
    faults = [
        Fault(target="weight", where=where, step=step) for where, step in (("0", 30), ("2", 55), ("4", 70))
    ]
    result = train(partial(regression, 0.02), 100, Remedies(), *faults)
    assert [action for _, action in actions(result)] == ["rollback"] * 3


def test_harder_data_is_no_reason_either():
    def build():
        training = regression(0.02)
        clean = training.batch
        training.batch = lambda step: ((b := clean(step))[0], b[1] + (step > 100) * torch.randn_like(b[1]))
        return training

    assert not train(build, 300, Remedies()).differences(train_unguarded(build, 300))


def test_a_lower_rate_that_does_not_help_is_undone():
    """The loss turns to noise soon after the run has gone back, whatever the rate."""

    def build():
        training = neox(0.03)
        learnable = training.batch
        training.batch = lambda step: learnable(step) % 2 if step < 50 else torch.randint(16, (16, 16))
        return training

    result = train(build, 120, Remedies(attention_logit=1, probation=30, max_remedies=1))
    (undone,) = [event for event in result.events if "undone" in event]
    assert undone["undone"] == remedies(result)[-1]["remedy"] and in_force(result) == []


def test_a_rate_that_has_stopped_blow_ups_stays_when_the_data_gets_harder():
    def build():
        training = regression(0.004, lambda step: 300 if step >= 100 else 1, torch.optim.Adam)
        clean = training.batch
        training.batch = lambda step: ((b := clean(step))[0], b[1] + (step > 150) * torch.randn_like(b[1]))
        return training

    result = train(build, 500, Remedies())
    assert result.halt is None and in_force(result) and not any("undone" in event for event in result.events)


def test_the_noise_of_a_trained_model_is_no_slip_and_dead_units_are():
    def has_lost_half_its_progress(later):
        course = History(first=4.0)
        for loss in [0.012] * 20 + [later] * 20:
            course.add(loss, 1.0, is_worse=False)
        return course.has_lost_half_its_progress

    assert has_lost_half_its_progress(3.9) and not has_lost_half_its_progress(0.03)


def test_a_resume_long_after_a_checkpoint_in_mid_regression_still_finds_its_remedy(tmp_path):
    def run(stop, resume=False):
        torch.manual_seed(0)
        training = regression(0.004, climbing, torch.optim.Adam)
        loop = GuardedLoop(
            training.model, training.optimizer, training.loss, tmp_path, guards=default_guards(Remedies())
        )
        parts = (loop, training.model, training.optimizer, training.scheduler)
        with suppress(KeyboardInterrupt), loop:
            for part, state in zip(parts, saved if resume else (), strict=False):
                part.load_state_dict(state)
            for step in range(loop.step, stop):
                if not saved and any(event["kind"] == "regression" for event in RunFolder(tmp_path).events):
                    saved[:] = copy.deepcopy([part.state_dict() for part in parts])
                torch.manual_seed(step)
                if loop.forward_backward(training.batch(step)):
                    training.optimizer.step()
                training.scheduler.step()
            raise KeyboardInterrupt
        return next(event for event in RunFolder(tmp_path).events if event["action"] == "remedy")

    saved = []
    whole, resumed = run(750), run(750, resume=True)
    # An unstable run is chaotic, so the very steps depend on the processor's rounding.
    assert all(each["restored_step"] < saved[0]["step"] < each["step"] for each in (whole, resumed))


def test_a_run_that_ends_before_it_has_made_up_for_going_back_is_degraded():
    result = train(partial(neox, 0.03), 23, Remedies(attention_logit=1))
    assert result.summary["health"] == "degraded" and "going back to step 0" in result.summary["ailments"][0]


def test_the_first_bad_step_is_no_part_of_the_level_that_going_back_owes():
    run = SimpleNamespace(health=Health(well_at=0), step=lambda: 2, shield=Shield())
    run.model = SimpleNamespace(is_compiled=lambda: False)
    instabilities = Instabilities(attention_logit=100, recently=50)
    instabilities.join(run)
    for step, loss in enumerate([0.2, 5.0]):
        instabilities.follow(SimpleNamespace(step=step, loss=loss, grad_norm=1.0))
    instabilities.rolled_back(0, is_for_remedy=True)
    instabilities.follow(SimpleNamespace(step=3, loss=4.0, grad_norm=1.0))
    assert "going back to step 0" in run.health.summary()["ailments"][0]


@pytest.mark.parametrize("trouble", ["unwritable", "damaged", "off"])
def test_without_snapshots_on_disk_it_goes_back_as_far_as_memory_reaches(tmp_path, trouble):

    def build():
        training = regression(2.0)
        if trouble == "damaged":
            files = partial(tmp_path.glob, "remedy_snapshots/*")
            training.before_step = lambda step: [path.write_bytes(b"torn") for path in files()]
        return training

    if trouble == "unwritable":
        (tmp_path / "remedy_snapshots").touch()
    guards = default_guards(Remedies(reach=0 if trouble == "off" else 100))
    result = Run("", "", "", 250, 0.5, build).train(guards, tmp_path)
    assert result.learned and remedies(result)
    assert ("watch_failures" in result.summary) == (trouble != "off")


@pytest.mark.parametrize(
    ("logits", "losses", "runs_away"),
    [
        ([(0, 1), (20, 30), (40, 200)], [3.0] * 40, True),
        ([(0, 1), (20, 30), (40, 200)], [3.0] * 30 + [1.0] * 10, False),  # it is solving its task
        ([(0, 1), (20, 30), (40, 200)], [0.01] * 40, False),  # it has solved it
        ([(step, 1 + step / 10) for step in range(0, 3000, 100)], [3.0] * 40, False),
        ([(0, 5000), (20, 6000), (40, 5500)], [3.0] * 40, False),  # it came pretrained with them
    ],
)
def test_which_logits_are_running_away(logits, losses, runs_away):
    course = History(losses, first=3.0)
    for look in logits:
        course.add_logit(*look)
    assert (course.runaway(100) is not None) == runs_away


def test_logits_that_come_with_the_data_are_left_alone():
    def build():
        model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), nn.Linear(16, 1))

        def batch(step):
            return torch.randn(8, 6, 16) * (30 if step >= 60 else 1), torch.randn(8, 6, 1)

        def loss(batch):
            return F.mse_loss(model(batch[0]), batch[1])

        return Training(
            model, torch.optim.Adam(model.parameters(), 1e-3), batch, loss, lambda: loss(batch(0))
        )

    result = train(build, 130, Remedies())
    assert any("Attention logits" in event["message"] for event in result.events)  # the warning of drift
    assert not result.differences(train_unguarded(build, 130))


def test_with_no_room_in_memory_it_goes_back_through_the_disk():
    with pytest.warns(UserWarning, match="do not fit"):
        healed = train(partial(regression, 2.0), 250, Remedies(), Recovery(snapshot_budget_gb=0))
    assert healed.halt is None and healed.error < 0.5


# Rows


def table(eps):
    """Without an epsilon, Adam divides zero by zero in each row that has had no gradient yet."""
    model = nn.Sequential(nn.Embedding(200, 8), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(
        [{"params": model[0].parameters(), "eps": eps}, {"params": model[1].parameters()}], 0.03
    )

    def loss(ids):
        return F.mse_loss(model(ids).squeeze(-1), (ids % 2).float())

    return Training(
        model, optimizer, lambda step: torch.randint(150, (32,)), loss, lambda: loss(torch.arange(150))
    )


def test_rows_that_keep_blowing_up_lose_their_bad_updates_and_the_rest_trains():
    halted = train(partial(table, 0.0), 50)
    assert "a row of 0.weight that blows up keeps its last value" in str(halted.halt)

    healed = train(partial(table, 0.0), 150, Remedies())
    assert (actions(healed), in_force(healed)) == ([(0, "rollback"), (1, "remedy")], ["rows:0.weight"])
    assert healed.error < 1.5 * train_unguarded(partial(table, 1e-8), 150).error + 1e-3
    untrained = train_unguarded(partial(table, 0.0), 0).state["weights/0.weight"]
    assert torch.equal(healed.state["weights/0.weight"][150:], untrained[150:])
    assert all(tensor.isfinite().all() for tensor in healed.state.values())


def test_optimizer_state_that_keeps_blowing_up_is_reset():
    fault = Fault(
        target="optimizer_state",
        where="0.weight",
        state="exp_avg_sq",
        row=3,
        kind="inf",
        step=30,
        lasting=True,
    )
    healed = train(partial(table, 1e-8), 150, Remedies(), fault)
    assert [action for _, action in actions(healed)] == ["rollback", "remedy"] and healed.error < 0.02


def test_a_weight_with_no_sound_update_at_all_halts_the_run():
    fault = Fault(
        target="optimizer_state", where="0.weight", kind="scale", factor=math.nan, step=30, lasting=True
    )
    result = train(partial(table, 1e-8), 400, Remedies(max_remedies=2), fault)
    assert result.halt and in_force(result) == []
    assert any("Every row has been left out" in event["message"] for event in result.events)


def test_rows_never_take_a_snapshots_weights_for_their_last_good_ones(monkeypatch):
    """This run's loss rises by design, so `Remedies` tries its step on earlier weights."""
    seen, mend = [], MendRows.before_pass
    monkeypatch.setattr(MendRows, "before_pass", lambda remedy: seen.append(mend(remedy)))
    run = RUNS["weight_of_a_term_ramps_up"]
    result = run.train(default_guards(Remedies(start_with=["rows:0.weight"])))
    assert len(seen) == run.steps < result.calls
