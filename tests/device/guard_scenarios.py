"""The guards on the simulated device, around a model that is not our Llama."""

import threading

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

import guardtrain
from guardtrain import DivergenceProbe, Fault, Recovery, Remedies, default_guards
from guardtrain.numerics.device_check import check_device
from tests.auditing import parts
from tests.device import sim
from tests.support import blocks, toy
from tests.support.toy import Block, LeaveOut, Toy, assert_same, batches


def fit(module, callbacks=(), *arguments, **options):
    return toy.fit(module, callbacks, *arguments, **sim.on_device(), **options)


def test_the_device_has_a_gpus_rules():
    x, threads = torch.ones(3, device="sim", requires_grad=True), []
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    assert torch.empty(3, device="sim").isnan().all()

    x.register_hook(lambda grad: threads.append(threading.get_ident()))
    x.sum().backward()
    assert len(threads) == 1 and threads != [threading.get_ident()]

    cpu_stream = torch.get_rng_state()
    assert not torch.equal(torch.rand_like(x), torch.rand_like(x))
    assert torch.equal(cpu_stream, torch.get_rng_state())

    before, host = sim.syncs(), torch.zeros(3, pin_memory=True).copy_(x.detach(), non_blocking=True)
    assert host.sum() == 0 and sim.syncs() == before
    assert x.sum().item() == 3 == host.sum()
    for waiting in (x.cpu, x.nonzero, lambda: x[x > 0], lambda: torch.tensor([1.0], device="sim")):
        before = sim.syncs()
        waiting()
        assert sim.syncs() > before


@pytest.mark.parametrize(
    ("optimizer", "precision"), [("fused", "32-true"), ("adam", "32-true"), ("sgd", "bf16-true")]
)
def test_a_healthy_run_is_untouched_and_a_step_has_two_syncs(optimizer, precision):
    plain, guarded = sim.SyncCounter(), sim.SyncCounter()
    options = {"max_steps": 45, "precision": precision, "gradient_clip_val": 1.0}
    expected = fit(Toy(optimizer), [plain], **options)
    outcome = fit(Toy(optimizer), [guarded, *default_guards()], **options)
    assert outcome.actions in ([], [(0, "log")])  # bf16 weights lose updates
    assert_same(outcome, expected)
    # Step 0 is sampled for drift, and step 1 is the first with optimizer state. Steps 20 and 40 take snapshots.
    assert [g - p for g, p in zip(guarded.by_step, plain.by_step, strict=True)][2:] == [2] * 42


@pytest.mark.parametrize(("optimizer", "accumulate"), [("fused", 1), ("adam", 2)])
def test_every_recovery_is_exact(optimizer, accumulate):
    planted = [
        Fault(target="activation", where="blocks.1", step=2),
        Fault(target="activation_gradient", where="blocks.0", step=4),
        Fault(target="batch", step=6),
        Fault(target="weight", where="last", step=9, kind="bit_flip"),
        Fault(target="optimizer_state", where="first", step=33),
    ]
    options = {"max_steps": 36, "accumulate_grad_batches": accumulate}
    faulty = fit(Toy(optimizer), [*planted, *default_guards()], **options)
    assert faulty.actions == [(2, "retry"), (4, "retry"), (6, "skip"), (9, "rollback"), (33, "rollback")]
    assert [e["where"] for e in faulty.events] == [
        "blocks.1",
        "blocks.1",
        None,
        "last.weight",
        "first.weight",
    ]
    assert_same(faulty, fit(Toy(optimizer), [LeaveOut(faulty.left_out)], **options))


def test_remedies_add_no_sync_to_a_step_and_go_back_through_the_disk():
    counted, mending = sim.SyncCounter(), sim.SyncCounter()
    fault = Fault(target="optimizer_state", where="first.weight", row=2, step=3, lasting=True)
    fit(Toy("fused"), [counted, *default_guards()], max_steps=18)
    healed = fit(Toy("fused"), [mending, fault, *default_guards(Remedies(start_with=["fp32"]))], max_steps=18)
    assert [action for _, action in healed.actions] == ["rollback", "remedy"]
    assert mending.by_step[-5:] == counted.by_step[-5:]

    class Unstable(Toy):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 30.0, momentum=0.9)

    with pytest.warns(UserWarning, match="do not fit"):
        lowered = fit(Unstable(), default_guards(Remedies(), Recovery(snapshot_budget_gb=0)), max_steps=30)
    assert lowered.halt is None and {e["restored_step"] for e in lowered.events if "remedy" in e} == {0}


class OddSized(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 33, bias=False)

    def training_step(self, batch):
        return self.layer(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


def test_snapshots_are_pinned_and_budgeted_as_torch_rounds_them():
    class Look(L.Callback):
        def on_train_batch_end(self, *_):
            self.pinned, self.held = sim.pinned_bytes() - before, recovery.bytes_held()

    before, look, recovery = sim.pinned_bytes(), Look(), Recovery()
    fit(OddSized(), [recovery, look], max_steps=42)
    assert look.pinned == 2 * 3 * 4 * 8 * 33 + 2 * 4  # two slots of weights, two moments and a step count
    assert look.held == 2 * 3 * 2048 + 2 * 4
    with pytest.warns(UserWarning, match="Only one is kept"):
        fit(OddSized(), [Recovery(snapshot_budget_gb=1.5 * look.pinned / 1e9)], max_steps=22)


class HiddenKernel(torch.autograd.Function):
    """A copy whose backward writes a NaN without torch's knowledge, as a CUDA extension can."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        written = torch.empty_like(grad)
        with _disable_current_modes():
            written.copy_(grad)[0, 0] = torch.nan
        return written


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("operation", ["SqrtBackward0", "HiddenKernelBackward"])
def test_a_nan_born_in_backward_is_traced_under_checkpointing(reentrant, operation):
    class Spoiled(nn.Dropout):
        def forward(self, x):
            if operation == "HiddenKernelBackward":
                return HiddenKernel.apply(super().forward(x))
            return super().forward(x) + (x * 0).sqrt()

    module = Toy(checkpointing=reentrant)
    module.blocks[1].drop = Spoiled(0.2)
    (event,) = fit(module, default_guards(), max_steps=1).events
    assert (event["phase"], event["where"], event["operation"]) == ("backward", "blocks.1.drop", operation)
    assert event["source"].startswith(__file__)


def test_a_bad_batch_is_diagnosed_and_its_bundle_replays_on_either_device():
    data = batches()
    data[5][0][3, 0] = torch.nan
    (event,) = fit(Toy(), default_guards(), data).events
    keys = ("step", "phase", "cause", "samples", "experiments")
    assert [event[key] for key in keys[:4]] == [5, "data", "batch", [3]]
    for options in (sim.on_device(), {"accelerator": "cpu"}):
        again = guardtrain.replay(event["bundle"], Toy(), **options)
        assert [again[key] for key in keys] == [event[key] for key in keys]


@pytest.mark.parametrize("target", ["weight", "optimizer_state"])
def test_a_bundle_of_bad_state_replays(target):
    (event,) = fit(Toy(), [Fault(target=target, where="first", row=3, step=4), *default_guards()]).events
    again = guardtrain.replay(event["bundle"], Toy(), **sim.on_device())
    assert (again["where"], again["rows"], again["cause"]) == ("first.weight", [3], "state")


def test_an_overflow_is_cured_by_the_fp32_experiment():
    module = Toy("sgd")
    module.blocks[1].drop.register_forward_hook(lambda module, args, output: output * 1e6 / 1e6)
    (event,) = fit(module, default_guards(), max_steps=1, precision="16-true").events
    assert (event["where"], event["cause"]) == ("blocks.1.drop", "precision")


def test_a_nan_in_validation_is_traced():
    validation = batches(3)
    validation[1][0][2, 0] = torch.nan
    (event,) = fit(
        Toy(), default_guards(), batches(), validation, val_check_interval=12, num_sanity_val_steps=0
    ).events
    assert (event["phase"], event["batch"], event["samples"]) == ("validation", 1, [2])


@pytest.mark.parametrize(
    ("reentrant", "twin_device"), [(None, "cpu"), (False, None), (True, None), (True, "cpu")]
)
def test_the_probe_finds_a_wrong_gradient_and_leaves_the_run_alone(reentrant, twin_device):
    def build():
        module = Toy(checkpointing=reentrant)
        module.blocks[1].up.register_forward_hook(lambda module, args, y: 1.5 * y - (0.5 * y).detach())
        return module

    probe = DivergenceProbe("blocks.*", lambda live: Block(), every_n_steps=2, device=twin_device)
    outcome = fit(build(), [probe, *default_guards()], max_steps=5)
    assert [(e["step"], e["blocks"], e["phase"]) for e in outcome.events] == [(0, ["blocks.1"], "backward")]
    assert_same(outcome, fit(build(), max_steps=5))


def test_a_survey_maps_the_weights_and_names_a_setting_on_the_device():
    torch.manual_seed(0)
    ours = blocks.Block(blocks.GPT2 | {"rotary_base": 500.0, "qk_norm_type": "RMSNorm"}, layout=1).to("sim")
    x = torch.randn(2, blocks.LENGTH, blocks.WIDTH)
    assert guardtrain.check_parity(ours, blocks.Block(ours.settings, layout=2), x).agrees
    other = blocks.Block(ours.settings | {"rotary_base": 600.0}, layout=2).to("sim")
    (text,) = guardtrain.check_parity(ours, other, x).differences
    assert text.startswith("RoPE's base is 500")


def test_the_probe_leaves_an_input_on_the_host_there():
    class Cropped(nn.Linear):
        def forward(self, x, lengths):
            assert lengths.is_cpu
            return super().forward(x[: lengths.max()])

    class Padded(OddSized):
        def training_step(self, batch):
            return self.layer(batch[0], torch.tensor([20, 5])).square().mean()

    module = Padded()
    module.layer = Cropped(8, 33)
    probe = DivergenceProbe("layer", lambda live: Cropped(8, 33, bias=False))
    probe.mapping = lambda tensors: {"weight": tensors["weight"]}
    (event,) = fit(module, [probe], max_steps=1).events
    assert (event["kind"], event["tensor"]) == ("divergence", "output")


@pytest.mark.parametrize(
    ("optimizer", "precision"), [("fused", "bf16-mixed"), ("fused", "16-mixed"), ("adam", "16-mixed")]
)
def test_mixed_precision_is_probed_retried_and_skipped_with_two_syncs_a_step(optimizer, precision):
    def run(*callbacks):
        scaler = torch.amp.GradScaler("sim", init_scale=2.0**20) if precision == "16-mixed" else None
        plugin = MixedPrecision(precision, "sim", scaler)
        outcome = fit(Toy(optimizer), [*callbacks, sim.SyncCounter()], plugins=plugin, max_steps=16)
        assert scaler is None or scaler.get_scale() < 2**20  # it has overflowed on the way
        return outcome, sim.SyncCounter.last.by_step[-1]

    probe = DivergenceProbe("blocks.*", lambda live: Block())
    planted = [Fault(target="activation", where="blocks.1", step=9), Fault(target="batch", step=11)]
    faulty, guarded_syncs = run(*planted, *default_guards(probe))
    expected, plain_syncs = run(LeaveOut({11}))
    assert faulty.actions == [(9, "retry"), (11, "skip")] and guarded_syncs == plain_syncs + 2
    assert_same(faulty, expected)


def test_a_resumed_run_rolls_back_to_its_checkpoint(tmp_path):
    def build():
        module = Toy("fused")
        for block in module.blocks:
            block.drop.p = 0.0  # Lightning does not save random streams
        return module

    data, saver = [batches(1)[0]] * 30, ModelCheckpoint(tmp_path, every_n_train_steps=8)
    fit(build(), [saver, *default_guards()], data, max_steps=8, enable_checkpointing=True)
    expected = fit(build(), [LeaveOut({8, 9, 10})], data, max_steps=14)
    for recovery in (Recovery(), Recovery(snapshot_budget_gb=0)):
        callbacks = [Fault(target="weight", where="first", step=10), *default_guards(recovery)]
        resumed = fit(build(), callbacks, data, ckpt_path=saver.best_model_path, max_steps=14)
        assert [(e["action"], e["restored_step"]) for e in resumed.events] == [("rollback", 8)]
        assert_same(resumed, expected)


def test_the_doctors_checks_pass():
    checks = check_device(sim.DEVICE)
    assert len(checks) > 10 and all(check.passed for check in checks)


def test_an_audit_finds_on_the_device_what_it_finds_on_the_cpu():
    model = parts.Model(parts.Block(parts.attend, parts.cubing(1), dropout=0.1)).to(sim.DEVICE)
    tokens = parts.text().where(parts.real(), parts.PAD).to(sim.DEVICE)

    def loss_fn(batch):
        return parts.entropy(model(batch[0][:, :-1]), batch[0].where(batch[1], -100)[:, 1:])

    report = guardtrain.audit(model, loss_fn, (tokens, tokens != parts.PAD))
    assert [topic for topic, _ in parts.told(report)] == ["derivative", "later tokens", "padding"], report
    assert "raised" not in str(report)
