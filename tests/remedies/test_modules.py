"""The remedies that run a module differently, in a plain loop and on models that are not ours."""

import copy
import math
import pickle
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import guardtrain
from guardtrain import DivergenceProbe, Fault, Recovery, Remedies, default_guards
from guardtrain.errors import InputError
from guardtrain.records.folder import RunFolder
from tests.support.miscompiled import miscompiling

QUICK_TO_HALT = {"max_rollbacks": 0, "skips_in_a_row": 2}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        return x + torch.tanh(self.linear(self.norm(x)))


class Net(nn.Module):
    def __init__(self, layer=Layer, depth=2):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(8, 16)
        self.layers = nn.ModuleList(layer() for _ in range(depth))
        self.last = nn.Linear(16, 1)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return self.last(x).squeeze(-1)


def batch(step):
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(step))
    return x, x.sum(-1).sin()


@dataclass
class Result:
    weights: list
    events: list
    summary: dict

    @property
    def actions(self):
        return [(event["step"], event["action"]) for event in self.events if event["action"] != "log"]

    @property
    def in_force(self):
        return [remedy["name"] for remedy in self.summary["remedies"]]

    def equals(self, other):
        return all(map(torch.equal, self.weights, other.weights))


@pytest.fixture
def train(tmp_path):
    def train(model, *guards, steps=8, loss=None, data=batch, before=lambda step: None):
        folder = Path(tmp_path, str(len(list(tmp_path.iterdir()))))
        optimizer = torch.optim.SGD(model.parameters(), 0.02)
        loss = loss or (lambda batch: F.mse_loss(model(batch[0]).float(), batch[1]))
        try:
            with guardtrain.GuardedLoop(
                model, optimizer, loss, folder, guards=default_guards(*guards)
            ) as loop:
                for step in range(steps):
                    before(step)
                    if loop.forward_backward(data(step)):
                        optimizer.step()
        except guardtrain.GuardHalt:
            pass
        records = RunFolder(folder)
        result = Result(list(model.parameters()), list(records.events), records.read_summary())
        assert "watch_failures" not in result.summary
        return result

    torch.compiler.reset()
    return train


# Compiled code


def wrap_layer(net, backend):
    net.layers[1] = torch.compile(net.layers[1], backend=backend)


def wrap_every_layer(net, backend):
    for index, layer in enumerate(net.layers):
        net.layers[index] = torch.compile(layer, backend=backend)


def layer_in_place(net, backend):
    net.layers[1].compile(backend=backend)


def forward_of_layer(net, backend):
    net.layers[1].forward = torch.compile(net.layers[1].forward, backend=backend)


def function_in_layer(net, backend):
    layer, tanh = net.layers[1], torch.compile(lambda x: torch.tanh(x), backend=backend)
    layer.forward = lambda x: x + tanh(layer.linear(layer.norm(x)))


def wrap_model(net, backend):
    return torch.compile(net, backend=backend, fullgraph=True)


def model_in_place(net, backend):
    net.compile(backend=backend)


@pytest.mark.parametrize(
    ("compile_it", "remedy"),
    [
        (wrap_layer, "uncompiled:layers.1"),
        (wrap_every_layer, "uncompiled:layers.*"),
        (layer_in_place, "uncompiled:layers.1"),
        (forward_of_layer, "uncompiled:layers.1"),
        (function_in_layer, "uncompiled:layers.1"),
        (wrap_model, "uncompiled"),
        (model_in_place, "uncompiled"),
    ],
)
def test_the_smallest_miscompiled_part_runs_uncompiled_and_no_step_is_lost(train, compile_it, remedy):
    net = Net()
    wrapper = compile_it(net, miscompiling(torch.tanh))
    model = net if wrapper is None else wrapper
    healed = train(model, Remedies())
    assert (healed.actions, healed.in_force) == ([(0, "remedy")], [remedy])
    assert (healed.events[0]["cause"], healed.summary["health"]) == ("implementation", "recovered")
    assert healed.equals(train(Net()))
    assert model(batch(0)[0]).isfinite().all()  # it stays cured, for evaluation


def test_a_compiled_loss_function(train):
    net = Net()
    loss = torch.compile(lambda batch: F.mse_loss(net(batch[0]), batch[1]), backend=miscompiling(torch.tanh))
    evaluated = []
    healed = train(net, Remedies(), loss=loss, before=lambda step: evaluated.append(loss(batch(0)).item()))
    assert healed.equals(train(Net()))
    assert [math.isfinite(value) for value in evaluated] == [False] + [True] * 7


def test_a_hugging_face_model(train):
    def gpt2():
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=32, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
        )
        return transformers.GPT2LMHeadModel(config)

    def fit(model, *guards):
        def tokens(step):
            return torch.randint(32, (4, 12), generator=torch.Generator().manual_seed(step))

        return train(model, *guards, loss=lambda ids: model(ids, labels=ids).loss, data=tokens)

    model = gpt2()
    model.transformer.h[1].mlp.compile(backend=miscompiling(torch.tanh))
    healed = fit(model, Remedies())
    assert healed.actions == [(0, "remedy")] and healed.equals(fit(gpt2()))


def miscompiled(garbage=math.nan):
    net = Net()
    wrap_layer(net, miscompiling(torch.tanh, garbage))
    return net


def test_a_halt_names_the_remedy_and_its_permanent_form_needs_no_incident(train):
    halted = train(miscompiled(), Recovery(**QUICK_TO_HALT))
    assert halted.summary["status"] == "halted" and halted.in_force == []
    assert re.fullmatch(r"Try Remedies\(\).* layers.1 runs uncompiled.", halted.events[-1]["advice"])

    (remedy,) = train(miscompiled(), Remedies()).summary["remedies"]
    again = train(miscompiled(), eval(remedy["permanent"]))
    assert (again.events, again.in_force, again.summary["health"]) == ([], [remedy["name"]], "healthy")


@pytest.mark.parametrize("halt", [False, True])
def test_finite_garbage_that_only_the_probe_sees(train, halt):
    healed = train(miscompiled(0.5), DivergenceProbe("layers.*", halt=halt, every_n_steps=2), Remedies())
    assert [(event["kind"], event["action"]) for event in healed.events] == [
        ("divergence", "log"),
        ("divergence", "remedy"),
    ]
    assert healed.equals(train(Net()))


def test_the_halt_of_a_probe_names_the_remedy(train):
    (event,) = train(miscompiled(0.5), DivergenceProbe("layers.*", halt=True)).events
    assert event["action"] == "halt" and "layers.1 runs uncompiled" in event["advice"]


# Precision


class Overflowing(Layer):
    """A ratio whose squares are too large for fp16."""

    size = 1000.0

    def forward(self, x):
        big = self.linear(x) * self.size
        return x + big * big / (big * big + self.size**2)


class Cancelling(Layer):
    """A sum that bf16 rounds away."""

    def forward(self, x, is_wide=True):
        one = self.linear(x).detach() * 0 + 1
        one = one if is_wide else one.bfloat16()
        return x + torch.tanh(self.linear(x)) * 1e-3 / ((one + 1e-3) - one)


def under_autocast(model, dtype):
    def loss(batch):
        with torch.autocast("cpu", dtype):
            return F.mse_loss(model(batch[0]).float(), batch[1])

    return loss


def in_bf16(model):
    return lambda batch: F.mse_loss(model(batch[0].bfloat16()).float(), batch[1])


def with_one(layer):
    net = Net()
    net.layers[1] = layer()
    return net


@pytest.mark.parametrize(("layer", "dtype"), [(Overflowing, torch.float16), (Cancelling, torch.bfloat16)])
@pytest.mark.parametrize("is_mixed", [True, False])
def test_a_module_that_fails_in_low_precision_runs_in_fp32(train, layer, dtype, is_mixed):
    net = with_one(layer) if is_mixed else with_one(layer).to(dtype)
    loss = under_autocast(net, dtype) if is_mixed else lambda b: F.mse_loss(net(b[0].to(dtype)).float(), b[1])
    healed = train(net, Remedies(), loss=loss)
    assert (healed.actions, healed.in_force) == ([(0, "remedy")], ["fp32:layers.1"])
    assert healed.events[0]["remedy"] == "layers.1 runs in fp32"
    for ours, exact in zip(healed.weights, train(with_one(layer)).weights, strict=True):
        assert ours.dtype == (torch.float32 if is_mixed else dtype)
        torch.testing.assert_close(ours.float(), exact, atol=0.02, rtol=0)
    assert not torch.equal(
        net.layers[1].linear.weight.float(), with_one(layer).layers[1].linear.weight.to(dtype).float()
    )


def test_a_fault_of_every_layer_takes_one_remedy(train):
    net = Net(Cancelling, depth=10)
    assert train(net, Remedies(), loss=under_autocast(net, torch.bfloat16)).in_force == ["fp32:layers.*"]


@pytest.mark.parametrize("is_mixed", [True, False])
def test_a_module_in_fp32_stays_in_its_compiled_graph(train, is_mixed):
    net = Net(Cancelling) if is_mixed else Net(Cancelling).bfloat16()
    model = torch.compile(net, backend="eager", fullgraph=True)
    loss = under_autocast(model, torch.bfloat16) if is_mixed else in_bf16(model)
    assert train(model, Remedies(), loss=loss).in_force == ["fp32:layers.*"]


def test_a_module_in_fp32_still_fills_the_list_that_it_is_given(train):
    class Reporting(Cancelling):
        def forward(self, x, terms, mask):
            terms.append(x.square().mean())
            return super().forward(x * mask)

    def loss(batch):
        x, terms = net.first(batch[0].bfloat16()), []
        for layer in net.layers:
            x = layer(x, terms, mask=x.new_ones(1).expand_as(x))
        counts.add(len(terms))
        return F.mse_loss(net.last(x).squeeze(-1).float(), batch[1]) + sum(terms)

    net, counts = Net(Reporting).bfloat16(), set()
    assert train(net, Remedies(), loss=loss).in_force == ["fp32:layers.*"] and counts == {2}


def test_the_remedy_of_a_module_that_is_removed_goes_with_it(train):
    net = with_one(Cancelling)
    with pytest.warns(UserWarning, match="fp32:layers.1 is no longer applied"):
        result = train(
            net,
            Remedies(),
            loss=under_autocast(net, torch.bfloat16),
            before=lambda step: step == 4 and net.layers.pop(1),
        )
    assert (result.summary["status"], result.in_force) == ("finished", [])


def test_one_batch_that_overflows_is_skipped_and_the_second_is_cured(train):
    net = with_one(Overflowing)

    def loss(sized):
        net.layers[1].size = sized[0]
        return under_autocast(net, torch.float16)(sized[1])

    healed = train(net, Remedies(), loss=loss, data=lambda step: (1e3 if step in (3, 6) else 10, batch(step)))
    assert healed.actions == [(3, "skip"), (6, "remedy")]


def test_one_fault_behind_another(train):
    net = Net()
    net.layers[0] = Cancelling()
    net.last = torch.compile(net.last, backend=miscompiling(F.linear))
    healed = train(net, Remedies(), loss=under_autocast(net, torch.bfloat16))
    assert healed.actions == [(0, "remedy")] * 2
    assert healed.in_force == ["fp32:layers.0", "uncompiled:last"]


def test_a_remedy_whose_fault_comes_back_makes_way_for_a_wider_one(train):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.is_worse = Cancelling(), False

        def forward(self, x):
            return self.inner(x, is_wide=not self.is_worse or not torch.is_autocast_enabled("cpu"))

    net = with_one(Outer)
    healed = train(
        net,
        Remedies(),
        loss=under_autocast(net, torch.bfloat16),
        before=lambda step: setattr(net.layers[1], "is_worse", step >= 4),
    )
    assert [(event["step"], event.get("remedy"), event.get("undone")) for event in healed.events] == [
        (0, "layers.1.inner runs in fp32", None),
        (4, None, "layers.1.inner runs in fp32"),
        (4, "layers.1 runs in fp32", None),
    ]
    assert healed.in_force == ["fp32:layers.1"]


def test_a_cured_model_can_be_copied_and_pickled(train):
    net, guard = with_one(Cancelling), Remedies()
    train(net, guard, loss=under_autocast(net, torch.bfloat16))
    twin, x = copy.deepcopy(net), batch(0)[0]
    nn.init.zeros_(twin.layers[1].linear.weight)
    assert not torch.equal(twin(x), net(x))
    assert torch.equal(pickle.loads(pickle.dumps(net))(x), net(x))
    assert pickle.loads(pickle.dumps(guard)).state_dict() == guard.state_dict()


# A reference


class Fused(Layer):
    """Another implementation of `Layer`, whose kernel may break."""

    is_broken, scale = False, 1.0

    def forward(self, x):
        y = x + self.scale * torch.tanh(self.linear(self.norm(x)))
        return y * math.nan if self.is_broken else y


def breaks_at(step, net):
    return lambda now: setattr(net.layers[1], "is_broken", now >= step)


def test_a_broken_kernel_gives_way_to_its_reference(train):
    net = Net(Fused)
    healed = train(
        net, DivergenceProbe("layers.*", lambda live: Layer()), Remedies(), before=breaks_at(3, net)
    )
    assert (healed.actions, healed.in_force) == ([(3, "remedy")], ["reference:layers.1"])
    assert healed.equals(train(Net()))


@pytest.mark.parametrize(("scale", "step"), [(1.01, 3), (1.0, 0)], ids=["differs", "never compared"])
def test_no_reference_stands_in_for_what_may_be_another_function(train, scale, step):
    net = Net(Fused)
    net.layers[1].scale = scale
    probe = DivergenceProbe("layers.*", lambda live: Layer())
    result = train(net, probe, Remedies(), Recovery(**QUICK_TO_HALT), before=breaks_at(step, net))
    assert (result.summary["status"], result.in_force) == ("halted", [])


# What no remedy is for


@pytest.mark.parametrize("fault", [{"target": "batch"}, {"target": "activation", "where": "layers.1"}])
def test_a_fault_that_nothing_cures_goes_as_without_remedies(train, fault):
    def run(*guards):
        return train(Net(), Fault(**fault, step=3, lasting=True), Recovery(max_skips=4), *guards, steps=12)

    plain, treated = run(), run(Remedies())
    assert treated.actions == plain.actions and treated.equals(plain)
    assert treated.actions[-1][1] == "halt" and "No remedy" in treated.events[-1]["message"]


def test_luck_is_not_taken_for_a_cure(train):
    net = Net(Fused)

    def loss(batch):
        is_lucky = "forward" in vars(net.layers[1]) or loss.was_lucky  # it clears up during the first trial
        loss.was_lucky = is_lucky
        net.layers[1].is_broken = not is_lucky
        return F.mse_loss(net(batch[0]), batch[1])

    loss.was_lucky = False
    result = train(net, Remedies(), loss=loss)
    assert (result.actions, result.in_force) == ([(0, "skip")], [])


@pytest.mark.parametrize(
    ("options", "words"),
    [({"max_remedies": 0}, "max_remedies=0"), ({"exclude": ["uncompiled"]}, "No remedy")],
)
def test_the_budget_and_exclusions(train, options, words):
    result = train(miscompiled(), Remedies(**options), Recovery(**QUICK_TO_HALT))
    assert result.summary["status"] == "halted" and words in result.events[-1]["message"]


def test_mistakes_are_named(train):
    with pytest.raises(ValueError, match="Did you mean uncompiled"):
        Remedies(exclude=["uncompile"])
    with pytest.raises(ValueError, match="several rates"):
        Remedies(start_with=["rate:0.5", "rate:0.1"])
    for spec, words in [
        ("fp32:layer.1", "Did you mean layers.1"),
        ("rate:half", "positive factor"),
        ("rows:first", "first.weight"),
        ("reference:layers.0", "no DivergenceProbe"),
    ]:
        with pytest.raises(InputError, match=words):
            train(Net(), Remedies(start_with=[spec]))
