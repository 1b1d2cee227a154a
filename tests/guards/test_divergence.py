"""The probe on a user's own modules. tests/trainer/test_probe.py has TE against native."""

import copy
import json

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from guardtrain import DivergenceProbe, Fault, default_guards
from guardtrain.compat import kernels
from guardtrain.errors import InputError
from tests.support.toy import Block, Toy, assert_same, fit, read_lines


class Skew(torch.autograd.Function):
    """Wrong in one direction only."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward_factor = backward
        return x * forward

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.backward_factor, None, None


class Layer(nn.Module):
    def __init__(self, skew=lambda: (1, 1), dropout=0.0):
        super().__init__()
        self.skew, self.dropout = skew, dropout
        self.attn = nn.MultiheadAttention(32, 2, batch_first=True, dropout=dropout)
        self.norm = nn.LayerNorm(32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        normed = F.layer_norm(x, (32,))
        x = x + self.attn(normed, normed, normed, need_weights=False)[0]
        return x + F.dropout(Skew.apply(self.mlp(self.norm(x)), *self.skew()), self.dropout, self.training)


class Stack(L.LightningModule):
    def __init__(self, *layers, massive=0.0):
        super().__init__()
        self.embed, self.blocks, self.massive = nn.Linear(1, 32), nn.ModuleList(layers), massive

    def training_step(self, batch, batch_idx):
        x = self.embed(batch[0][..., None]).float() + self.massive * (torch.arange(32) == 3)
        for block in self.blocks:
            x = block(x)
        return F.mse_loss(x[..., 4:].mean((1, 2)).float(), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def probe(**options):
    return DivergenceProbe(
        **{"modules": "blocks.*", "reference": lambda live: Layer(), "every_n_steps": 1} | options
    )


def skewed_from(step, factors):
    module = Stack(Layer(), Layer(lambda: factors if module.global_step >= step else (1, 1)), Layer())
    return module


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(("factors", "phase"), [((1.1, 1), "forward"), ((1, 1.1), "backward")])
def test_a_fault_from_step_k_is_one_event_at_step_k(precision, factors, phase):
    (event,) = fit(skewed_from(5, factors), [probe()], precision=precision).events
    assert [event[key] for key in ("step", "where", "phase", "part", "cause")] == [
        5,
        "blocks.1",
        phase,
        "mlp",
        "implementation",
    ]
    assert event["blocks"] == ["blocks.1"]


def test_sparse_probes_give_the_last_step_that_agreed(tmp_path):
    (event,) = fit(skewed_from(5, (1.1, 1)), [probe(every_n_steps=4)], root=tmp_path).events
    assert (event["step"], event["last_agreed_step"]) == (8, 4)
    assert [
        row["step"] for row in read_lines(tmp_path / "metrics.jsonl") if "divergence/blocks.0" in row
    ] == [0, 4, 8]


def test_a_bug_under_bf16_noise_is_found_in_fp32_at_the_first_step():
    (event,) = fit(skewed_from(0, (1.0002, 1)), [probe()], precision="bf16-mixed").events
    assert event["step"] == 0 and event["ratio"] < 5 < event["threshold"] < event["fp32_ratio"]


def test_a_massive_channel_hides_nothing():
    module = Stack(Layer(), Layer(), massive=1e5)
    planted = Fault(
        target="activation", where="blocks.1.mlp", kind="scale", factor=1.01, step=3, lasting=True
    )
    assert fit(module, [planted, probe()]).actions == [(3, "log")]


def test_one_wrong_element_that_never_comes_back_is_transient():
    def nudge(module, args, output):
        if next(calls) == 4:
            return output + 0.5 * (torch.arange(output.numel()) == 77).view_as(output)

    calls, module = iter(range(1000)), Stack(Layer())
    module.blocks[0].register_forward_hook(lambda *a: nudge(*a) if a[0] is module.blocks[0] else None)
    (event,) = fit(module, [probe()], precision="bf16-mixed").events
    assert (event["step"], event["cause"], event["tensor"]) == (4, "transient", "output")


@pytest.mark.parametrize(
    ("ours", "theirs", "events"), [(0.1, 0.1, 0), (0.1, 0.0, 1), (0.0, 0.1, 1), (0.1, 0.2, 1)]
)
def test_dropout_is_compared_by_rate(ours, theirs, events):
    outcome = fit(Stack(Layer(dropout=ours)), [probe(reference=lambda live: Layer(dropout=theirs))])
    assert len(outcome.events) == events
    assert all("Dropout is" in event["message"] for event in outcome.events)


def test_shared_dropout_does_not_hide_a_bug():
    module = Stack(Layer(lambda: (1.1, 1), dropout=0.1))
    assert fit(module, [probe(reference=lambda live: Layer(dropout=0.1))]).actions == [(0, "log")]


def test_a_tight_memory_budget_is_announced_and_still_finds_the_step():
    with pytest.warns(UserWarning, match=r"took \d+ of 32 samples"):
        outcome = fit(skewed_from(3, (1, 1.2)), [probe(memory_budget_gb=2e-4)], precision="bf16-mixed")
    assert outcome.actions == [(3, "log")]


def test_weights_are_renamed_by_a_mapping():
    class Renamed(Block):
        def __init__(self):
            super().__init__()
            self.widen = self._modules.pop("up")

        up = property(lambda self: self._modules["up" if "up" in self._modules else "widen"])

    names = {"up.weight": "widen.weight", "up.bias": "widen.bias"}
    assert fit(Toy(), [probe(reference=lambda live: Renamed(), mapping=names)]).events == []
    (event,) = fit(Toy(), [probe(reference=lambda live: Renamed())]).events
    assert "do not map" in event["message"] and "widen.weight" in event["message"]


@pytest.mark.parametrize("pattern", ["blocks.*", "blocks.*.attn", "blocks.*.mlp.?"])
def test_the_probe_never_changes_the_run(pattern, tmp_path):
    def make():
        torch.manual_seed(0)
        return Stack(Layer(dropout=0.1), Layer(dropout=0.1))

    probed = fit(make(), [probe(modules=pattern, reference=copy.deepcopy)], root=tmp_path)
    assert probed.events == []
    assert len(read_lines(tmp_path / "metrics.jsonl")) == 12
    assert_same(probed, fit(make()))


def test_one_module_may_be_the_twin_of_all():
    (event,) = fit(skewed_from(2, (1.1, 1)), [probe(reference=Layer())], max_steps=4).events
    assert (event["step"], event["where"]) == (2, "blocks.1")


def test_a_list_or_a_class_is_no_guard():
    for mistake in ([probe()], DivergenceProbe):
        with pytest.raises(InputError, match="as an instance"):
            default_guards(mistake)


def test_it_can_halt_with_the_weights_of_before_that_step():
    halted = fit(skewed_from(5, (1.1, 1)), [probe(halt=True)])
    torch.manual_seed(0)
    assert halted.halt.event["kind"] == "divergence"
    assert_same(halted, fit(skewed_from(5, (1.1, 1)), max_steps=5))


def test_an_incident_is_probed_whatever_the_interval():
    planted = Fault(target="activation", where="blocks.0.mlp", step=7, until=7, lasting=True)
    (event,) = fit(Stack(Layer(), Layer()), [planted, *default_guards(probe(every_n_steps=100))]).events
    assert (event["action"], event["cause"], event["experiments"]["reference"]) == (
        "skip",
        "implementation",
        "passed",
    )


def test_compiled_blocks_are_probed_against_eager():
    def wrong_backend(graph, inputs):
        return lambda *args: [output * 1.01 for output in graph(*args)]

    for backend, events in (("aot_eager", []), (wrong_backend, [(0, "log")])):
        module = Stack(torch.compile(nn.Linear(32, 32), backend=backend))
        assert fit(module, [DivergenceProbe("blocks.*", every_n_steps=1)], max_steps=3).actions == events


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(InputError, match=r"no module matches 'layers\.\*'.*blocks\.0"):
        fit(Toy(), [probe(modules="layers.*")])


def test_a_known_difference_is_the_level_from_which_a_later_fault_stands_out():
    module = Stack(Layer(lambda: (1.5 if module.global_step >= 8 else 1.0002, 1)))
    first, later = fit(module, [probe()], precision="bf16-mixed").events
    assert first["step"] == 0 and "within the run's own rounding" in first["message"]
    assert later["step"] == 8 and "That is new" in later["message"]


def test_modules_share_an_event_only_if_they_differ_in_the_same_way():
    module = Stack(Layer(dropout=0.1), Layer(dropout=0.1), Layer(dropout=0.3))
    assert [event["blocks"] for event in fit(module, [probe()], max_steps=2).events] == [
        ["blocks.0", "blocks.1"],
        ["blocks.2"],
    ]


@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_reference_that_cannot_be_called_is_a_miss_until_it_gets_its_arguments(is_renamed, tmp_path):
    class Masked(Layer):
        def forward(self, x, mask):
            assert mask.shape == x.shape[:2]
            return super().forward(x)

    class Wrapped(nn.Sequential):
        def forward(self, x, mask):
            return self[0](x, mask)

    def probed(name, **options):
        reference = Wrapped(Masked()) if is_renamed else Masked()
        assert not fit(
            Stack(Layer()), [probe(reference=reference, **options)], root=tmp_path / name, max_steps=1
        ).events
        return json.loads((tmp_path / name / "summary.json").read_text())["probed"]["blocks.0"]

    assert probed("bare") == {"checked": 0, "missed": 1}
    assert probed("given", reference_kwargs=lambda x: {"mask": x[..., 0] > 0}) == {"checked": 1, "missed": 0}


def test_the_device_is_not_blamed_for_stale_casts_or_for_what_a_pass_does_to_its_own_buffers():
    with torch.autocast("cpu", torch.bfloat16):
        module = Stack(Layer())
        module.configure_optimizers = lambda: torch.optim.AdamW(module.parameters(), 0.1)
        (event,) = fit(module, [probe()], max_steps=3).events
    assert event["cause"] == "state" and "autocast" in event["message"]

    normed = Stack(nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)))
    assert fit(normed, [probe(reference=None)], max_steps=3).events == []


class Counted(Layer):
    """A reference that notes the step and the micro-batch of each comparison."""

    def __init__(self, module, live, seen):
        super().__init__()
        name = list(module.blocks).index(live)
        seen.append((module.global_step, module.trainer.fit_loop.epoch_loop.batch_idx % 4, name))


def test_a_step_compares_its_first_micro_batch_and_a_later_one_in_turn():
    module, seen = Stack(Layer()), []
    counting = probe(reference=lambda live: Counted(module, live, seen))
    fit(module, [counting], max_steps=4, accumulate_grad_batches=4)
    assert [each[:2] for each in seen] == [(0, 0), (0, 1), (1, 0), (1, 2), (2, 0), (2, 3), (3, 0), (3, 1)]


def test_a_retry_compares_only_the_block_in_question():
    module, seen = Stack(Layer(), Layer(), Layer()), []
    counting = probe(reference=lambda live: Counted(module, live, seen), every_n_steps=100)
    fit(
        module,
        [Fault(target="activation", where="blocks.1.mlp", step=3), *default_guards(counting)],
        max_steps=5,
    )
    assert [name for step, _, name in seen if step] == [1]


@pytest.mark.parametrize(("factor", "events"), [(1.0, 0), (1.1, 1)])
def test_compiled_code_is_not_called_again_while_cuda_graphs_hold_its_activations(
    monkeypatch, factor, events
):
    calls = []

    def backend(graph, inputs):
        return lambda *args: [calls.append(1) or output * factor for output in graph(*args)]

    torch.compiler.reset()
    monkeypatch.setattr(kernels, "uses_cuda_graphs", lambda: True)
    outcome = fit(
        Stack(torch.compile(nn.Linear(32, 32), backend=backend)), [probe(reference=None)], max_steps=2
    )
    assert len(calls) == 2 and [event["cause"] for event in outcome.events] == ["implementation"] * events
