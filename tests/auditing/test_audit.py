"""Mistakes that it takes an experiment to find. Each is tried beside its healthy twin."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import guardtrain
from guardtrain.errors import InputError
from tests.guards.test_setup import language, through
from tests.healthy import RUNS
from tests.healthy.parts import Transformer, adam, mlp
from tests.healthy.registry import Training

MISTAKES = {}


def mistake(topic, where=None):
    """Registers a function from `broken` to a `Training`."""

    def register(build):
        MISTAKES[build.__name__] = build, topic, where
        return build

    return register


def audited(build, steps=1, **options):
    torch.manual_seed(0)
    training = build()
    return guardtrain.audit(training.model, training.loss, *map(training.batch, range(steps)), **options)


@mistake("first loss")
def tied_head_with_large_values(broken):
    return language(Transformer(16, causal=True, std=1.0 if broken else 0.1))


@mistake("first loss")
def raw_pixels_with_soft_targets(broken):
    model = mlp(8, 16, 4)

    def batch(step):
        return torch.rand(32, 8) * (255 if broken else 1), torch.randn(32, 4).softmax(1)

    return Training(
        model, adam(model), batch, lambda pair: F.cross_entropy(model(pair[0]), pair[1]), lambda: 0
    )


@mistake("later tokens")
def two_way_attention(broken):
    return language(Transformer(16, causal=not broken, std=0.1))


@mistake("later tokens")
def a_convolution_that_looks_one_ahead_with_time_first_and_a_late_shift(broken):
    model = nn.ModuleList([nn.Embedding(16, 8), nn.Conv1d(8, 16, 3)])

    def loss(tokens):
        x = F.pad(model[0](tokens).permute(1, 2, 0), (1, 1) if broken else (2, 0))
        return F.cross_entropy(model[1](x).permute(2, 1, 0)[:-1], tokens[1:])

    return language(model, loss)


@mistake("no gradient", "2.weight")
def reentrant_checkpoint_after_a_frozen_layer_beside_an_unused_head(broken):
    model = nn.ModuleList(
        [nn.Linear(3, 3), nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8), nn.Linear(8, 1)]
    )
    return through(model, lambda x: model[3](checkpoint(model[2], model[1](x), use_reentrant=broken)))


@mistake("no gradient", "0.weight")
def rounding_with_no_straight_through(broken):
    model = mlp(8, 16, 1)

    def forward(x):
        hidden = 4 * model[0](x)
        return model[2](hidden.round() if broken else hidden + (hidden.round() - hidden).detach())

    return through(model, forward)


@mistake("no gradient", "2.weight")
def a_detach_after_a_branch_whose_factors_are_both_zero(broken):
    model = nn.ModuleList([*(nn.Linear(8, 8, bias=False) for _ in range(3)), nn.Linear(8, 1)])
    for layer in model[:2]:
        nn.init.zeros_(layer.weight)

    def forward(x):
        hidden = model[2](x)
        return model[3](model[1](model[0](x)) + (hidden.detach() if broken else hidden))

    return through(model, forward)


@mistake("stale weights", "0.weight")
def copies_that_autograd_does_not_see(broken):
    model = mlp(8, 16, 1)
    kept = {
        name: weight.detach().clone() if broken else weight.detach()
        for name, weight in model.named_parameters()
    }

    def forward(x):
        weights = {name: kept[name] + (weight - weight.detach()) for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, weights, x)

    return through(model, forward)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_found_and_its_healthy_twin_passes_the_same_check(name):
    build, topic, where = MISTAKES[name]
    healthy, broken = audited(lambda: build(False)), audited(lambda: build(True))
    assert healthy.ok and topic in healthy.checked, healthy
    assert [(each["topic"], each["where"]) for each in broken.findings] == [(topic, where)]
    assert not broken.ok and broken.findings[0]["message"] in str(broken)


def test_no_hard_healthy_run_has_a_finding():
    """The GAN takes six steps to give each of its halves a turn."""
    reports = {name: audited(run.build, 6 if name == "gan" else 1) for name, run in RUNS.items()}
    assert not {name: str(report) for name, report in reports.items() if not report.ok}


def test_a_target_network_in_the_optimizer_is_no_mistake():
    def build():
        online = mlp(8, 16, 1)
        model = nn.ModuleList([online, copy.deepcopy(online)])
        return through(model, lambda x: online(x) - model[1](x).detach() / 2)

    assert audited(build).ok


def test_the_model_and_the_random_streams_are_left_as_they_were():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    model.teacher, outside = nn.Parameter(torch.zeros(()), requires_grad=False), nn.Parameter(torch.ones(()))
    model.register_buffer("lazy", None)

    def forward(x):
        model.teacher.data += 1
        model.lazy = x.mean(0)
        return model(x) * outside

    training = through(model, forward)
    batch = training.batch(0)
    model(batch[0]).sum().backward()

    def everything():
        gradients = [weight.grad for weight in (*model.parameters(), outside)]
        return copy.deepcopy([model.state_dict(), gradients, torch.get_rng_state()])

    before = everything()
    assert guardtrain.audit(model, training.loss, batch).checked
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)


def test_a_check_that_cannot_tell_says_so():
    report = audited(lambda: rounding_with_no_straight_through(False))
    assert report.not_checked.keys() == {"first loss", "later tokens"}
    assert "Not checked: first loss, because the loss is not" in str(report)


def test_a_topic_can_be_ignored_and_a_misspelt_one_is_refused():
    assert audited(lambda: tied_head_with_large_values(True), ignore=["first loss"]).ok
    with pytest.raises(InputError, match="first loss"):
        audited(lambda: tied_head_with_large_values(True), ignore=["frist loss"])
