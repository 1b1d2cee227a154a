"""Mistakes that need no NaN. Each is tried beside its healthy twin, and no check may change the run."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import guardtrain
from guardtrain import SetupGuard
from tests.healthy.parts import Curve, Transformer, adam, mlp, regression
from tests.healthy.registry import Training
from tests.support.runs import of_kind, train, train_unguarded
from tests.support.toy import Toy, fit, read_lines

MISTAKES = {}


def mistake(topic, where=None, steps=22):
    """Registers a function from `broken` to a `Training`."""

    def register(build):
        MISTAKES[build.__name__] = build, topic, where, steps
        return build

    return register


def language(model, loss=None):
    def next_token(tokens):
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    return Training(model, adam(model), lambda step: torch.randint(16, (8, 8)), loss or next_token, lambda: 0)


def through(model, forward):
    return regression(
        model, Curve(), loss=lambda batch: F.mse_loss(forward(batch[0]), batch[1]), error=lambda: 0
    )


@mistake("not optimized", "4.weight")
def a_head_that_the_optimizer_lacks(broken):
    model = mlp(8, 16, 16, 1)
    return regression(model, Curve(), optimizer=adam(model[:3] if broken else model[4]))


@mistake("updates", "1.weight")
def norm_weights_in_bf16(broken):
    model = nn.Sequential(nn.Linear(8, 16), nn.RMSNorm(16), nn.Linear(16, 1)).bfloat16()
    training = through(model, lambda x: model(x.bfloat16()).float())
    training.optimizer = adam(model, 1e-3 if broken else 1e-2)
    return training


@mistake("updates", "0.weight")
def epsilon_above_the_gradients(broken):
    training = regression(mlp(8, 16, 1), Curve())
    plain, training.optimizer = training.loss, adam(training.model, eps=1e-6 if broken else 1e-12)
    training.loss = lambda batch: plain(batch) * 1e-8
    return training


@mistake("updates", "0.weight")
def a_schedule_that_is_never_stepped(broken):
    training = regression(mlp(8, 16, 1), Curve())
    scheduler = torch.optim.lr_scheduler.LambdaLR(training.optimizer, lambda step: step * 1e-12)
    training.scheduler = None if broken else scheduler
    return training


@mistake("stale weights", "0.weight", steps=3)
def a_weight_that_is_cast_once(broken):
    model = mlp(8, 16, 1)
    kept = model[0].weight.double().t() if broken else model[0].weight.t()  # a view follows its weight
    return through(model, lambda x: model[2](x @ kept.float() + model[0].bias))


@mistake("range of momentum", "1", steps=1)
def batch_norm_momentum(broken):
    return regression(
        nn.Sequential(nn.Linear(8, 1), nn.BatchNorm1d(1, momentum=1.9 if broken else 1.0)), Curve()
    )


@mistake("few rows", "0.weight", steps=4)
def a_row_of_zeros_before_a_norm(broken):
    model = nn.Sequential(nn.Embedding(64, 8), nn.RMSNorm(8, eps=1e-12), nn.Linear(8, 1))
    model[0].weight.data[5] *= not broken
    optimizer = torch.optim.SGD(model.parameters(), 1e-12)
    return Training(model, optimizer, lambda step: torch.arange(64), lambda ids: model(ids).mean(), lambda: 0)


@mistake("range of lr", "optimizer.param_groups.0.lr", steps=15)
def a_decay_that_goes_past_zero(broken):
    training = regression(mlp(8, 16, 1), Curve())
    last = 10 if broken else 14
    training.scheduler = torch.optim.lr_scheduler.LambdaLR(training.optimizer, lambda step: 1 - step / last)
    return training


@mistake("range of betas", "optimizer.param_groups.0.betas", steps=1)
def a_group_that_gets_past_the_constructor(broken):
    model = mlp(8, 16, 1)
    group = {"params": model.parameters(), "betas": (1.5 if broken else 0.0, 0.99)}
    return regression(model, Curve(), optimizer=torch.optim.Adam([group]))


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_logged_once_and_its_healthy_twin_is_not(name):
    build, topic, where, steps = MISTAKES[name]
    assert of_kind(train(lambda: build(False), steps), "setup") == []
    result = train(lambda: build(True), steps)
    assert [(e["topic"], e["where"], e["action"]) for e in of_kind(result, "setup")] == [
        (topic, where, "log")
    ]
    assert not result.differences(train_unguarded(lambda: build(True), steps))


@pytest.mark.parametrize("first_reward", [19, 20, 21])
def test_a_first_gradient_that_has_not_been_applied_yet_is_no_mistake(first_reward):
    def build():
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        return Training(
            model,
            torch.optim.SGD(model.parameters(), 0.1),
            lambda step: torch.tensor(float(step >= first_reward)),
            lambda reward: (model(torch.ones(1)) - reward).square().sum(),
            lambda: 0,
        )

    assert of_kind(train(build, 24), "setup") == []


@pytest.mark.parametrize("unfrozen_at", [None, 0, 3])
def test_an_epsilon_that_is_zero_in_fp16_is_a_mistake_once_such_a_weight_trains(unfrozen_at, tmp_path):
    base, adapter = nn.Linear(8, 8).half().requires_grad_(False), nn.Linear(8, 1)
    model = nn.ModuleList([base, adapter])
    optimizer = torch.optim.AdamW(model.parameters())

    def loss(x):
        return adapter(base(x.half()).float()).square().mean()

    with guardtrain.GuardedLoop(model, optimizer, loss, tmp_path, guards=[SetupGuard()]) as loop:
        for step in range(4):
            base.requires_grad_(unfrozen_at is not None and step >= unfrozen_at)
            if loop.forward_backward(torch.randn(4, 8)).ok:
                optimizer.step()
    found = [(e["step"], e["topic"]) for e in read_lines(tmp_path / "events.jsonl") if e["kind"] == "setup"]
    assert found == ([] if unfrozen_at is None else [(unfrozen_at, "size of eps")])


def test_the_epsilon_is_checked_for_weights_that_join_later(tmp_path):
    model = nn.ModuleList([nn.Linear(8, 1)])
    optimizer = torch.optim.AdamW(model.parameters())

    def loss(x):
        return sum(layer(x.to(layer.weight.dtype)).float().square().mean() for layer in model)

    with guardtrain.GuardedLoop(model, optimizer, loss, tmp_path, guards=[SetupGuard()]) as loop:
        for step in range(3):
            if step == 2:
                model.append(nn.Linear(8, 1).half())
                optimizer.add_param_group({"params": list(model[1].parameters())})
            if loop.forward_backward(torch.randn(4, 8)).ok:
                optimizer.step()
    found = [(e["step"], e["where"]) for e in read_lines(tmp_path / "events.jsonl") if e["kind"] == "setup"]
    assert found == [(2, "optimizer.param_groups.1.eps")]


def test_the_rows_are_named():
    (event,) = train(lambda: a_row_of_zeros_before_a_norm(True), 10).events
    assert event["rows"] == [5] and "row 5 of 0.weight" in event["message"]


def test_a_topic_can_be_ignored():
    assert train(lambda: batch_norm_momentum(True), 1, SetupGuard(ignore=["range of momentum"])).events == []


def test_an_autocast_that_spans_the_steps_is_named_and_left_as_it_is():
    def build():
        return language(Transformer(16, causal=True, std=0.1))

    with torch.autocast("cpu", torch.bfloat16):
        result = train(build, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert not result.differences(train_unguarded(build, 3))
    assert [event["topic"] for event in result.events] == ["stale weights"]


class TestResume:
    def resumed(self, folder, spoil):
        training, file = regression(mlp(8, 8, 8, 1), Curve()), io.BytesIO()
        with guardtrain.GuardedLoop(training.model, training.optimizer, training.loss, folder) as loop:
            loop.forward_backward(training.batch(0))
            training.optimizer.step()
            torch.save([part.state_dict() for part in (training.model, training.optimizer, loop)], file)
        states = torch.load(io.BytesIO(file.getvalue()))
        spoil(states[0], states[1]["state"])
        training = regression(mlp(8, 8, 8, 1), Curve())
        with guardtrain.GuardedLoop(training.model, training.optimizer, training.loss, folder) as loop:
            for part, state in zip((training.model, training.optimizer, loop), states, strict=True):
                part.load_state_dict(state)
            loop.forward_backward(training.batch(1))
        return [(event["topic"], event["where"]) for event in read_lines(folder / "events.jsonl")]

    @pytest.mark.parametrize(
        ("spoil", "expected"),
        [
            (lambda weights, state: None, []),
            (lambda weights, state: state.pop(2), [("resumed optimizer", "2.weight")]),
            (
                lambda weights, state: state.update({0: state[2], 2: state[0]}),
                [("resumed optimizer", "0.weight")],
            ),
            (lambda weights, state: state[1]["step"].zero_(), [("resumed optimizer", "0.bias")]),
            (lambda weights, state: weights["2.bias"][3].add_(1e-6), [("resumed weights", "2.bias")]),
            (
                lambda weights, state: weights.update({"2.weight": weights["2.weight"].T}),
                [("resumed weights", "2.weight")],
            ),
        ],
        ids=["whole", "missing", "in another order", "the count", "one element", "transposed"],
    )
    def test_in_a_plain_loop(self, spoil, expected, tmp_path):
        assert self.resumed(tmp_path, spoil) == expected

    def test_a_checkpoint_saved_after_the_fit(self, tmp_path):
        class Forgetful(Toy):
            def on_load_checkpoint(self, saved):
                del saved["optimizer_states"][0]["state"][0]

        guards = guardtrain.default_guards()
        fit(Toy(), guards, max_steps=2).trainer.save_checkpoint(path := tmp_path / "half.ckpt")
        assert fit(Toy(), copy.deepcopy(guards), max_steps=3, ckpt_path=path).events == []
        (event,) = fit(Forgetful(), guards, max_steps=3, ckpt_path=path).events
        assert "optimizer state of first.weight is missing" in event["message"]
