"""What is particular to one adapter: its misuse, its limits and its way to W&B."""

import math
from contextlib import nullcontext

import lightning as L
import pytest
import safetensors.torch
import torch
import transformers
import wandb
from lightning.pytorch.loggers import WandbLogger

import guardtrain
from guardtrain import Fault, GuardedLoop, Recovery, default_guards, guard_hf_trainer
from guardtrain.errors import InputError
from tests.support.cli import events, summary
from tests.support.loops import Net, OwnTrainer, Run, hf_trainer
from tests.support.toy import Toy, assert_same, fit, read_lines
from tests.support.wandb_file import WandbFile

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
batch = Run().batch


@pytest.fixture
def parts(tmp_path):
    model = Net()
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters(), 3e-3),
        "loss_fn": lambda batch: model.loss(model(batch["x"]), batch["y"]),
        "output_dir": tmp_path,
    }


def train(loop, optimizers, steps):
    for _ in range(steps):
        if loop.forward_backward(batch(loop.step)):
            for optimizer in optimizers:
                optimizer.step()


@pytest.mark.parametrize(
    ("changed", "says"),
    [
        ({"model": lambda x: x}, "a model, an optimizer and a loss function, in that order"),
        ({"optimizer": torch.optim.SGD(Net().parameters())}, "holds none of this model's weights"),
        ({"loss_fn": lambda batch: (1, 2)}, "it returned tuple"),
        ({"loss_fn": lambda batch: torch.ones(3, requires_grad=True)}, r"shape \[3\]"),
        ({"loss_fn": lambda batch: torch.ones(())}, "no gradient"),
        ({"guards": Recovery()}, "guards takes a list"),
        ({"guards": [Recovery]}, "not an instance of a guard"),
        ({"guards": [L.pytorch.callbacks.Timer()]}, "run only under its Trainer"),
        ({"guards": [guardtrain.DivergenceProbe("block.*")]}, "no module matches"),
    ],
)
def test_a_wrong_argument_is_named(changed, says, parts):
    with pytest.raises(InputError, match=says), GuardedLoop(**parts | changed) as loop:
        loop.forward_backward(batch(0))


def test_a_wrong_call_is_named(parts):
    loop = GuardedLoop(**parts)
    with pytest.raises(InputError, match="inside its block"):
        loop.forward_backward(batch(0))
    with loop:
        for call, says in (
            (loop.forward_backward, "needs a batch"),
            (loop.__enter__, "already running"),
            (lambda: loop.load_state_dict(parts["optimizer"].state_dict()), "something else"),
        ):
            with pytest.raises(InputError, match=says):
                call()
    model, optimizer = L.Fabric(accelerator="cpu").setup(parts["model"], parts["optimizer"])
    with pytest.raises(InputError, match=r"backward=fabric\.backward"):
        GuardedLoop(**parts | {"model": model, "optimizer": optimizer})


def test_the_result_has_the_loss_and_the_event_and_a_skip_leaves_no_gradient(parts):
    with GuardedLoop(**parts, guards=[Fault(target="batch", step=1), *default_guards()]) as loop:
        good = loop.forward_backward(batch(0), batch(1))
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in parts["model"].parameters()])
        bad = loop.forward_backward(batch(2))
    assert good.ok and good.event is None and good.grad_norm == pytest.approx(norm.item())
    assert not bad.ok and math.isnan(bad.loss) and bad.event["action"] == "skip"
    assert all(weight.grad is None for weight in parts["model"].parameters())


def test_several_optimizers_and_one_that_takes_over_are_all_guarded(parts, tmp_path):
    model = parts["model"]
    optimizers = [
        torch.optim.Muon([p for p in model.parameters() if p.ndim == 2]),
        torch.optim.AdamW([p for p in model.parameters() if p.ndim < 2]),
    ]
    with GuardedLoop(**parts | {"optimizer": optimizers}) as loop:
        train(loop, optimizers, 3)
        optimizers[1].state[model.last.bias]["exp_avg"].fill_(math.nan)
        train(loop, optimizers, 2)
        model.last = torch.nn.Linear(16, 1)
        successor = torch.optim.SGD(model.parameters(), 2e-3, momentum=0.9)
        train(loop, [successor], 3)
        successor.state[model.first.bias]["momentum_buffer"].fill_(math.nan)
        train(loop, [successor], 2)
    found = [(event["step"], event["where"], event["restored_step"]) for event in events(tmp_path)]
    assert found == [(3, "last.bias", 0), (8, "first.bias", 6)]
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["train/lr"] == successor.param_groups[0]["lr"]


def test_the_gradients_of_an_optimizer_that_was_not_given_are_left_to_the_user(parts):
    model, sums = parts["model"], []
    given, other = (torch.optim.SGD(part.parameters(), 0.0) for part in (model.blocks.eval(), model.last))
    with GuardedLoop(**parts | {"optimizer": given}) as loop:
        for _ in range(3):
            loop.forward_backward(batch(0))
            other.step()
            sums.append(model.last.bias.grad.item())
    assert sums[2] == pytest.approx(3 * sums[0])


def test_a_step_can_be_taken_again_after_an_exception_and_the_block_entered_again(parts, tmp_path):
    loop = GuardedLoop(**parts, guards=[Fault(target="gradient", where="last", step=1), *default_guards()])
    with loop:
        train(loop, [parts["optimizer"]], 1)
    with loop:
        with pytest.raises(KeyError):
            loop.forward_backward({}, batch(1))
        train(loop, [parts["optimizer"]], 2)
    assert [(event["step"], event["action"]) for event in events(tmp_path)] == [(1, "retry")]
    assert (summary(tmp_path)["status"], summary(tmp_path)["steps"]) == ("finished", 3)


def test_the_state_is_checked_before_it_is_handed_out(parts, tmp_path):
    with GuardedLoop(**parts) as loop:
        train(loop, [parts["optimizer"]], 2)
        parts["model"].last.weight.data.fill_(math.nan)
        saved = {"model": parts["model"].state_dict(), "loop": loop.state_dict()}
        assert saved["model"]["last.weight"].isfinite().all() and saved["loop"]["step"] == 2
    assert [(event["step"], event["action"]) for event in events(tmp_path)] == [(1, "rollback")]


def test_without_room_for_snapshots_a_plain_loop_says_at_the_start_that_it_would_halt(parts):
    with (
        pytest.warns(UserWarning, match="will become a halt"),
        GuardedLoop(**parts, guards=[Recovery(snapshot_budget_gb=0)]) as loop,
    ):
        loop.forward_backward(batch(0))


def test_guard_hf_trainer_refuses_other_things_and_a_second_call():
    with pytest.raises(InputError, match=r"takes an instance of transformers\.Trainer"):
        guard_hf_trainer(L.Trainer(accelerator="cpu", logger=False))
    with pytest.raises(InputError, match="guarded already"):
        guard_hf_trainer(hf_trainer(Run(default_guards())))


def test_the_trainer_falls_back_on_its_own_checkpoint():
    planted = Fault(target="weight", where="last", step=6)
    with pytest.warns(UserWarning, match="will load the last checkpoint"):
        run = Run([planted, *default_guards(Recovery(snapshot_budget_gb=0))], save_at=4).under("transformers")
    assert run.left_out == {4, 5, 6}
    assert_same(run, Run(leave_out=run.left_out).under("transformers"))


def test_the_trainer_saves_and_evaluates_only_checked_weights_and_a_nan_in_evaluation_is_named(tmp_path):
    class Spoil(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 4:
                run.model.last.weight.data.fill_(math.nan)
            if state.global_step == 8:
                run.model.blocks[1].up.register_forward_hook(
                    lambda m, _, y: y if m.training else y * math.nan
                )

    run = Run(default_guards(), steps=8, save_at=4, root=tmp_path)
    trainer = hf_trainer(run, eval_strategy="steps", eval_steps=4)
    trainer.add_callback(Spoil)
    trainer.train()
    found = [(event["step"], event["action"], event["phase"], event["where"]) for event in events(tmp_path)]
    assert found == [(3, "rollback", "optimizer", "last.weight"), (8, "log", "validation", "blocks.1.up")]
    assert math.isfinite(trainer.state.log_history[0]["eval_loss"])
    assert "training_step" not in vars(trainer)


def test_a_halt_leaves_the_trainers_checkpoint_of_that_step_as_it_is():
    planted = Fault(target="weight", where="last", step=4)
    halt = Run([planted, *default_guards(Recovery(max_rollbacks=0))], save_at=4).under("transformers").halt
    saved = safetensors.torch.load_file(f"{halt.event['checkpoint']}/model.safetensors")
    assert torch.equal(saved["last.weight"], Run(steps=4).under("transformers").state["last.weight"])


def test_a_subclass_with_its_own_step_and_its_own_way_to_start_is_guarded_and_replayed(tmp_path):
    class Direct(OwnTrainer):
        def fit(self):
            return super().train()

        def training_step(self, model, inputs, num_items_in_batch=None):
            # The root of a negative label is NaN, which only this method computes.
            output = model(inputs["x"]) * (inputs["y"] * (inputs["y"].abs() > 1e3) + 1).sqrt()
            loss = torch.nn.functional.binary_cross_entropy(output.sigmoid(), torch.ones_like(output))
            self.accelerator.backward(loss)
            return loss.detach()

    planted = [Fault(target="activation", where="last", step=1)]
    run = Run([*planted, *default_guards()], steps=4, root=tmp_path)
    run.batch = lambda index: batch(index) | ({"y": torch.full((16,), -1e4)} if index == 3 else {})
    trainer = hf_trainer(run)
    trainer.__class__ = Direct
    trainer.fit()
    assert [(event["step"], event["action"]) for event in events(tmp_path)] == [(1, "retry"), (3, "skip")]
    assert "between 0 and 1" in guardtrain.replay(tmp_path / "_incidents/3", trainer)["exception"]


def test_a_callback_may_evaluate_before_the_first_step():
    class Baseline(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            trainer.evaluate()

    trainer = hf_trainer(Run(default_guards(), steps=2))
    trainer.add_callback(Baseline)
    assert trainer.train().global_step == 2


def test_an_optimizer_that_updates_during_backward_is_only_watched():
    trainer = hf_trainer(Run(default_guards(), steps=1))
    trainer.args.optim = transformers.training_args.OptimizerNames.GALORE_ADAMW_LAYERWISE
    with pytest.warns(UserWarning, match="galore_adamw_layerwise.*do not retry"):
        trainer.train()


def test_every_loop_gives_wandb_the_same_keys_and_the_users_own_rows_survive(tmp_path):
    def guards():
        return [
            Fault(target="batch", step=2),
            Fault(target="weight", where="last", step=4),
            *default_guards(),
        ]

    def logged(name, work):
        (folder := tmp_path / name).mkdir()
        with wandb.init(
            dir=folder, mode="offline", settings=wandb.Settings(silent=True, console="off")
        ) as run:
            work(run)
        return WandbFile(folder)

    def plain(run):
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters())
        with GuardedLoop(
            model, optimizer, lambda b: model.loss(model(b["x"]), b["y"]), tmp_path, guards=guards()
        ) as loop:
            for step in range(8):
                run.log({"before": step}, step=step)
                train(loop, [optimizer], 1)
                run.log({"after": step}, step=step)

    files = [
        logged(
            "lightning",
            lambda run: fit(
                Toy(), guards(), logger=WandbLogger(experiment=run, save_dir=tmp_path), max_steps=8
            ),
        ),
        logged("plain", plain),
        logged("transformers", lambda run: Run(guards(), steps=8).under("transformers")),
    ]
    wanted = {
        "trainer/global_step",
        "train/loss",
        "train/lr",
        "grad_norm/total",
        "grad_norm/blocks.1",
        "guards/skips",
    }
    for file in files:
        rows = [row for row in file.history if row.keys() >= wanted]
        assert [(row["trainer/global_step"], row["guards/rollbacks"]) for row in rows] == [
            (1, 0),
            (2, 0),
            (4, 1),
        ]
        assert [row["action"] for row in file.table()] == ["skip", "rollback"]
        assert (file.summary["status"], len(file.of("alert"))) == ("finished", 1)
    assert [(row["before"], row["after"]) for row in files[1].history] == [(step, step) for step in range(8)]


def test_accelerates_own_accumulation_is_refused_with_the_way_out(tmp_path):
    from accelerate import Accelerator
    from accelerate.state import GradientState

    model = torch.nn.Linear(2, 1)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(InputError, match=r"guardtrain\.attach"):
        guardtrain.GuardedLoop(model, optimizer, model, tmp_path, backward=accelerator.backward)
    GradientState._reset_state()


@pytest.mark.parametrize("is_refilled", [True, False])
def test_micro_batches_may_be_one_tensor_unless_it_is_refilled(is_refilled, tmp_path):
    model, buffer = torch.nn.Linear(2, 1), torch.ones(4, 2)
    loop = guardtrain.GuardedLoop(
        model, torch.optim.SGD(model.parameters()), lambda x: model(x).sum(), tmp_path
    )
    with pytest.raises(InputError, match="share one buffer") if is_refilled else nullcontext(), loop:
        for _ in range(3):
            assert loop.forward_backward(*(buffer.normal_() if is_refilled else buffer for _ in "ab")).ok
