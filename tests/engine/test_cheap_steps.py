"""A healthy step leaves work out. Nothing may be missed, misnamed or changed for that."""

import json
import math
import random

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import guardtrain
from guardtrain import Fault, Recovery, default_guards
from guardtrain.diagnosis import hooks
from guardtrain.engine.inventory import Inventory
from guardtrain.engine.loop import Coverage
from guardtrain.loops.lightning import Supervisor
from guardtrain.numerics.norms import Sweep
from tests.support.toy import LeaveOut, Toy, assert_same, batches, fit, read_lines


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kw: calls.append(args) or original(*args, **kw))
    return calls


# The optimizer's state is not read in every step


def silent_fault(step):
    """An infinite variance only stops one element from moving, so no weight and no loss shows it."""
    return Fault(target="optimizer_state", where="last", state="exp_avg_sq", kind="inf", step=step)


def test_most_healthy_steps_do_not_read_the_optimizers_state(monkeypatch):
    reads = count_calls(monkeypatch, Inventory, "optimizer_state")
    assert not fit(Toy(), default_guards(), max_steps=40).events
    assert len(reads) == 10 + 2  # and before and after the run


@pytest.mark.parametrize(
    ("born", "snapshot_every", "found", "restored"),
    [(5, 20, 8, 0), (8, 20, 8, 0), (5, 3, 6, 3), (11, 20, 11, 0)],
)
def test_silent_damage_is_named_and_undone_before_a_snapshot_or_the_end(
    born, snapshot_every, found, restored
):
    guards = default_guards(Recovery(snapshot_every_n_steps=snapshot_every))
    outcome = fit(Toy(), [silent_fault(born), *guards])
    (event,) = outcome.events
    assert (event["step"], event["action"], event["restored_step"]) == (found, "rollback", restored)
    assert (event["where"], event["optimizer_states"]) == ("last.weight", ["exp_avg_sq"])
    assert_same(outcome, fit(Toy(), [LeaveOut(outcome.left_out)]))


def test_a_nan_that_has_reached_a_weight_is_traced_back_to_the_optimizers_state():
    outcome = fit(
        Toy(), [Fault(target="optimizer_state", where="last", state="step", step=5), *default_guards()]
    )
    (event,) = outcome.events
    assert (event["step"], event["where"], event["optimizer_states"]) == (6, "last.weight", ["step"])
    assert_same(outcome, fit(Toy(), [LeaveOut(outcome.left_out)]))


def test_no_checkpoint_gets_silent_damage(tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=6, save_top_k=-1)
    outcome = fit(Toy(), [silent_fault(5), saver, *default_guards()], max_steps=6, enable_checkpointing=True)
    assert outcome.actions == [(5, "rollback")]
    saved = torch.load(saver.best_model_path)["optimizer_states"][0]["state"]
    assert all(value.isfinite().all() for state in saved.values() for value in state.values())


def test_silent_damage_is_found_before_a_validation():
    outcome = fit(Toy(), [silent_fault(5), *default_guards()], val=batches(1), val_check_interval=6)
    assert outcome.actions == [(5, "rollback")]


def test_another_failure_brings_silent_damage_to_light():
    outcome = fit(Toy(), [silent_fault(5), Fault(target="batch", step=6), *default_guards()])
    assert outcome.actions == [(6, "rollback")]


def test_no_snapshot_on_disk_gets_silent_damage():
    guards = default_guards(guardtrain.Remedies(reach=7))
    assert fit(Toy(), [silent_fault(5), *guards]).actions == [(7, "rollback")]


@pytest.mark.parametrize("base", [guardtrain.Detector, guardtrain.NonFiniteGuard])
def test_a_users_detector_gets_this_steps_values_of_everything(base):
    module, checked = Toy(), []

    class Own(base):
        def check(self, measurement):
            states = module.trainer.optimizers[0].state.values()
            size = math.hypot(*(value.norm().item() for state in states for value in state.values()))
            assert measurement.by_rank["optimizer"] == [pytest.approx(size, rel=1e-5)]
            assert measurement.weight_norms["last.weight"] == pytest.approx(module.last.weight.norm().item())
            checked.append(measurement.step)

    fit(module, default_guards(Own()))
    assert set(checked) >= set(range(12))


# Small tensors are read as one


def test_a_sweep_gives_each_tensor_its_own_norm_however_the_list_changes():
    draw, sweep = random.Random(0), Sweep(torch.device("cpu"))
    kinds = [torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.double]
    kinds += [torch.Tensor.to_sparse, torch.Tensor.cfloat, lambda t: t.to(torch.int8), torch.t]
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in [(), (0,), (4,), (2, 2), (2, 3), (50, 50)] * 20]
    for _ in range(100):
        index = draw.randrange(len(tensors))
        fresh = 100 * torch.randn(draw.choice([tensors[index].shape, (4,), (2, 2), (3, 2), (50, 50)]))
        tensors[index] = draw.choice(kinds)(fresh)
        expected = torch.stack([t.to_dense().cdouble().norm() for t in tensors]).float()
        torch.testing.assert_close(sweep.norms(tensors), expected, rtol=1e-5, atol=0)


def test_one_bad_tensor_among_many_small_ones_spoils_only_its_own_norm():
    tensors = [torch.ones(3) for _ in range(40)]
    tensors[17][1], tensors[30][0] = math.nan, math.inf
    sizes = Sweep(torch.device("cpu")).norms(tensors)
    assert (~sizes.isfinite()).nonzero().flatten().tolist() == [17, 30] and sizes[17].isnan()


# The hooks keep small outputs, and read them only after a failure


class Chain(Toy):
    """Each ReLU writes over the output of the layer before it."""

    def __init__(self, inplace):
        super().__init__()
        pairs = [(nn.Linear(16, 16), nn.ReLU(inplace)) for _ in range(3)]
        self.blocks = nn.ModuleList(layer for pair in pairs for layer in pair)


@pytest.fixture(params=["kept", "norms"])
def evidence(request, monkeypatch):
    if request.param == "norms":
        monkeypatch.setattr(hooks, "_BUDGET", 0)
        monkeypatch.setattr(hooks, "_TINY", 0)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("options", "phase", "where"),
    [
        ({"target": "activation", "where": "blocks.2"}, "forward", "blocks.2"),
        ({"target": "activation", "where": "blocks.3"}, "forward", "blocks.3"),
        (
            {"target": "activation", "where": "blocks.2", "kind": "scale", "factor": 1e4},
            "forward",
            "blocks.2",
        ),
        ({"target": "activation_gradient", "where": "blocks.2"}, "backward", "blocks.3"),
    ],
    ids=["layer", "ReLU", "finite", "backward"],
)
def test_a_transient_fault_gets_its_block(evidence, inplace, options, phase, where):
    outcome = fit(Chain(inplace), [Fault(step=22, **options), *default_guards()], max_steps=24)
    (event,) = outcome.events
    assert (event["action"], event["phase"], event["where"]) == ("retry", phase, where)
    assert_same(outcome, fit(Chain(inplace), max_steps=24))


def test_a_gradient_that_a_residual_path_shares_is_kept_as_it_came(evidence):
    """Autograd adds the branch's gradient into the residual one in place, unless somebody still holds that."""
    planted = Fault(target="activation_gradient", where="blocks.1.up", step=5)
    (event,) = fit(Toy(), [planted, *default_guards()]).events
    assert (event["action"], event["where"]) == ("retry", "blocks.1")


def test_a_fault_in_an_earlier_micro_batch_gets_its_block(evidence):
    planted = Fault(target="activation", where="blocks.1", step=3)
    (event,) = fit(Toy(), [planted, *default_guards()], accumulate_grad_batches=3, max_steps=5).events
    assert (event["where"], event["micro_batch"], event["samples"]) == ("blocks.1", 0, [0])


def test_small_outputs_are_not_read_after_the_first_step(monkeypatch):
    reads = count_calls(monkeypatch, hooks, "size_of")
    fit(Toy(), default_guards())
    assert len(reads) == 2 * 5  # an output and a gradient for each block


def test_what_is_kept_holds_no_graph_so_a_weight_can_be_resized():
    class Prune(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 4:
                block = module.blocks[0]
                block.up.weight.data, block.up.bias.data = block.up.weight.data[:8], block.up.bias.data[:8]
                block.down.weight.data = block.down.weight.data[:, :8].clone()
                trainer.optimizers[0].state.clear()
                module.zero_grad()

    class Forgetful(Toy):
        def training_step(self, batch, batch_idx):
            return nn.functional.mse_loss(self(batch[0]), batch[1])

    assert_same(fit(Forgetful(), [Prune(), *default_guards()]), fit(Forgetful(), [Prune()]))


# Clipping that would change nothing is left out


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_clipping_runs_only_near_or_above_its_limit_and_the_weights_are_the_same(precision, monkeypatch):
    options = {"gradient_clip_val": 2.0, "max_steps": 30, "precision": precision}
    plain = fit(Toy(), **options)
    clips = count_calls(monkeypatch, nn.utils, "clip_grad_norm_")
    assert_same(fit(Toy(), default_guards(), **options), plain)
    assert 3 < len(clips) < 27


def amplify(module):
    for weight in module.parameters():
        weight.grad.data.mul_(100)


class AmplifyingCallback(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        amplify(module)


class AmplifyingHook(Toy):
    def on_before_optimizer_step(self, optimizer):
        amplify(self)


class AmplifyingClip(Toy):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        amplify(self)
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)


@pytest.mark.parametrize(
    ("module", "callbacks"), [(Toy, [AmplifyingCallback()]), (AmplifyingHook, []), (AmplifyingClip, [])]
)
def test_gradients_that_the_user_changes_after_they_were_measured_are_still_clipped(module, callbacks):
    guarded = fit(module("sgd"), [*default_guards(), *callbacks], gradient_clip_val=20.0)
    assert_same(guarded, fit(module("sgd"), callbacks, gradient_clip_val=20.0))


def test_a_guards_own_lightning_hooks_still_run_and_the_unused_ones_come_back():
    steps = []

    class Counting(guardtrain.NonFiniteGuard):
        def on_train_batch_end(self, trainer, *args):
            super().on_train_batch_end(trainer, *args)
            steps.append(trainer.global_step)

    guard = Counting()
    fit(Toy(), [guard], max_steps=3)
    assert steps == [1, 2, 3] and callable(guard.on_train_batch_start)


class ClipsEarly(Toy):
    def on_after_backward(self):
        self.clip_gradients(self.trainer.optimizers[0], 2.0, "norm")


@pytest.mark.parametrize("limit", [None, 2.0])
def test_clipping_that_comes_before_the_measurement_is_not_judged_by_the_last_steps_norm(limit):
    options = {"max_steps": 40, "gradient_clip_val": limit}
    assert_same(fit(ClipsEarly(), default_guards(), **options), fit(ClipsEarly(), **options))


# Cases in which the shortcuts must give way


def run_plain(model, loss_fn, folder, steps=8, make_optimizer=torch.optim.Adam, after=None):
    optimizer = make_optimizer(model.parameters())
    with guardtrain.GuardedLoop(model, optimizer, loss_fn, folder) as loop:
        for step in range(steps):
            if loop.forward_backward(torch.randn(16, 8)).ok:
                optimizer.step()
            if after:
                after(step, optimizer)
    return read_lines(folder / "events.jsonl"), json.loads((folder / "summary.json").read_text())


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_block_that_begins_to_work_in_place_late_in_the_run_is_still_named(phase, tmp_path):
    factors = []

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad.mul_(factors.pop()) if factors and phase == "backward" else grad

    class Block(nn.Module):
        def forward(self, x):
            return x.mul_(factors.pop()) if factors and phase == "forward" else Scale.apply(x)

    def plant(step, _):
        factors.extend([math.nan] * (step == 4))

    model = layers().insert(2, Block())
    (event,), _ = run_plain(model, lambda x: model(x).square().mean(), tmp_path, after=plant)
    assert (event["action"], event["phase"]) == ("retry", phase)
    assert event["where"] == "2"


def test_the_hooks_pin_neither_a_rollout_nor_the_whole_of_a_sliced_gradient(tmp_path):
    model, large = layers(), []

    def loss_fn(x):
        with torch.no_grad():
            large.append(StorageWeakRef(model(x).untyped_storage()))
        assert large[-1].expired()
        wide = torch.cat([model(x), torch.zeros(16, 1000)], 1)
        wide.register_hook(lambda grad: large.append(StorageWeakRef(grad.untyped_storage())))
        return wide.square().mean()

    def check(*_):
        assert all(each.expired() for each in large)

    run_plain(model, loss_fn, tmp_path, after=check)


def test_a_model_that_is_also_called_under_vmap_is_watched_without_a_failure(tmp_path):
    model = layers()
    events, summary = run_plain(
        model,
        lambda x: (model(x) + torch.func.vmap(torch.func.jacrev(model))(x)[..., 0]).square().mean(),
        tmp_path,
    )
    assert not events and "watch_failures" not in summary


def test_early_damage_outside_an_optimizers_state_is_not_taken_for_scratch_space(tmp_path):
    class Own(torch.optim.SGD):
        def __init__(self, weights):
            super().__init__(weights)
            self.variance = None

        def step(self):
            self.variance = torch.ones(4) if self.variance is None else self.variance

    def plant(step, optimizer):
        if step == 2:
            optimizer.variance[0] = math.inf

    model = layers()
    (event,), _ = run_plain(model, lambda x: model(x).square().mean(), tmp_path, 6, Own, plant)
    assert (event["step"], event["action"]) == (4, "rollback")


def test_where_the_guards_only_watch_silent_damage_stays_on_the_record(tmp_path, monkeypatch):
    monkeypatch.setattr("guardtrain.loops.plain._coverage", lambda *_: Coverage.watch_only("a test"))

    def plant(step, optimizer):
        if step == 1:
            optimizer.state[model[0].weight]["exp_avg_sq"][0, 0] = math.inf

    model = layers()
    events, summary = run_plain(model, lambda x: model(x).square().mean(), tmp_path, 11, after=plant)
    assert ([event["step"] for event in events], summary["health"]) == ([2], "degraded")


@pytest.mark.parametrize("limit", [0.1, 2.0, 100.0])
def test_clipping_by_the_measured_norm_is_lightnings_but_for_rounding_and_survives_a_retry(
    limit, monkeypatch
):
    def train(*callbacks):
        supervisor = Supervisor(clips_by_measured_norm=True)
        return fit(Toy("sgd"), [supervisor, *callbacks, *default_guards()], gradient_clip_val=limit)

    plain = fit(Toy("sgd"), gradient_clip_val=limit)
    clips = count_calls(monkeypatch, nn.utils, "clip_grad_norm_")
    ours, retried = train(), train(Fault(target="activation", where="blocks.1", step=3))
    torch.testing.assert_close(ours.state, plain.state)
    assert not clips and retried.actions == [(3, "retry")]
    assert_same(ours, retried)
