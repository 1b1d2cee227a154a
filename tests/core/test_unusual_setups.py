"""Recovery where the state changes shape, hides in odd places, or moves in the middle of a step."""

import copy
import math
import pickle
import resource
from pathlib import Path
from types import SimpleNamespace

import fsspec
import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import BaseFinetuning, EarlyStopping, ModelCheckpoint
from torch import nn

import guardtrain
from guardtrain import Fault, Recovery, default_guards
from guardtrain.diagnosis.hooks import ActivationHooks
from guardtrain.diagnosis.tracing import Tracer
from guardtrain.parity import capture
from guardtrain.records.journal import Journal
from guardtrain.reports.run import Run
from tests.support.cli import summary
from tests.support.toy import Block, LeaveOut, Toy, assert_same, batches, fit, read_lines

pytestmark = pytest.mark.filterwarnings("ignore:guardtrain. A snapshot takes")


class Before(L.Callback):
    """Calls `action(trainer, module)` as a step begins."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.action(trainer, module)


def spoil(get):
    return lambda trainer, module: get(trainer, module).data.fill_(math.nan)


# State that changes shape


def add_block(trainer, module):
    module.blocks.append(Block())
    trainer.optimizers[0].add_param_group({"params": module.blocks[-1].parameters()})


def replace_head(trainer, module):
    module.last = nn.Linear(16, 1)
    trainer.strategy.setup_optimizers(trainer)


def widen_in_place(trainer, module):
    up, down = module.blocks[0].up, module.blocks[0].down
    for weight, dim in ((up.weight, 0), (up.bias, 0), (down.weight, 1)):
        weight.data, weight.grad = torch.cat([weight.data] * 2, dim), None
        del trainer.optimizers[0].state[weight]


@pytest.mark.parametrize(
    ("change", "victim", "where"),
    [
        (add_block, lambda _, m: m.blocks[3].up.weight, "blocks.3.up.weight"),
        (add_block, lambda _, m: m.blocks[3].norm.running_var, "blocks.3.norm.running_var"),
        (replace_head, lambda t, m: t.optimizers[0].state[m.last.weight]["exp_avg"], "last.weight"),
        (widen_in_place, lambda _, m: m.blocks[0].up.weight, "blocks.0.up.weight"),
    ],
)
def test_what_appears_in_mid_run_is_measured_and_restored(change, victim, where):
    assert_same(fit(Toy(), [Before(4, change), *default_guards()]), fit(Toy(), [Before(4, change)]))
    outcome = fit(Toy(), [Before(4, change), Before(7, spoil(victim)), *default_guards()])
    (event,) = outcome.events
    assert (event["action"], event["where"], event["restored_step"]) == ("rollback", where, 4)
    assert_same(outcome, fit(Toy(), [Before(4, change), LeaveOut(outcome.left_out)]))


def test_a_new_block_is_named_and_gets_its_own_norm(tmp_path):
    def fail_once(trainer, module):
        hook = module.blocks[3].up.register_forward_hook(lambda *call: hook.remove() or call[2] * math.nan)

    outcome = fit(Toy(), [Before(4, add_block), Before(6, fail_once), *default_guards()], root=tmp_path)
    assert [(event["action"], event["where"]) for event in outcome.events] == [("retry", "blocks.3")]
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["grad_norm/blocks.3"] > 0


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.first)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.first, optimizer)


@pytest.mark.parametrize("budget", [None, 0], ids=["a snapshot", "a checkpoint"])
def test_going_back_to_before_layers_were_unfrozen(budget):
    class Frozen(Toy):
        def configure_optimizers(self):
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 3e-3)

    def run(*callbacks):
        return fit(Frozen(), [Unfreeze(), *callbacks], batches(6), enable_checkpointing=True)

    guards = default_guards(Recovery(snapshot_budget_gb=budget, snapshot_every_n_steps=5))
    outcome = run(Fault(target="weight", where="first", step=8), *guards)
    assert outcome.left_out == set(range(5 if budget is None else 6, 9))
    assert_same(outcome, run(LeaveOut(outcome.left_out)))


def test_a_checkpoint_that_cannot_be_loaded_is_a_halt_that_says_so(tmp_path):
    saver = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=4)
    damage = Before(5, lambda *_: (tmp_path / "saved.ckpt").write_text("torn"))
    callbacks = [saver, damage, Fault(target="weight", where="last", step=6), Recovery(snapshot_budget_gb=0)]
    halt = fit(Toy(), callbacks, enable_checkpointing=True).halt
    assert "could not be loaded" in str(halt) and "checkpoint" not in halt.event


def test_a_new_head_is_a_new_level_and_no_spike():
    def new_head(trainer, module):
        replace_head(trainer, module)
        module.last.bias.data += 5

    assert fit(Toy(), [Before(25, new_head), *default_guards()], max_steps=30).events == []


@pytest.mark.parametrize("kind", [SimpleNamespace, type("Batch", (), {})], ids=["in place", "by assignment"])
def test_a_retry_gets_the_batch_as_it_was_even_if_it_is_an_object(kind):
    class OnObjects(Toy):
        def on_after_batch_transfer(self, batch, index):
            made = kind()
            made.x, made.y = batch
            return made

        def training_step(self, batch, batch_idx):
            batch.x = batch.x.mul_(0.5) if kind is SimpleNamespace else batch.x * 0.5
            return F.mse_loss(self(batch.x), batch.y)

    outcome = fit(OnObjects(), [Fault(target="activation", where="last", step=3), *default_guards()])
    assert outcome.actions == [(3, "retry")]
    assert_same(outcome, fit(OnObjects()))


# Optimizers


class Lookahead(torch.optim.Optimizer):
    """It keeps its inner optimizer's state, a counter and its slow weights in three different places."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.slow = inner, None

    @torch.no_grad()
    def step(self, closure):
        loss, (group,) = self.inner.step(closure), self.param_groups
        self.slow = self.slow or [weight.clone() for weight in group["params"]]
        group["count"] = group.get("count", 0) + 1
        for weight, slow in zip(group["params"], self.slow, strict=True) if group["count"] % 3 == 0 else ():
            weight.copy_(slow.lerp_(weight, 0.5))
        return loss


class Buffered(torch.optim.Optimizer):
    """It updates through views of a scratch buffer, and keeps a running sum and the user's gain in its group."""

    def __init__(self, weights):
        buffer = torch.full((1 + sum(weight.numel() for weight in weights),), math.nan)
        views = list(buffer[1:].split([weight.numel() for weight in weights]))
        super().__init__([{"params": weights, "buffer": buffer, "views": views}], {"total": 0.0, "gain": 1})

    @torch.no_grad()
    def step(self, closure):
        loss, (group,) = closure(), self.param_groups
        group["total"] += 0.5
        group["buffer"][1:] = torch.cat([weight.grad.flatten() for weight in group["params"]])
        for weight, view in zip(group["params"], group["views"], strict=True):
            weight -= 0.01 * group["gain"] / group["total"] * view.view_as(weight)
        return loss


class Sam(torch.optim.SGD):
    def step(self, closure):
        loss, weights = closure(), self.param_groups[0]["params"]
        before = [weight.detach().clone() for weight in weights]
        for weight in weights:
            weight.data += 0.05 * weight.grad
        closure()
        for weight, old in zip(weights, before, strict=True):
            weight.data.copy_(old)
        super().step()
        return loss


class WithOptimizer(Toy):
    """It leaves out the updates of the given steps by itself, whatever state the optimizer has."""

    def __init__(self, make, left_out=(), bad_passes=()):
        super().__init__()
        self.make, self.left_out, self.bad_passes, self.count = make, left_out, bad_passes, 0

    def configure_optimizers(self):
        return self.make(list(self.parameters()))

    def on_train_batch_start(self, *_):
        self.count = 0

    def training_step(self, batch, batch_idx):
        self.count += 1
        loss = super().training_step([batch[0].clone(), batch[1]], batch_idx)
        return loss * math.nan if (batch_idx, self.count) in self.bad_passes else loss

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        if batch_idx not in self.left_out:
            return optimizer.step(closure)
        buffers = copy.deepcopy(list(self.buffers()))
        for _ in range(1 + isinstance(optimizer, Sam)):
            closure()
        for buffer, old in zip(self.buffers(), buffers, strict=True):
            buffer.copy_(old)


@pytest.mark.parametrize("every", [4, 20], ids=["a later snapshot", "the first"])
@pytest.mark.parametrize(
    ("victim", "found_at"),
    [
        (lambda t, m: t.optimizers[0].inner.state[m.last.weight]["exp_avg"], 6),
        (lambda t, m: t.optimizers[0].slow[0], 8),
    ],
    ids=["inner state", "slow weights"],
)
def test_a_wrapper_is_measured_and_restored_whole(victim, found_at, every):
    def make(weights):
        return Lookahead(torch.optim.Adam(weights, 3e-3))

    guards = default_guards(Recovery(snapshot_every_n_steps=every))
    outcome = fit(WithOptimizer(make), [Before(6, spoil(victim)), *guards])
    assert outcome.actions[0] == (found_at, "rollback") and outcome.left_out >= {6, found_at}
    assert_same(outcome, fit(WithOptimizer(make, outcome.left_out)))


def test_scratch_memory_is_no_fault_and_counters_go_back_while_the_users_settings_stay():
    def run(*callbacks, left_out=()):
        change = Before(5, lambda trainer, _: trainer.optimizers[0].param_groups[0].update(gain=2))
        return fit(WithOptimizer(Buffered, left_out), [change, *callbacks])

    outcome = run(
        Fault(target="weight", where="last", step=6), *default_guards(Recovery(snapshot_every_n_steps=4))
    )
    assert outcome.actions == [(6, "rollback")]
    assert_same(outcome, run(left_out={4, 5, 6}))


@pytest.mark.parametrize(
    ("step", "passes", "action"), [(5, [2], "retry"), (5, range(2, 9), "skip"), (0, range(2, 9), "skip")]
)
def test_a_second_pass_at_moved_weights(step, passes, action):
    def sam(weights):
        return Sam(weights, 3e-3, momentum=0.9)

    outcome = fit(WithOptimizer(sam, bad_passes=[(step, count) for count in passes]), default_guards())
    assert outcome.actions == [(step, action)]
    assert_same(outcome, fit(WithOptimizer(sam, {step} if action == "skip" else ())))


def test_a_snapshot_never_holds_moved_weights():
    def run(*callbacks, left_out=()):
        module = WithOptimizer(lambda weights: Sam(weights, 3e-3), left_out)
        return fit(module, callbacks, max_steps=10)

    guards = default_guards(Recovery(snapshot_every_n_steps=4))
    outcome = run(Fault(target="weight", where="last", step=9), *guards)
    assert outcome.left_out == {8, 9}
    assert_same(outcome, run(left_out={8, 9}))


# Exceptions


class Scored(Toy):
    def __init__(self, score):
        super().__init__()
        self.score = score

    def training_step(self, batch, batch_idx):
        return self.score(self, *batch)


def asserting(module, x, y):
    loss = F.mse_loss(module(x), y)
    assert loss.isfinite(), "the loss is not finite"
    return loss


RAISING = {
    "a Python wrapper": lambda m, x, y: F.binary_cross_entropy(m(x).sigmoid(), (y > 0).float()),
    "a kernel, with no name for its input": lambda m, x, y: torch.linalg.cholesky(m(x).exp().diag()).sum(),
    "the user's assertion": asserting,
}


@pytest.mark.parametrize("score", RAISING.values(), ids=RAISING)
def test_a_loss_that_raises_on_nan(score):
    planted = [
        Fault(target="activation", where="blocks.1", step=2),
        Fault(target="batch", step=4),
        Fault(target="weight", where="last", step=9),
    ]
    outcome = fit(Scored(score), [*planted, *default_guards()])
    assert outcome.actions == [(2, "retry"), (4, "skip"), (9, "rollback")]
    assert [event["where"] for event in outcome.events] == ["blocks.1", None, "last.weight"]
    assert all("The forward pass raised" in event["message"] for event in outcome.events)
    assert_same(outcome, fit(Scored(score), [LeaveOut(outcome.left_out)]))


@pytest.mark.parametrize("error", [ValueError("a bug"), KeyError("y"), torch.OutOfMemoryError("no room")])
@pytest.mark.parametrize("step", [0, 3])
def test_masks_and_missing_labels_excuse_no_exception(error, step):
    def score(module, x, y):
        y[0] = math.nan
        output, known = module(x), ~y.isnan()
        low, high, miss = (
            output.masked_fill(~known, -math.inf),
            output.masked_fill(~known, math.inf),
            output - y,
        )
        if module.global_step == step:
            raise error
        return miss[known].square().mean() + low.max() - high.min()

    data = batches()
    for batch in data:
        batch[1][0] = math.nan
    with pytest.raises(type(error)) as raised:
        fit(Scored(score), default_guards(), data)
    assert raised.value is error


# Logged values


class Logging(Toy):
    def __init__(self):
        super().__init__()
        self.error, self.losses, self.sizes, self.means = torchmetrics.MeanSquaredError(), [], [], []

    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        loss = F.mse_loss(output, batch[1])
        self.error(output, batch[1])
        self.losses.append(loss.item())
        self.sizes.append(len(output))
        self.log_dict({"loss": loss, "error": self.error}, on_step=True, on_epoch=True, batch_size=1)
        return {"loss": loss, "output": output.detach()}

    def on_train_batch_end(self, outputs, *_):
        self.means.append(outputs["output"].mean().item())
        if self.trainer.accumulate_grad_batches == 1:
            self.log("late", outputs["loss"], on_step=False, on_epoch=True, batch_size=1)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("step", [0, 1])
def test_after_a_retry_the_logged_values_are_the_clean_runs(step, accumulate):
    def run(*callbacks):
        stopper = EarlyStopping("loss_epoch", patience=9)
        outcome = fit(
            Logging(), [*callbacks, stopper], batches(4), max_steps=4, accumulate_grad_batches=accumulate
        )
        return (
            outcome.trainer.callback_metrics,
            outcome.module.losses,
            outcome.module.means[accumulate - 1 :: accumulate],
        )

    assert run(Fault(target="activation", where="first", step=step), *default_guards()) == run()


@pytest.mark.parametrize("target", ["batch", "weight"])
@pytest.mark.parametrize("step", [0, 3])
def test_a_step_that_was_left_out_leaves_no_nan_in_them(target, step):
    stoppers = [
        EarlyStopping(name, patience=9) for name in ("loss_epoch", "error_epoch", "loss_step", "late")
    ]
    planted = Fault(target=target, where="last" if target == "weight" else None, step=step)
    outcome = fit(Logging(), [planted, *stoppers, *default_guards()], batches(4), max_steps=8)
    assert outcome.trainer.global_step == 8 and len(outcome.events) == 1
    assert len(outcome.module.losses) == len(outcome.module.sizes) == 7 and all(
        map(math.isfinite, outcome.module.losses)
    )


def test_a_validation_metric_with_a_value_for_each_class_is_passed_over(tmp_path):
    class PerClass(Toy):
        def __init__(self):
            super().__init__()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2, average=None)

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.accuracy((self(batch[0]) > 0).long(), (batch[1] > 0).long())
            self.log("accuracy", self.accuracy, logger=False)

    fit(PerClass(), default_guards(), val=batches(1), val_check_interval=12, root=tmp_path)
    assert read_lines(tmp_path / "metrics.jsonl")[-1].keys() == {
        "format_version",
        "step",
        "phase",
        "val_loss",
    }


# Records


def test_a_remote_folder_gets_records_bundles_and_the_last_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files, root = fsspec.filesystem("memory"), f"memory://bucket/{tmp_path.name}"
    planted = [Fault(target="batch", step=step) for step in (3, 5)]
    halt = fit(Toy(), [*planted, *default_guards(Recovery(max_skips=1))], root=root).halt
    assert halt.event["bundle"] == f"{root}/incidents/5" and files.isfile(halt.event["checkpoint"])
    assert guardtrain.replay(halt.event["bundle"], Toy())["phase"] == "data"
    fit(Toy(), default_guards(), root=root, ckpt_path=halt.event["checkpoint"])
    assert list(tmp_path.iterdir()) == []
    files.get(root, "copy", recursive=True)
    assert [row["step"] for row in read_lines(Path("copy/metrics.jsonl"))] == list(range(12))
    assert [event["action"] for event in read_lines(Path("copy/events.jsonl"))] == ["skip", "halt"]
    assert summary(Path("copy"))["status"] == "finished"


def test_remote_records_that_cannot_be_read_are_not_written_over(tmp_path, monkeypatch):
    files, root = fsspec.filesystem("memory"), f"memory://bucket/{tmp_path.name}"
    fit(Toy(), default_guards(), root=root).trainer.save_checkpoint(tmp_path / "last.ckpt")
    before = files.cat(f"{root}/metrics.jsonl")
    monkeypatch.setattr(type(files), "get_file", fail)
    with pytest.warns(UserWarning, match="could not be read.*so records go to"):
        fit(Toy(), default_guards(), root=root, max_steps=14, ckpt_path=tmp_path / "last.ckpt")
    assert files.cat(f"{root}/metrics.jsonl") == before and len(files.glob(f"{root}/*/metrics.jsonl")) == 1


def test_what_a_full_disk_refuses_is_written_once_there_is_room(tmp_path):
    journal, limits = Journal(tmp_path / "rows.jsonl"), resource.getrlimit(resource.RLIMIT_FSIZE)
    journal.append({"step": 0})
    resource.setrlimit(resource.RLIMIT_FSIZE, (journal.path.stat().st_size + 10, limits[1]))
    try:
        for step in (1, 2):
            with pytest.raises(OSError, match="too large"):
                journal.append({"step": step})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    journal.append({"step": 3})
    assert [row["step"] for row in journal] == [0, 1, 2, 3]


@pytest.mark.parametrize("carry", [list, copy.deepcopy, lambda guards: pickle.loads(pickle.dumps(guards))])
def test_guards_that_have_been_used_start_a_second_run_afresh(carry):
    def run(guards, scale):
        data = [[x, y * scale] for x, y in batches()]
        return fit(Toy(), [Fault(target="batch", step=3), *guards], data, max_steps=22)

    guards = default_guards(Recovery(max_skips=1), guardtrain.DivergenceProbe("blocks.0"))
    first = run(guards, scale=1)
    assert pickle.dumps(first.trainer.callbacks) and len(pickle.dumps(guards)) < 10_000  # so it has no model
    assert first.actions == run(carry(guards), scale=10).actions == [(3, "skip")]


# Promise 7


def fail(*args, **kwargs):
    raise RuntimeError("a watcher's bug")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (ActivationHooks, "_record"),
        (ActivationHooks, "origin"),
        (ActivationHooks, "recording"),
        (Tracer, "_read_result"),
        (Tracer, "_check"),
        (Tracer, "tracing"),
        (capture._Recording, "finish_forward"),
        (capture._Recording, "_on_exit"),
        (guardtrain.DriftGuard, "_leave"),
        (guardtrain.DriftGuard, "_check_outputs"),
        (guardtrain.GradNormMonitor, "after_passes"),
        (guardtrain.ValidationGuard, "after_validation"),
        ("guardtrain.diagnosis.bundles", "write_part"),
        ("guardtrain.records.console", "print_event"),
    ],
)
def test_no_watcher_ends_a_run_or_changes_it_and_the_summary_tells(owner, name, monkeypatch, tmp_path):
    monkeypatch.setattr(*([f"{owner}.{name}"] if isinstance(owner, str) else [owner, name]), fail)
    options = {"val": batches(1), "val_check_interval": 4, "max_steps": 5}
    guards = default_guards(guardtrain.DivergenceProbe("blocks.*"))
    outcome = fit(Toy(), [Fault(target="batch", step=2), *guards], root=tmp_path, **options)
    assert outcome.actions == [(2, "skip")] and "a watcher's bug" in summary(tmp_path)["watch_failures"][0]
    assert "a watcher's bug" in Run.load(tmp_path).facts()["failed to watch"]
    assert_same(outcome, fit(Toy(), [LeaveOut({2})], **options))


def test_a_higher_order_operator_does_not_stop_the_trace():
    def score(module, x, y):
        loss = F.mse_loss(module(x), y)
        return torch.cond(loss > 0, lambda value: value * 1.0, lambda value: value * 2.0, (loss,))

    planted = Fault(target="activation", where="blocks.1.up", step=2, until=2, lasting=True)
    (event,) = fit(Scored(score), [planted, *default_guards()], max_steps=4).events
    assert (event["action"], event["where"]) == ("skip", "blocks.1.up")


def test_a_halt_saves_nothing_that_it_has_not_measured_healthy():
    """The probe alone brings no detector, and halts here on a run whose optimizer state is NaN."""
    planted = [
        Fault(target="optimizer_state", where="last", step=3),
        Fault(target="activation", where="blocks.1.up", kind="scale", factor=2, step=3, lasting=True),
    ]
    probe = guardtrain.DivergenceProbe("blocks.1", lambda live: Block(), every_n_steps=1, halt=True)
    halt = fit(Toy(), [*planted, probe]).halt
    assert "not sound, so it was not saved" in str(halt) and "checkpoint" not in halt.event


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda: True, "returned True"),
        (lambda: guardtrain.Finding("x", scope="weights"), "not the scope.*state"),
    ],
    ids=["no finding", "scope"],
)
def test_a_detectors_wrong_answer_is_explained(answer, words):
    class Own(guardtrain.Detector):
        def check(self, measurement):
            return answer()

    with pytest.raises(ValueError, match=words):
        fit(Toy(), [Own()])


def test_a_weight_that_has_jumped_to_an_ordinary_size_is_said_to_have_jumped():
    planted = Fault(target="weight", where="last.weight", kind="scale", factor=500, step=5)
    (event,) = fit(Toy(), [planted, *default_guards()]).events
    assert "The norm of last.weight has grown from" in event["message"]


def test_a_loop_that_never_steps_is_not_told_to_raise_its_rate(tmp_path):
    model, data = Toy(), batches(25)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with guardtrain.GuardedLoop(model, optimizer, lambda b: F.mse_loss(model(b[0]), b[1]), tmp_path) as loop:
        for batch in data:
            loop.forward_backward(batch)
    assert "Check that optimizer.step() is called" in (tmp_path / "events.jsonl").read_text()
