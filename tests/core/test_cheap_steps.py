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
from guardtrain import Fault, Recovery, SpikeGuard, default_guards
from guardtrain.core.loop import Coverage
from guardtrain.numerics.norms import norms
from guardtrain.trainer.clipping import MeasuredClipping
from tests.support.toy import LeaveOut, Toy, assert_same, fit, read_lines


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kw: calls.append(args) or original(*args, **kw))
    return calls


# The look after the update


def silent_fault(step):
    """An infinite variance only stops one element from moving, so no weight and no loss shows it."""
    return Fault(target="optimizer_state", where="last", state="exp_avg_sq", kind="inf", step=step)


@pytest.mark.parametrize(
    ("born", "snapshot_every", "found", "restored"),
    [(5, 20, 8, 0), (8, 20, 8, 0), (5, 3, 6, 3), (11, 20, 11, 0)],
)
def test_silent_damage_is_named_and_undone_before_a_snapshot_or_the_end(
    born, snapshot_every, found, restored
):
    outcome = fit(
        Toy(), [silent_fault(born), *default_guards(Recovery(snapshot_every_n_steps=snapshot_every))]
    )
    (event,) = outcome.events
    assert (event["step"], event["action"], event["restored_step"]) == (found, "rollback", restored)
    assert (event["where"], event["optimizer_states"]) == ("last.weight", ["exp_avg_sq"])
    assert_same(outcome, fit(Toy(), [LeaveOut(outcome.left_out)]))


def test_a_nan_in_the_optimizers_state_is_found_in_the_step_in_which_it_reaches_a_weight():
    outcome = fit(
        Toy(), [Fault(target="optimizer_state", where="last", state="step", step=5), *default_guards()]
    )
    (event,) = outcome.events
    assert (event["step"], event["where"], event["optimizer_states"]) == (5, "last.weight", ["step"])


def test_no_snapshot_on_disk_gets_silent_damage():
    guards = default_guards(guardtrain.Remedies(reach=7))
    assert fit(Toy(), [silent_fault(5), *guards]).actions == [(7, "rollback")]


def test_no_checkpoint_gets_silent_damage(tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=6, save_top_k=-1)
    outcome = fit(Toy(), [silent_fault(5), saver, *default_guards()], max_steps=6, enable_checkpointing=True)
    assert outcome.actions == [(5, "rollback")]
    saved = torch.load(saver.best_model_path)["optimizer_states"][0]["state"]
    assert all(value.isfinite().all() for state in saved.values() for value in state.values())


def test_a_users_detector_gets_this_steps_values_of_everything():
    module, checked = Toy(), []

    class Own(guardtrain.Detector):
        def check(self, measurement):
            states = module.trainer.optimizers[0].state.values()
            size = math.hypot(*(value.norm().item() for state in states for value in state.values()))
            assert measurement.by_rank["optimizer"] == [pytest.approx(size, rel=1e-5)]
            assert measurement.weight_norms["last.weight"] == pytest.approx(module.last.weight.norm().item())
            checked.append(measurement.step)

    fit(module, default_guards(Own()))
    assert set(checked) >= set(range(12))


# Many tensors are read in one call


def test_each_tensor_gets_its_own_norm_whatever_the_mix_of_kinds():
    draw = random.Random(0)
    kinds = [torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.double]
    kinds += [torch.Tensor.to_sparse, torch.Tensor.cfloat, lambda t: t.to(torch.int8), torch.t]
    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in [(), (0,), (4,), (2, 2), (2, 3), (50, 50)] * 20]
    for _ in range(100):
        index = draw.randrange(len(tensors))
        fresh = 100 * torch.randn(draw.choice([tensors[index].shape, (4,), (2, 2), (3, 2), (50, 50)]))
        tensors[index] = draw.choice(kinds)(fresh)
        expected = torch.stack([t.to_dense().cdouble().norm() for t in tensors]).float()
        torch.testing.assert_close(norms(tensors, torch.device("cpu")), expected, rtol=1e-5, atol=0)


def test_one_bad_tensor_among_many_small_ones_spoils_only_its_own_norm():
    tensors = [torch.ones(3) for _ in range(40)]
    tensors[17][1], tensors[30][0] = math.nan, math.inf
    sizes = norms(tensors, torch.device("cpu"))
    assert (~sizes.isfinite()).nonzero().flatten().tolist() == [17, 30] and sizes[17].isnan()


# The hooks take norms, and the host reads them only after a failure


class Chain(Toy):
    """Each ReLU writes over the output of the layer before it."""

    def __init__(self, inplace):
        super().__init__()
        pairs = [(nn.Linear(16, 16), nn.ReLU(inplace)) for _ in range(3)]
        self.blocks = nn.ModuleList(layer for pair in pairs for layer in pair)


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
def test_a_transient_fault_gets_its_block(inplace, options, phase, where):
    outcome = fit(
        Chain(inplace), [Fault(step=22, **options), *default_guards(SpikeGuard(skip=True))], max_steps=24
    )
    (event,) = outcome.events
    assert (event["action"], event["phase"], event["where"]) == ("retry", phase, where)
    assert_same(outcome, fit(Chain(inplace), max_steps=24))


def test_a_gradient_that_a_residual_path_shares_is_read_as_it_came():
    """Autograd adds the branch's gradient into the residual one in place, unless somebody still holds that."""
    planted = Fault(target="activation_gradient", where="blocks.1.up", step=5)
    (event,) = fit(Toy(), [planted, *default_guards()]).events
    assert (event["action"], event["where"]) == ("retry", "blocks.1")


def test_a_fault_in_an_earlier_micro_batch_gets_its_block():
    planted = Fault(target="activation", where="blocks.1", step=3)
    (event,) = fit(Toy(), [planted, *default_guards()], accumulate_grad_batches=3, max_steps=5).events
    assert (event["where"], event["micro_batch"], event["samples"]) == ("blocks.1", 0, [0])


def test_the_hooks_hold_no_graph_so_a_weight_can_be_resized():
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


# Models and optimizers that the shortcuts must suit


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
        return fit(Toy("sgd"), [*callbacks, *default_guards(MeasuredClipping())], gradient_clip_val=limit)

    plain = fit(Toy("sgd"), gradient_clip_val=limit)
    clips = count_calls(monkeypatch, nn.utils, "clip_grad_norm_")
    ours = train()
    torch.testing.assert_close(ours.state, plain.state)
    assert not clips
    retried = train(Fault(target="activation", where="blocks.1", step=3))
    assert retried.actions == [(3, "retry")]
    assert_same(ours, retried)


def test_gradients_that_a_callback_changes_after_they_were_measured_are_clipped_by_their_new_norm():
    class Amplify(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            for weight in module.parameters():
                weight.grad.mul_(100)

    guarded = fit(Toy("sgd"), [*default_guards(MeasuredClipping()), Amplify()], gradient_clip_val=20.0)
    assert_same(guarded, fit(Toy("sgd"), [Amplify()], gradient_clip_val=20.0))
