import itertools
import math

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy

import guardtrain
from guardtrain import Fault, Recovery, SpikeGuard, default_guards
from tests.support.toy import LeaveOut, Toy, assert_same, batches, fit, read_lines


class At(L.Callback):
    """Calls `action(trainer, module)` once the update of a step is done."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == self.step + 1:
            self.action(trainer, module)


def spoil_weight(trainer, module):
    module.last.weight[0, 0] = math.nan


def is_finite(state):
    return all(tensor.isfinite().all() for name, tensor in state.items() if name != "mask")


@pytest.mark.parametrize(
    ("fault", "kind", "action", "where"),
    [
        (
            Fault(target="gradient", where="first.weight", kind="scale", step=5),
            "blowup",
            "retry",
            "first.weight",
        ),
        (
            Fault(target="weight", where="first.weight", kind="scale", factor=1e37, row=3, step=5),
            "blowup",
            "rollback",
            "first.weight",
        ),
        (
            Fault(target="weight", where="first.weight", kind="scale", factor=1e4, step=5),
            "blowup",
            "rollback",
            "first.weight",
        ),
        (
            Fault(target="weight", where="blocks.0.up", kind="bit_flip", step=5),
            "blowup",
            "rollback",
            "blocks.0.up.weight",
        ),
        (
            At(4, lambda _, m: m.blocks[1].norm.running_var.fill_(math.inf)),
            "nonfinite",
            "rollback",
            "blocks.1.norm.running_var",
        ),
    ],
)
def test_everything_that_is_state_is_watched(fault, kind, action, where):
    outcome = fit(Toy(), [fault, *default_guards()])
    (event,) = outcome.events
    assert [event[key] for key in ("step", "kind", "action", "where")] == [5, kind, action, where]
    assert_same(outcome, fit(Toy(), [LeaveOut(outcome.left_out)]))
    if getattr(fault, "row", None):
        assert event["rows"] == [3]


def test_a_bad_learning_rate_is_skipped_and_a_lasting_one_halts():
    def set_rate(value):
        return lambda trainer, _: trainer.optimizers[0].param_groups[0].update(lr=value)

    once = fit(Toy(), [At(2, set_rate(math.nan)), At(3, set_rate(3e-3)), *default_guards()])
    assert (once.actions, once.events[0]["where"]) == ([(3, "skip")], "optimizer.param_groups.0.lr")
    lasting = fit(Toy(), [At(2, set_rate(1e30)), *default_guards()])
    assert [action for _, action in lasting.actions] == ["skip", "skip", "skip", "halt"]
    assert_same(lasting, fit(Toy(), max_steps=3))


@pytest.mark.parametrize("name", ["blocks.1.up.bias", "blocks.0.norm.running_mean"])
def test_bad_state_is_refused_before_step_0(name):
    module = Toy()
    module.state_dict()[name][0] = math.nan
    outcome = fit(module, default_guards(), val=batches(1))
    assert [outcome.halt.event[key] for key in ("step", "phase", "where")] == [0, "init", name]
    assert len(outcome.events) == 1 and "checkpoint" not in outcome.halt.event


@pytest.mark.parametrize("spoil", ["weight", "buffer", "optimizer"])
def test_bad_state_is_refused_after_a_resume(spoil, tmp_path):
    fit(Toy(), default_guards(), max_steps=4).trainer.save_checkpoint(path := tmp_path / "bad.ckpt")
    saved = torch.load(path)
    name, tensor = {
        "weight": ("last.bias", saved["state_dict"]["last.bias"]),
        "buffer": ("blocks.0.norm.running_var", saved["state_dict"]["blocks.0.norm.running_var"]),
        "optimizer": ("first.weight", saved["optimizer_states"][0]["state"][0]["exp_avg"]),
    }[spoil]
    tensor.fill_(math.inf)
    torch.save(saved, path)
    halt = fit(Toy(), default_guards(), ckpt_path=path).halt
    assert [halt.event[key] for key in ("step", "phase", "where")] == [4, "init", name]


def test_a_mask_that_appears_during_training_is_healthy():
    def add_mask(trainer, module):
        module.last.register_buffer("cache", torch.full((3, 3), -math.inf).triu(1))

    assert fit(Toy(), [At(3, add_mask), *default_guards()]).events == []


def scaled_from(step, until=None):
    data = batches()
    for batch in data[step:until]:
        batch[1] *= 10
    return data


def test_on_request_a_spike_is_skipped_and_stays_out_of_the_history():
    spike = SpikeGuard(skip=True)
    outcome = fit(Toy(), default_guards(spike), scaled_from(40, 41), max_steps=50)
    assert [(e["step"], e["kind"], e["action"], e["cause"]) for e in outcome.events] == [
        (40, "spike", "skip", "batch")
    ]
    assert len(spike.state_dict()["loss"]) == 49 and max(spike.state_dict()["loss"]) < 5


def test_when_spikes_are_skipped_a_lasting_new_level_is_accepted():
    outcome = fit(Toy(), default_guards(SpikeGuard(skip=True)), scaled_from(40), max_steps=90)
    assert outcome.actions == [(40, "skip"), (41, "skip"), (42, "skip"), (43, "log")]
    assert_same(outcome, fit(Toy(), [LeaveOut({40, 41, 42})], scaled_from(40), max_steps=90))


def test_when_spikes_are_skipped_damaged_weights_are_rolled_back():
    planted = Fault(target="weight", where="last.weight", kind="scale", factor=30, step=45)
    outcome = fit(Toy(), [planted, *default_guards(SpikeGuard(skip=True))], max_steps=60)
    assert outcome.actions == [(45, "skip"), (46, "skip"), (47, "skip"), (48, "rollback")]
    assert_same(outcome, fit(Toy(), [LeaveOut(range(40, 49))], max_steps=60))


def test_history_budgets_and_records_survive_a_resume(tmp_path):
    def guards():
        return [
            Fault(target="batch", step=30),
            Fault(target="batch", step=36),
            *default_guards(Recovery(max_skips=2), SpikeGuard(skip=True)),
        ]

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=35, save_top_k=-1)
    first = fit(Toy(), [*guards(), saver], root=tmp_path, max_steps=38, enable_checkpointing=True)
    assert first.actions == [(30, "skip"), (36, "skip")]
    # The loader starts again after a resume, so its third batch is step 37.
    resumed = fit(
        Toy(), guards(), scaled_from(2, 3), root=tmp_path, ckpt_path=tmp_path / "step=35.ckpt", max_steps=45
    )
    assert [(e["step"], e["kind"], e["action"]) for e in resumed.events] == [
        (30, "nonfinite", "skip"),
        (36, "nonfinite", "skip"),
        (37, "spike", "halt"),
    ]
    assert [event["step"] for event in read_lines(tmp_path / "events.superseded.jsonl")] == [36]


def test_a_first_rollback_loses_at_most_50_steps():
    for step in (19, 20, 59, 60):
        (event,) = fit(
            Toy(), [Fault(target="weight", where="last", step=step), *default_guards()], max_steps=step + 1
        ).events
        assert 1 <= event["step"] - event["restored_step"] + 1 <= 50


def test_a_fault_that_recurs_goes_to_the_older_snapshot():
    planted = [Fault(target="weight", where="last", step=step) for step in (9, 11)]
    outcome = fit(Toy(), [*planted, *default_guards(Recovery(snapshot_every_n_steps=4))], max_steps=14)
    assert [event["restored_step"] for event in outcome.events] == [8, 4]
    assert_same(outcome, fit(Toy(), [LeaveOut(range(4, 12))], max_steps=14))


def test_a_snapshot_that_was_damaged_in_memory_is_passed_over():
    recovery = Recovery(snapshot_every_n_steps=4)
    damage = At(8, lambda *_: recovery.run.snapshots.get(8)._host[0].fill_(math.nan))
    outcome = fit(Toy(), [damage, Fault(target="weight", where="last", step=10), *default_guards(recovery)])
    assert outcome.left_out == set(range(4, 11)) and is_finite(outcome.state)


def test_faults_further_apart_than_the_window_do_not_add_up_to_a_halt():
    planted = [Fault(target="weight", where="last", step=step) for step in (3, 9)]
    outcome = fit(Toy(), [*planted, *default_guards(Recovery(window=5, max_rollbacks=1))])
    assert outcome.actions == [(3, "rollback"), (9, "rollback")]


def test_a_spent_budget_halts_with_healthy_weights_in_the_module_and_on_disk(tmp_path):
    planted = Fault(target="weight", where="last", step=6, lasting=True)
    guards = default_guards(Recovery(max_rollbacks=2, snapshot_every_n_steps=4))
    outcome = fit(Toy(), [planted, *guards], root=tmp_path)
    assert outcome.actions == [(6, "rollback"), (7, "rollback"), (8, "halt")]
    assert "budget of 2 rollbacks" in str(outcome.halt)
    saved = torch.load(outcome.halt.event["checkpoint"])["state_dict"]
    assert is_finite(saved) and all(
        torch.equal(saved[name], tensor) for name, tensor in outcome.state.items()
    )
    assert "training_step" not in vars(outcome.trainer.strategy)


@pytest.mark.parametrize("step", [3, 11], ids=["before a save", "at the last step"])
def test_no_unhealthy_checkpoint_replaces_a_healthy_one(step, tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=4, save_top_k=-1, save_last=True)
    outcome = fit(Toy(), [At(step, spoil_weight), saver, *default_guards()], enable_checkpointing=True)
    assert outcome.actions == [(step, "rollback")]
    assert [is_finite(torch.load(path)["state_dict"]) for path in tmp_path.glob("*.ckpt")] == [True] * 4
    assert_same(outcome, fit(Toy(), [LeaveOut(outcome.left_out)]))


def test_the_last_update_is_checked():
    outcome = fit(Toy(), [At(11, spoil_weight), *default_guards()])
    assert outcome.actions == [(11, "rollback")] and is_finite(outcome.state)


def test_without_room_for_snapshots_it_says_so_and_uses_the_last_checkpoint(tmp_path):
    callbacks = [
        Fault(target="weight", where="last", step=6),
        *default_guards(Recovery(snapshot_budget_gb=1e-6)),
    ]
    with pytest.warns(UserWarning, match="will load the last checkpoint"):
        outcome = fit(
            Toy(scheduler=True),
            [*callbacks, ModelCheckpoint(tmp_path, every_n_train_steps=4)],
            enable_checkpointing=True,
        )
    assert_same(outcome, fit(Toy(scheduler=True), [LeaveOut({4, 5, 6})]))


@pytest.mark.filterwarnings("ignore:guardtrain")
def test_with_nothing_to_go_back_to_it_halts_and_saves_nothing():
    halt = fit(Toy(), [Fault(target="weight", where="last", step=6), Recovery(snapshot_budget_gb=0)]).halt
    assert "no snapshot or checkpoint" in str(halt) and "checkpoint" not in halt.event


class Counting(Toy):
    def __init__(self):
        super().__init__()
        self.seen, self.calls = torchmetrics.SumMetric(), 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        self.seen.update(1)
        self.log("calls", float(self.calls), on_epoch=True, reduce_fx="sum")
        return super().training_step(batch, batch_idx)

    def on_before_optimizer_step(self, optimizer):
        self.last.weight.grad.norm()  # a skip must not make this meet a missing gradient


def test_a_replay_logs_nothing_and_leaves_torchmetrics_alone(tmp_path):
    planted = [Fault(target="activation", where="last", step=0), Fault(target="batch", step=2)]
    outcome = fit(
        Counting(),
        [*planted, *default_guards()],
        batches(4),
        max_steps=4,
        logger=CSVLogger(tmp_path),
        log_every_n_steps=1,
    )
    assert outcome.module.seen.compute() == 4 < outcome.module.calls
    assert outcome.trainer.callback_metrics["calls_epoch"] == 1 + 3 + 4 + outcome.module.calls
    assert "guards/skips" in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text()


def test_replays_can_be_turned_off():
    outcome = fit(
        Counting(),
        [Fault(target="activation", where="first", step=2), *default_guards(Recovery(replay=False))],
    )
    assert (outcome.module.calls, outcome.actions, outcome.events[0]["where"]) == (12, [(2, "skip")], "first")


@pytest.mark.parametrize("optimizer", ["adam", "fused"])
def test_a_grad_scaler_finding_its_scale_is_no_incident(optimizer):
    def run(callbacks):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
        return fit(
            Toy(optimizer), callbacks, plugins=MixedPrecision("16-mixed", "cpu", scaler)
        ), scaler.get_scale()

    (guarded, scale), (plain, _) = run(default_guards()), run([])
    assert guarded.events == [] and scale < 2.0**20
    assert_same(guarded, plain)


def test_a_step_that_returns_nothing_is_healthy():
    class Sometimes(Toy):
        def training_step(self, batch, batch_idx):
            return None if batch_idx % 3 == 1 else super().training_step(batch, batch_idx)

    with pytest.warns(UserWarning, match="returned `None`"):
        guarded = fit(Sometimes(), default_guards())
    assert guarded.events == []
    assert_same(guarded, fit(Sometimes()))


def test_lazy_and_sparse_parameters():
    class Odd(L.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.table, self.lazy = torch.nn.Embedding(4, 8, sparse=True), torch.nn.LazyLinear(1)

        def training_step(self, batch, batch_idx):
            return self.lazy(self.table(batch[0].abs().long().clamp(max=3))).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    outcome = fit(Odd(), [Fault(target="weight", where="table", step=4), *default_guards()])
    assert outcome.actions == [(4, "rollback")] and is_finite(outcome.state)


def test_manual_optimisation_says_what_is_covered_and_skips():
    class Manual(Toy):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    with pytest.warns(UserWarning, match="manual optimisation.*not retried"):
        outcome = fit(Manual(), [Fault(target="batch", step=5), *default_guards()])
    assert outcome.actions == [(5, "skip")] and is_finite(outcome.state)


def test_lbfgs_is_unchanged_when_healthy_and_skips_a_bad_batch():
    class Searching(Toy):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2)

    with pytest.warns(UserWarning, match="LBFGS.*not retried"):
        assert_same(fit(Searching(), default_guards()), fit(Searching(), []))
        outcome = fit(Searching(), [Fault(target="batch", step=5), *default_guards()])
    assert outcome.actions == [(5, "skip")] and is_finite(outcome.state)


def test_an_unknown_strategy_is_only_watched():
    members = {
        name: value
        for name, value in vars(SingleDeviceStrategy).items()
        if name not in ("__init__", "_abc_impl")
    }

    class Other(L.pytorch.strategies.Strategy):
        global_rank = local_rank = 0
        world_size, _root_device = 1, torch.device("cpu")
        locals().update(members)

    with pytest.warns(UserWarning, match="Under Other the guards log"):
        outcome = fit(Toy(), [Fault(target="batch", step=5), *default_guards()], strategy=Other())
    assert outcome.actions == [(5, "log")]


def test_a_validation_nan_that_is_only_logged_names_its_batch_and_changes_nothing():
    val = batches(4, seed=3)
    val[2][0][7, 1] = math.nan
    options = {"val": val, "val_check_interval": 12}
    outcome = fit(Toy(), default_guards(), **options)
    (event,) = outcome.events
    assert [event[key] for key in ("phase", "action", "batch", "samples", "cause")] == [
        "validation",
        "log",
        2,
        [7],
        "batch",
    ]
    assert_same(outcome, fit(Toy(), **options))


def test_a_trainer_can_fit_twice_and_then_validate(tmp_path):
    outcome = fit(Toy(), default_guards(), root=tmp_path, val=batches(1), max_steps=3)
    outcome.trainer.fit_loop.epoch_loop.max_steps = 6
    outcome.trainer.fit(outcome.module, outcome.trainer.train_dataloader)
    outcome.trainer.validate(outcome.module, outcome.trainer.train_dataloader, verbose=False)
    rows = read_lines(tmp_path / "metrics.jsonl")
    assert [row["step"] for row in rows if "train/loss" in row] == list(range(6))


def faults():
    return [
        Fault(target="activation", where="blocks.1", step=0),
        Fault(target="activation_gradient", where="blocks.0.up", step=1, kind="inf", lasting=True, until=1),
        Fault(target="batch", step=3),
        Fault(target="weight", where="blocks.2.down.weight", step=7),
        Fault(target="activation", where="first", step=9, kind="-inf"),
    ]


def test_guards_do_not_break_a_compiled_graph():
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    torch._dynamo.reset()
    module = Toy()
    module.forward = torch.compile(module.forward, backend=count, fullgraph=True)
    assert fit(module, default_guards(guardtrain.DriftGuard(every_n_steps=2))).events == []
    assert len(graphs) == 1


@pytest.mark.parametrize("order", list(itertools.islice(itertools.permutations(range(8)), 0, None, 9973)))
def test_any_order(order):
    guards = default_guards()
    outcome = fit(Toy(), [*(guards[i] for i in order), *faults()])
    assert [(e["action"], e["where"], e["cause"]) for e in outcome.events] == [
        ("retry", "blocks.1", "transient"),
        ("skip", "blocks.0.up", "state"),
        ("skip", None, "batch"),
        ("rollback", "blocks.2.down.weight", "state"),
        ("retry", "first", "transient"),
    ]


@pytest.mark.parametrize("name", ["NonFiniteGuard", "BlowupGuard", "SpikeGuard", "Recovery", "Diagnosis"])
def test_each_recovering_guard_works_alone(name):
    outcome = fit(Toy(), [getattr(guardtrain, name)(), *faults()])
    assert [action for _, action in outcome.actions] == ["retry", "skip", "skip", "rollback", "retry"]
    assert_same(outcome, fit(Toy(), [LeaveOut(outcome.left_out)]))


def test_options_are_checked():
    for options in ({"max_skips": -1}, {"max_skip": 1}):
        with pytest.raises(ValueError, match="max_skip"):
            Recovery(**options)


def test_importing_the_library_loads_no_hydra_wandb_te_or_plotting():
    import subprocess
    import sys

    code = "import sys, guardtrain; guardtrain.default_guards(); print(*sys.modules)"
    loaded = {
        name.partition(".")[0]
        for name in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    }
    assert "lightning" in loaded and not loaded & {"hydra", "wandb", "transformer_engine", "plotly"}
    assert all(map(hasattr, itertools.repeat(guardtrain), guardtrain.__all__))
