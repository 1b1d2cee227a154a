"""`guards=heal` on the incident recipes, on real TE code, and from the command line."""

import math
import os
import shlex
import signal
import subprocess

import pytest

from benchmarks.harness import SMALL, TINY, run
from tests.support import cli
from tests.support.wandb_file import WandbFile


def acted(result):
    assert "watch_failures" not in result.summary
    return [(event["step"], event["action"]) for event in result.events if event["action"] != "log"]


def permanent(result):
    (remedy,) = result.summary["remedies"]
    return shlex.split(remedy["permanent"])


def weights(result):
    return result.summary["weights_sha256"]


@pytest.mark.parametrize("garbage", ["nan", "3.0"])
def test_the_compiled_head_ends_as_the_uncompiled_run(garbage):
    job = (
        "recipe=incident_compiled_head",
        "model.dim=32",
        "model.ffn_dim=96",
        "model.n_layers=1",
        "trainer.max_steps=4",
        "trainer.val_batches=1",
    )
    healed = run(*job, "guards=heal", f"compile.backend.garbage={garbage}")
    assert (acted(healed), permanent(healed)) == ([(0, "remedy")], ["compile.head=false"])
    assert weights(healed) == weights(run(*job, *permanent(healed)))
    assert math.isfinite(healed.last("val/loss")) and healed.failure() is None


def test_the_bad_cast_is_kept_out_of_its_way():
    job = ("recipe=incident_bf16_cast", *TINY, "trainer.max_steps=20", "trainer.val_batches=1")
    healed = run(*job, "guards=heal")
    assert acted(healed) == [(0, "remedy")]
    assert healed.last("val/loss") == pytest.approx(run(*job, "callbacks=[]").last("val/loss"), rel=0.005)
    again = run(*job, *permanent(healed))
    assert acted(again) == [] and weights(again) == weights(healed)


def test_a_wrong_function_still_stops_and_names_the_arguments():
    job = ("recipe=incident_te_swap", "data.seq_len=32", "trainer.max_steps=12", "guards=heal")
    event = run(*job).events[-1]
    assert event["action"] == "halt" and "Set model.te_last_kwargs.output_layernorm=false" in event["message"]


@pytest.fixture
def broken_te(te, monkeypatch):
    """Makes TE's MLP give NaN, `when` a function of the module says so."""

    def apply(when):
        forward = te.LayerNormMLP.forward

        def broken(self, *args, **kwargs):
            output, *rest = forward(self, *args, **kwargs)
            return output * math.nan if when(self) else output, *rest

        monkeypatch.setattr(te.LayerNormMLP, "forward", broken)

    return apply


TE_JOB = ("recipe=te_llama", *TINY, "trainer.max_steps=6", "trainer.val_batches=1", "guards=heal")


def test_blocks_with_a_broken_kernel_run_on_the_native_reference(broken_te):
    broken_te(lambda module: True)
    healed = run(*TE_JOB)
    assert (
        acted(healed) == [(0, "remedy")] and healed.events[-1]["remedy"] == "blocks.* runs on its reference"
    )
    assert weights(healed) == weights(run(*TE_JOB, "model.backend=native"))
    assert weights(healed) == weights(run(*TE_JOB, *permanent(healed)))


@pytest.mark.parametrize("wrong", ["hidden_dropout=0.1", "layernorm_epsilon=0.01"])
def test_a_broken_kernel_is_no_excuse_to_swap_in_another_function(broken_te, wrong):
    broken_te(lambda module: True)
    result = run(*TE_JOB, f"++model.te_kwargs.{wrong}", "guards.recovery.max_rollbacks=0")
    assert (result.status, result.summary["remedies"]) == ("halted", [])


@pytest.mark.parametrize("scaling", ["current", "delayed"])
def test_what_fails_in_fp8_runs_without_it(broken_te, scaling):
    broken_te(lambda module: module.fp8)
    healed = run(*TE_JOB, f"model.fp8={scaling}")
    assert acted(healed) == [(0, "remedy")] and healed.events[-1]["cause"] == "precision"
    assert healed.events[-1]["remedy"] == "blocks.*.layernorm_mlp runs without FP8"
    assert healed.last("val/loss") == pytest.approx(run(*TE_JOB).last("val/loss"), rel=0.01)


HIGH_RATE = ("recipe=native_llama", *SMALL, "guards=heal", "optimizer.lr=0.3", "trainer.max_steps=400")


def test_two_fsdp_ranks_killed_after_a_remedy_resume_to_the_same_weights(tmp_path):
    job = [*HIGH_RATE, "trainer.accelerator=cpu", "trainer.devices=2", "trainer.val_batches=1"]
    job += ["trainer.stop_after_step=130"]
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    output = cli.guardtrain(*job, f"output_dir={whole}").stdout
    first, second, *_ = (event for event in cli.events(whole) if event["action"] == "remedy")
    (remedy,) = cli.summary(whole)["remedies"]
    assert remedy["permanent"].startswith("optimizer.lr=") and remedy["permanent"] in output

    wandb = WandbFile(whole)
    assert [row["step"] for row in wandb.table() if row["action"] == "remedy"][:2] == [
        first["step"],
        second["step"],
    ]
    assert any(row.get("guards/remedies") == 1 and "guards/lr_factor" in row for row in wandb.history)
    assert wandb.summary["remedies"] == [remedy] and wandb.of("alert")

    saved_at = first["step"] + 3
    assert second["restored_step"] < saved_at < second["step"]
    job += [f"output_dir={killed}", "wandb.mode=disabled", f"checkpoint.every_n_steps={saved_at}"]
    launcher = subprocess.Popen([*cli.COMMAND, *job], stdout=subprocess.DEVNULL, start_new_session=True)
    cli.wait_until(lambda: cli.steps_done(killed) > saved_at + 1, launcher)
    os.killpg(launcher.pid, signal.SIGKILL)
    launcher.wait()
    cli.guardtrain(*job)
    assert cli.summary(killed)["resumed_from_step"] >= saved_at
    assert all(cli.summary(killed)[key] == cli.summary(whole)[key] for key in ("weights_sha256", "remedies"))


def test_a_rate_that_was_made_permanent_is_not_lowered_twice(tmp_path):
    job = (*HIGH_RATE, f"output_dir={tmp_path}", "trainer.val_batches=1")
    stopped = run(*job, "trainer.stop_after_step=30")
    resumed = run(*job, "trainer.stop_after_step=33", *permanent(stopped))
    assert resumed.summary["remedies"] == [] and resumed.series["guards/lr_factor"].steps.max() == 30
