"""Each incident recipe, shortened, with the guards off and on."""

import math
from pathlib import Path

import pytest

from benchmarks.harness import TINY, run
from guardtrain.errors import InputError
from guardtrain.numerics.norms import all_sound
from guardtrain.records.console import EventPrinter
from guardtrain.trainer.checkpoint_io import read_weights
from guardtrain.trainer.replay import replay_bundle


def fields(event, *keys):
    return [event[key] for key in keys]


def has_healthy_checkpoint(result):
    return all_sound(read_weights(result.folder.path / result.events[-1]["checkpoint"]))


def test_te_swap():
    short = ("data.seq_len=32", "trainer.max_steps=150", "trainer.strategy=single")
    others, last = run("recipe=incident_te_swap", *short).events
    assert fields(last, "step", "where", "cause", "action") == [0, "blocks.3", "implementation", "halt"]
    assert "Set model.te_last_kwargs.output_layernorm=false" in last["message"]
    assert others["blocks"] == ["blocks.0", "blocks.1", "blocks.2"]
    assert "hidden_dropout" in others["message"] and "output_layernorm" not in others["message"]
    harmed = run("recipe=incident_te_swap", *short, "guards=off").last("val/loss")
    sound = run("recipe=incident_te_swap", *short, "guards=off", "model.backend=native").last("val/loss")
    assert harmed > 1.1 * sound


class TestCompiledHead:
    JOB = (
        "recipe=incident_compiled_head",
        "model.dim=32",
        "model.ffn_dim=96",
        "model.n_layers=1",
        "trainer.max_steps=6",
        "trainer.val_batches=1",
        "guards.recovery.max_rollbacks=0",
    )

    def test_nan_garbage(self):
        assert run(*self.JOB, "guards=off").lost_at() == 0
        result = run(*self.JOB)
        first = next(event for event in result.events if event["action"] == "skip")
        assert fields(first, "step", "phase", "where", "cause") == [0, "forward", "head", "implementation"]
        assert (first["experiments"]["uncompiled"], result.status) == ("passed", "halted")
        bundle = result.folder.incidents / "0"
        assert replay_bundle(bundle, [], trust=False)[1]["cause"] == "implementation"
        assert replay_bundle(bundle, ["compile.head=false"], trust=False)[1] is None

    def test_finite_garbage(self):
        (event,) = run(*self.JOB, "compile.backend.garbage=3.0").events
        assert fields(event, "step", "kind", "phase", "where", "cause") == [
            0,
            "divergence",
            "forward",
            "head",
            "implementation",
        ]

    def test_half_the_batch_is_clean(self):
        result = run(*self.JOB, "data.batch_size=4")
        assert result.events == [] and len(result.series["divergence/head"].values) == 1


def test_transient_norm():
    job = (
        "recipe=incident_transient_norm",
        *TINY,
        "model.n_layers=3",
        "trainer.max_steps=40",
        "faults.0.probability=0.1",
    )
    guarded = run(*job)
    assert len(guarded.events) > 1 and run(*job, "guards=off").lost_at() == guarded.events[0]["step"]
    assert {tuple(fields(event, "action", "cause", "where")) for event in guarded.events} == {
        ("retry", "transient", "blocks.2")
    }


def test_rare_token():
    job = ("recipe=incident_rare_token", "trainer.max_steps=600", "trainer.val_every_n_steps=1000")
    # The built-in text differs between Pythons, and so do the seeds that fail.
    seed, guarded = next(
        (seed, result) for seed in range(1, 12) if (result := run(*job, f"seed={seed}")).status == "halted"
    )
    first = guarded.events[0]
    assert (
        fields(first, "kind", "phase", "where") == ["blowup", "optimizer", "embed.weight"]
        and len(first["rows"]) == 1
    )
    assert has_healthy_checkpoint(guarded)
    assert (
        run(
            *job, f"seed={seed}", "guards=off", "trainer.max_steps=800", "schedule.warmup_fraction=0.075"
        ).lost_at()
        > first["step"] + 10
    )
    assert run(*job, f"seed={seed}", "optimizer.eps=1e-8").events == []

    healed = run(*job, f"seed={seed}", "guards=heal")
    assert [event["action"] for event in healed.events if event["action"] != "log"] == ["rollback", "remedy"]
    assert (healed.status, healed.summary["health"]) == ("finished", "recovered")
    assert healed.series["guards/rows_left_out/embed.weight"].values.max() > 0
    assert "watch_failures" not in healed.summary


def test_a_fault_in_every_step_is_told_in_a_few_short_lines(capsys):
    result = run("recipe=incident_bf16_cast", *TINY, "model.n_layers=1")
    capsys.readouterr()
    printer = EventPrinter(to_stderr=False)
    for event in result.events:
        printer.show(event)
    said = capsys.readouterr().out.splitlines()
    assert len(result.events) == 25 and max(len(event["message"]) for event in result.events) < 240
    assert [line.split()[2] for line in said if line.startswith("step")] == [
        "nonfinite",
        "skipped",
        "rolled",
        "skipped",
        "halted",
    ]
    assert result.summary["healthy_checkpoint"] is None and "runs in fp32" in dict(result.story())["next"]


def test_bf16_cast():
    job = (
        "recipe=incident_bf16_cast",
        *TINY,
        "model.n_layers=1",
        "trainer.val_batches=1",
        "trainer.max_steps=5",
        "guards.recovery.max_rollbacks=0",
    )
    assert math.isnan(run(*job, "guards=off").last("val/loss"))
    first, second, *_ = run(*job).events
    assert "documents" not in second
    with pytest.raises(InputError, match="TE's modules have other names"):
        replay_bundle(Path(second["bundle"]), ["model.backend=te"], trust=False)
    assert (
        fields(first, "step", "phase", "where") == [0, "validation", "blocks.0.attention.norm"]
        and first["tokens"]
    )
    assert fields(second, "action", "where", "cause") == ["skip", "blocks.0.attention.norm", "precision"]
