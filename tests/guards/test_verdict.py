"""The verdict follows from what is open. Each kind of doubt is tried beside a healthy run that looks like it."""

import copy
import json

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn

import guardtrain
from guardtrain import DivergenceProbe, Fault, Recovery, SetupGuard, default_guards
from tests.healthy.parts import Blobs, Curve, Transformer, adam, classification, counting, mlp, regression
from tests.healthy.registry import Training
from tests.support.runs import actions, at, train, train_unguarded
from tests.support.toy import Toy, fit, read_lines

DOUBTS = {}


def doubt(topic, steps=60):
    """Registers a function from `broken` to a `Training`."""

    def register(build):
        DOUBTS[build.__name__] = build, topic, steps
        return build

    return register


def blobs(model=None, **changes):
    return classification(model or mlp(8, 32, 4), Blobs(), **changes)


def after(training, step, action):
    training.update = lambda now: (training.optimizer.step(), at(step, action)(now))
    return training


def with_loss(training, change):
    """`change` takes the step and the loss."""
    plain, steps = training.loss, []
    training.before_step, training.loss = steps.append, lambda batch: change(steps[-1], plain(batch))
    return training


@doubt("no gradient", steps=3)
def an_optimizer_of_frozen_weights(broken):
    model = mlp(8, 32, 4)
    model[2 if broken else 0].requires_grad_(False)
    return blobs(model, optimizer=adam(model[2]))


@doubt("no gradient", steps=8)
def a_loss_whose_factor_is_zero(broken):
    return with_loss(blobs(), lambda step, loss: loss * (not broken and step > 3))


@doubt("no gradient")
def a_factor_that_drops_to_zero(broken):
    if broken:
        return with_loss(blobs(), lambda step, loss: loss * (step < 10))
    model, x = nn.Linear(8, 1), torch.randn(4, 8)  # a hinge loss that is solved
    return Training(
        model, adam(model, 0.1), lambda step: x, lambda x: F.relu(1 - model(x)).square().mean(), lambda: 0
    )


@doubt("no gradient")
def dead_activations(broken):
    training = blobs(mlp(8, 32, 4, activation=nn.ReLU))
    first = training.model[0]
    return after(training, 5, lambda: first.bias.fill_(-12) if broken else first.requires_grad_(False))


@doubt("no gradient")
def a_backbone_that_is_cut_off(broken):
    model, steps = nn.ModuleList([nn.Linear(8, 32), nn.Linear(8, 32), nn.Linear(32, 1)]), []

    def loss(x):
        hidden = model[0](x) if steps[-1] < 10 else model[0](x).detach() if broken else model[1](x)
        return F.mse_loss(model[2](hidden), x[:, :1])

    return Training(model, adam(model, 1e-3), lambda step: torch.randn(16, 8), loss, lambda: 0, steps.append)


@doubt("updates")
def a_rate_that_is_far_too_low(broken):
    model = mlp(8, 32, 4)
    return blobs(model, optimizer=adam(model, 1e-8 if broken else 1e-5))


@doubt("updates")
def a_step_that_becomes_empty(broken):
    training = blobs()
    if broken:
        training.update = lambda step: step < 25 and training.optimizer.step()
    else:
        training.scheduler = torch.optim.lr_scheduler.LambdaLR(
            training.optimizer, lambda step: float(step < 35)
        )
    return training


@doubt("updates")
def a_scheduler_that_is_stepped_for_each_batch(broken):
    training = blobs()
    training.scheduler = torch.optim.lr_scheduler.StepLR(training.optimizer, 1 if broken else 20)
    return training


@doubt("no gradient")
def towers_that_no_longer_take_turns(broken):
    model, steps = nn.ModuleList(nn.Linear(8, 1) for _ in range(3)), []

    def loss(x):
        towers = model if steps[-1] == 0 else [model[0 if broken else steps[-1] % 3]]
        return sum(F.mse_loss(tower(x), x[:, :1]) for tower in towers)

    return Training(model, adam(model), lambda step: torch.randn(16, 8), loss, lambda: 0, steps.append)


@doubt("regression")
def a_high_loss_in_the_last_step(broken):
    """The twin has had one in every tenth."""
    return with_loss(blobs(), lambda step, loss: loss + 2 * (step == 59 if broken else step % 10 == 9))


@doubt("spoiled statistics")
def an_early_outlier_beside_a_feature_of_a_far_larger_scale(broken):
    model = nn.ModuleList([nn.BatchNorm1d(8), nn.BatchNorm1d(8, momentum=0.01), nn.Linear(8, 1)])

    def batch(step):
        return 3e4 * torch.randn(32, 8), torch.randn(32, 8) * (300 if broken and step == 3 else 1)

    def loss(batch):
        return model[2](model[0](batch[0]) + model[1](batch[1])).square().mean()

    return Training(model, adam(model), batch, loss, lambda: 0)


@doubt("updates", steps=90)
def a_rate_of_zero_that_is_not_raised(broken):
    training = blobs()
    training.scheduler = torch.optim.lr_scheduler.LambdaLR(
        training.optimizer, lambda n: float(n > 30 and not broken)
    )
    return training


@doubt("few rows", steps=2)
def an_empty_row_whose_gradient_overflows(broken):
    norms = [nn.RMSNorm(8, eps=1e-12) for _ in range(10)]
    model = nn.Sequential(nn.Embedding(64, 8), *norms, nn.Linear(8, 1))
    model[0].weight.data[5] *= not broken
    return Training(
        model, adam(model), lambda step: torch.arange(20), lambda ids: model(ids).mean(), lambda: 0
    )


@doubt("regression")
def weights_that_are_shuffled_before_the_last_step(broken):
    training = blobs()
    weight = training.model[2].weight
    return after(training, 58 if broken else 20, lambda: weight.copy_(weight.roll(1, 0)))


@doubt("regression")
def a_layer_that_is_wiped_after_the_last_update(broken):
    training = blobs()
    return after(training, 59, lambda: training.model[0].weight.mul_(0 if broken else 0.7))


@doubt("spoiled statistics")
def an_outlier_before_a_batch_norm(broken):
    training = blobs(nn.Sequential(nn.BatchNorm1d(8), mlp(8, 32, 4)))
    plain = training.batch

    def batch(step):
        x, y = plain(step)
        is_large = step == 40 if broken else step >= 40  # the data may also move to a new scale for good
        return x * (300 if is_large else 1), y

    training.batch = batch
    return training


@doubt("runaway logits", steps=45)
def attention_at_a_high_rate(broken):
    model = Transformer(16, causal=True, std=0.1)

    def loss(tokens):
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    return Training(model, adam(model, 0.3 if broken else 3e-3), lambda step: counting(), loss, lambda: 0)


@doubt("failing steps", steps=30)
def steps_that_fail_to_the_end(broken):
    return with_loss(blobs(), lambda step, loss: loss * (torch.nan if step >= (24 if broken else 29) else 1))


@pytest.mark.parametrize("name", DOUBTS)
def test_a_doubt_makes_the_run_suspect_and_its_healthy_twin_is_not(name):
    build, topic, steps = DOUBTS[name]
    twin, result = train(lambda: build(False), steps), train(lambda: build(True), steps)
    assert twin.summary["health"] in ("healthy", "recovered") and twin.summary["ailments"] == []
    cause = result.summary["first_cause"]
    assert (result.summary["health"], cause["topic"]) == ("suspect", topic)
    assert cause["text"] == result.summary["ailments"][0] and cause["advice"]
    assert actions(result) or not result.differences(train_unguarded(lambda: build(True), steps))


def test_the_row_behind_an_overflow_is_named_before_the_step_is_skipped():
    first, second, *_ = train(lambda: an_empty_row_whose_gradient_overflows(True), 1).events
    assert (first["rows"], first["where"], second["action"]) == ([5], "0.weight", "skip")


def test_a_run_that_is_ruined_again_straight_after_a_rollback_has_not_recovered():
    def build():
        training = blobs()
        return after(training, 31, lambda: training.model[2].weight.mul_(30))

    result = train(build, 32, Fault(target="weight", where="0.weight", step=30))
    assert actions(result) == [(30, "rollback")] and result.summary["health"] == "suspect"


def test_statistics_that_have_come_back_are_no_doubt():
    result = train(lambda: an_outlier_before_a_batch_norm(True), 200)
    assert [e["topic"] for e in result.events if e["kind"] == "drift"] == ["statistics"]
    assert result.summary["health"] == "healthy"


def test_a_guard_that_fails_leaves_the_run_unproven(monkeypatch, tmp_path):
    monkeypatch.setattr(guardtrain.DriftGuard, "after_step", lambda *_: 1 / 0)
    fit(Toy(), default_guards(), root=tmp_path)
    assert summary(tmp_path)["first_cause"]["topic"] == "unwatched"


def test_an_update_that_goes_into_a_cuda_graph_leaves_the_run_unproven(monkeypatch, tmp_path):
    monkeypatch.setattr("guardtrain.compat.calls.is_capturing", lambda: True)
    with pytest.warns(UserWarning, match="replays of a CUDA graph are not guarded"):
        fit(Toy(), default_guards(), root=tmp_path)
    assert (summary(tmp_path)["health"], summary(tmp_path)["first_cause"]["topic"]) == (
        "suspect",
        "unwatched",
    )


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def train_in(folder, training, steps, *own, state=None):
    guards = default_guards(*own)
    with guardtrain.GuardedLoop(
        training.model, training.optimizer, training.loss, folder, guards=guards
    ) as loop:
        if state:
            loop.load_state_dict(state)
        for step in range(loop.step, loop.step + steps):
            training.before_step(step)
            if loop.forward_backward(training.batch(step)):
                training.optimizer.step()
        return json.loads(json.dumps(loop.state_dict()))


@pytest.mark.parametrize("mend", [None, "raise the rate", "ignore it"])
def test_a_mistake_survives_a_resume_into_a_new_folder_until_it_is_mended(mend, tmp_path):
    training = a_rate_that_is_far_too_low(True)
    state = train_in(tmp_path / "a", training, 25)
    if mend == "raise the rate":
        training.optimizer.param_groups[0]["lr"] = 1e-3
    own = [SetupGuard(ignore=["updates"])] * (mend == "ignore it")
    state = train_in(tmp_path / "b", training, 2, *own, state=state)
    assert summary(tmp_path / "b")["health"] == ("healthy" if own else "suspect")
    train_in(tmp_path / "c", training, 25, *own, state=state)
    assert summary(tmp_path / "c")["health"] == ("healthy" if mend else "suspect")


@pytest.mark.parametrize(("steps", "health"), [(12, "suspect"), (25, "healthy")])
def test_a_divergence_is_open_until_the_two_have_agreed_for_as_long(steps, health, tmp_path):
    fault = Fault(
        target="activation", where="blocks.1.up", kind="scale", factor=1.1, step=3, until=9, lasting=True
    )
    probe = DivergenceProbe("blocks.*", lambda live: type(live)(), every_n_steps=1)
    fit(Toy(), [fault, *default_guards(probe)], root=tmp_path, max_steps=steps)
    assert (summary(tmp_path)["health"], summary(tmp_path)["first_divergence_step"]) == (health, 3)


@pytest.mark.parametrize("where", ["blocks.1.up", "last"], ids=["in a probed block", "after all of them"])
def test_a_spike_is_a_modules_own_only_if_the_reference_does_not_have_it(where):
    fault = Fault(
        target="activation_gradient", where=where, kind="scale", factor=1e3, step=22, until=22, lasting=True
    )
    probe = DivergenceProbe("blocks.*", lambda live: type(live)(), every_n_steps=11)
    (spike,) = [
        e for e in fit(Toy(), [fault, *default_guards(probe)], max_steps=23).events if e["kind"] == "spike"
    ]
    is_own = where != "last"
    assert (
        ("The gradient of blocks.1 is" in spike["message"]) == (spike["cause"] == "implementation") == is_own
    )


def test_a_finding_that_an_earlier_release_stored_still_counts_and_can_close(tmp_path):
    training = blobs()
    state = train_in(tmp_path / "a", training, 25)
    ruin = {
        "text": "its loss has been far above the untrained model's since step 9",
        "is_harm": True,
        "since": 9,
    }
    state["recorder"]["health"] = {"findings": {"ruin": ruin}, "has_acted": False, "well_at": 8}
    for steps, health in ((0, "degraded"), (3, "healthy")):
        train_in(tmp_path / health, training, steps, state=state)
        assert summary(tmp_path / health)["health"] == health


def test_the_summary_of_a_live_run_tells_that_it_has_turned_suspect(tmp_path):
    training, seen = an_optimizer_of_frozen_weights(True), []
    training.before_step = lambda step: step and seen.append(summary(tmp_path)["health"])
    train_in(tmp_path, training, 8)
    assert (seen[0], seen[-1]) == (None, "suspect")


def test_a_repeat_is_counted_and_the_run_ends_with_its_story(capsys):
    result = train(lambda: with_loss(blobs(), lambda step, loss: loss * (torch.nan if step % 2 else 1)), 30)
    said = capsys.readouterr()
    _, repeat = (line for line in said.out.splitlines() if line.startswith("step"))
    assert len(result.events) == 15 and repeat.endswith("The same as at step 1, 10 times so far.")
    verdict, cause, advice = (" ".join(line.split()) for line in said.err.splitlines())
    assert verdict == "guardtrain: recovered The run finished 30 steps, with 15 skips."
    assert cause.startswith("first cause Step 1: NaN in") and advice.startswith("next ")


class TestAverages:
    def damage(self):
        return Fault(target="weight", where="last.weight", kind="scale", factor=-50, step=45)

    class Shadow(L.Callback):
        """An average as people write it: each update makes new tensors."""

        def on_train_start(self, trainer, module):
            self.weights = {name: weight.detach().clone() for name, weight in module.named_parameters()}

        def on_train_batch_end(self, trainer, module, *_):
            for name, weight in module.named_parameters():
                self.weights[name] = 0.9 * self.weights[name] + 0.1 * weight.detach()

    class Rebuilt(Shadow):
        def on_train_batch_end(self, trainer, module, *_):
            self.weights = dict(self.weights)
            super().on_train_batch_end(trainer, module)

    class Flat(L.Callback):
        vector = 0

        def on_train_batch_end(self, trainer, module, *_):
            self.vector = (
                0.9 * self.vector + 0.1 * nn.utils.parameters_to_vector(module.parameters()).detach()
            )

    class Best(L.Callback):
        """No average: it keeps the weights of one moment, which a rollback must leave alone."""

        def on_train_start(self, trainer, module):
            self.kept = copy.deepcopy(module.last.state_dict() | module.state_dict())

        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 43:
                self.kept, self.then = copy.deepcopy(module.state_dict()), module.last.weight.detach().clone()

    def test_lightnings_own_and_a_dictionary_are_put_back_and_a_kept_copy_is_not(self, tmp_path):
        shadow, flat, best = self.Shadow(), self.Flat(), self.Best()
        callbacks = [L.pytorch.callbacks.WeightAveraging(avg_fn=get_ema_avg_fn(0.9)), shadow, flat, best]
        outcome = fit(Toy(), [self.damage(), *callbacks, *default_guards()], root=tmp_path, max_steps=52)
        assert outcome.events[-1]["restored_step"] == 40 and summary(tmp_path)["health"] == "recovered"
        for average in (outcome.module.last.weight, shadow.weights["last.weight"], flat.vector[-17:-1]):
            assert (average - best.then).norm() < 0.2 * best.then.norm()
        assert torch.equal(best.kept["last.weight"], best.then)

    class BestInPlace(L.Callback):
        """It writes the best weights over the last best, with their loss beside them."""

        def __init__(self, read):
            self.read = read

        def on_train_start(self, trainer, module):
            self.kept, self.loss = copy.deepcopy(self.read(module)), torch.tensor(9.0)

        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 43:
                now = self.read(module)
                self.kept.copy_(now) if torch.is_tensor(now) else self.kept.update(copy.deepcopy(now))
                self.loss.fill_(1.0)
                self.then = copy.deepcopy(self.kept)

    def test_the_best_weights_are_left_alone_even_if_they_were_written_in_place(self, tmp_path):
        average = AveragedModel(module := Toy(), avg_fn=get_ema_avg_fn(0.9))

        class Averager(L.Callback):
            def on_train_batch_end(self, trainer, module, *_):
                self.average.update_parameters(module)

        averager = Averager()
        averager.average = average
        readers = [
            nn.Module.state_dict,
            lambda module: {name: each.half() for name, each in module.state_dict().items()},
            lambda module: nn.utils.parameters_to_vector(module.parameters()).detach(),
            lambda _: average.module.state_dict(),
        ]
        bests = [self.BestInPlace(read) for read in readers]
        outcome = fit(
            module, [self.damage(), averager, *bests, *default_guards()], root=tmp_path, max_steps=52
        )
        assert outcome.events[-1]["restored_step"] == 40 and summary(tmp_path)["health"] == "recovered"
        sound = bests[0].then["last.weight"]
        assert (average.module.last.weight - sound).norm() < 0.2 * sound.norm()
        for best in bests:
            torch.testing.assert_close(best.kept, best.then, rtol=0, atol=0)
            assert best.loss == 1

    def test_one_that_a_callback_builds_anew_in_each_step_is_reported(self, tmp_path):
        fit(Toy(), [self.damage(), self.Rebuilt(), *default_guards()], root=tmp_path, max_steps=75)
        assert summary(tmp_path)["first_cause"]["topic"] == "spoiled average"

    def test_a_rollback_to_a_checkpoint_takes_its_weights_and_not_their_average(self, tmp_path):
        def state_after_rollback(*callbacks):
            saver = L.pytorch.callbacks.LambdaCallback(
                on_train_batch_start=lambda t, *_: (
                    t.global_step == 5 and t.save_checkpoint(tmp_path / "a.ckpt")
                )
            )
            guards = [
                Fault(target="weight", where="last", step=7),
                *default_guards(Recovery(snapshot_budget_gb=0)),
            ]
            with pytest.warns(UserWarning, match="snapshot"):
                return fit(Toy(), [*callbacks, saver, *guards], max_steps=9).trainer.callback_metrics["loss"]

        assert state_after_rollback(L.pytorch.callbacks.WeightAveraging()) == state_after_rollback()

    @pytest.mark.parametrize(
        ("decay", "updates", "steps", "health"),
        [
            (0.99, range(999), 75, "suspect"),
            (0.9, range(22, 999, 44), 120, "suspect"),
            (0.8, range(999), 200, "recovered"),
            (0.99, [5], 120, "recovered"),
        ],
        ids=["an average", "once in an epoch", "one that has forgotten", "a frozen copy"],
    )
    def test_in_a_loop_of_ones_own_it_is_out_of_reach(self, decay, updates, steps, health):
        def build():
            training = regression(mlp(8, 32, 1), Curve(noise=0.3))
            average = AveragedModel(training.model, avg_fn=get_ema_avg_fn(decay))
            training.before_step = lambda step: step in updates and average.update_parameters(training.model)
            return training

        result = train(
            build, steps, Fault(target="weight", where="2.weight", kind="scale", factor=30, step=65)
        )
        assert actions(result) == [(68, "rollback")] and result.summary["health"] == health


def test_a_nan_in_validation_is_a_doubt_until_a_round_has_none(tmp_path):
    class Broken(Toy):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", torch.nan if self.global_step == 4 else 1.0)

    for steps, health in ((4, "suspect"), (8, "healthy")):
        options = {"val": [[torch.zeros(2, 8)]], "val_check_interval": 4, "root": tmp_path / health}
        fit(Broken(), default_guards(), max_steps=steps, **options)
        assert summary(tmp_path / health)["health"] == health and read_lines(
            tmp_path / health / "events.jsonl"
        )
