"""Real TE under FSDP bf16 on two processes, with faults, and everything that such a run leaves behind."""

import json
import re

import pytest

from guardtrain.reports import workspace
from tests.support.cli import QUICK, events, guardtrain, refused, summary
from tests.support.toy import read_lines
from tests.support.wandb_file import WandbFile

FAULTS = (
    "faults=[{target:activation,where:blocks.1.layernorm_mlp,step:3,until:3,lasting:true,rank:1},"
    "{target:weight,where:blocks.0.self_attention.proj,step:6,rank:1},{target:activation,where:blocks.0,step:8,rank:0}]"
)


@pytest.fixture(scope="module")
def run(folder):
    arguments = (
        "recipe=te_llama",
        *QUICK,
        "trainer.devices=2",
        "trainer.max_steps=12",
        "wandb.mode=offline",
        FAULTS,
    )
    more = (
        "++model.te_kwargs.hidden_dropout=0.1",
        "guards.diagnosis.upload_bundles=true",
        "output_dir=runs/mon essai",
        "data.cache_dir=tokens",
    )
    return folder / "runs/mon essai", guardtrain(*arguments, *more, cwd=folder)


def test_events(run):
    assert [[e[key] for key in ("step", "kind", "action", "where", "ranks")] for e in events(run[0])] == [
        [0, "divergence", "log", "blocks.0", [0, 1]],
        [3, "nonfinite", "skip", "blocks.1.layernorm_mlp", [1]],
        [6, "nonfinite", "rollback", "blocks.0.self_attention.proj.weight", [1]],
        [8, "nonfinite", "retry", "blocks.0", [0]],
    ]


def test_the_run_folder_and_summary(run):
    names = {
        "config.yaml",
        "events.jsonl",
        "metrics.jsonl",
        "summary.json",
        "report.html",
        "checkpoints",
        "incidents",
        "wandb",
    }
    assert names <= {path.name for path in run[0].iterdir()}
    expected = {
        "status": "finished",
        "backend": "te",
        "kernels": "reference",
        "strategy": "fsdp",
        "precision": "bf16",
    }
    expected |= {
        "world_size": 2,
        "steps": 12,
        "retries": 1,
        "skips": 1,
        "rollbacks": 1,
        "first_divergence_step": 0,
    }
    assert summary(run[0]).items() >= (expected | {"resumed_from_step": None}).items()
    assert all(
        summary(run[0])[key] for key in ("train_loss", "val_loss", "tokens_per_second", "weights_sha256")
    )
    rows = read_lines(run[0] / "metrics.jsonl")
    assert [row["step"] for row in rows] == [*range(12), 12]
    assert (
        0.1 < rows[0]["train/peak_memory_gb"] < 10
        and rows[0]["train/tflops"] > 0
        and "train/mfu" not in rows[0]
    )


def test_the_console_has_the_events_the_summary_and_no_warnings(run):
    assert run[1].stderr == ""
    for pattern in (
        r"step 0 +divergence +blocks\.0 differs .* "
        r"Set model\.te_kwargs\.hidden_dropout=0 \(not 0\.1\)\.",
        r"step 3 +skipped +NaN in blocks\.1\.layernorm_mlp \(forward; rank 1;.*\n"
        r" +Replay: guardtrain replay 'runs/mon essai/incidents/3'",
        r"te, on the reference \(CPU\) kernels",
        r"\nsuspect +te_llama finished 12 steps, with 1 retry, 1 skip, 1 rollback\.\n"
        r"first cause +blocks\.0 differs .* step 0\.\nnext +Set model\.te_kwargs\.hidden_dropout=0 .*\n$",
        r"run folder +runs/mon essai",
    ):
        assert re.search(pattern, run[1].stdout), run[1].stdout


def test_wandb_has_every_event_whatever_the_interval(run):
    file, recorded = WandbFile(run[0]), events(run[0])
    assert [(row["step"], row["message"]) for row in file.table()] == [
        (e["step"], e["message"]) for e in recorded
    ]
    steps = {row["trainer/global_step"] for row in file.history if "train/loss" in row}
    assert {0, 3, 6, 8, 9} <= steps and 2 not in steps
    assert [alert.title for alert in file.of("alert")] == [
        "guardtrain: divergence",
        "guardtrain: suspect",
        "guardtrain: rolled back",
    ]
    assert (file.summary["status"], file.summary["rollbacks"], file.config["model"]["backend"]) == (
        "finished",
        1,
        "te",
    )
    assert sum(artifact.type == "incident" for artifact in file.of("artifact")) == 3


def test_every_key_of_the_dashboard_is_one_that_runs_log(run):
    file = WandbFile(run[0])
    logged = {key for row in file.history for key in row} | {"train/mfu"}  # which only a known GPU logs
    panels = [panel for section in workspace.build("entity", "project").sections for panel in section.panels]
    assert len(panels) > 10
    pinned = workspace.build("entity", "project").runset_settings.pinned_columns
    in_summary = {*file.summary, *(f"first_cause.{key}" for key in file.summary["first_cause"])}
    assert {column.removeprefix("summary:") for column in pinned[1:]} <= logged | in_summary
    assert "summary:health" in pinned
    for panel in panels:
        if hasattr(panel, "table_name"):
            assert any(key.startswith(panel.table_name) for key in logged)
        elif hasattr(panel, "media_keys"):
            assert set(panel.media_keys) <= in_summary
        elif hasattr(panel, "metrics"):
            assert set(panel.metrics) <= file.summary.keys()
        else:
            assert {panel.x, *panel.y} <= logged and panel.groupby in (None, *file.config)
            assert panel.y or any(re.search(panel.metric_regex, key) for key in logged)


def test_the_dashboard_prints_with_no_account(tmp_path):
    spec = json.loads(guardtrain("dashboard", "--dry-run").stdout)
    names = [section["name"] for section in spec["section"]["panelBankConfig"]["sections"]]
    assert names == ["Verdict", "Health", "Guard events", "TE against native", "Sweep comparison"]
    assert "--entity" in refused("dashboard", cwd=tmp_path)


def test_an_incident_replays_in_one_new_process_with_the_same_diagnosis(run):
    result = json.loads(guardtrain("replay", run[0] / "incidents/3", "--json").stdout)
    keys = (
        "step",
        "kind",
        "phase",
        "where",
        "ranks",
        "cause",
        "operation",
        "source",
        "samples",
        "tokens",
        "experiments",
    )
    assert result["same"] and [result["replayed"][key] for key in keys] == [
        events(run[0])[1][key] for key in keys
    ]


def test_a_replay_takes_overrides(run):
    fixed = guardtrain(
        "replay", run[0] / "incidents/3", "model.backend=native", "trainer.precision=fp32", "faults=[]"
    )
    assert "The step passes with these overrides" in fixed.stdout
    assert "same diagnosis" in guardtrain("replay", run[0] / "incidents/6").stdout


def test_a_replay_reads_overrides_as_a_run_does(run, tmp_path):
    bundle = run[0] / "incidents/3"
    fault = "faults=[{target:activation,where:blocks.1.layernorm_mlp,step:3,lasting:true}]"
    assert "same diagnosis" in guardtrain("replay", bundle, fault).stdout
    assert "is not an override" in refused("replay", bundle, fault[:20], cwd=tmp_path)
    assert "which this model lacks" in refused(
        "replay", bundle, "model.n_layers=1", "faults=[]", cwd=tmp_path
    )


def test_a_bundle_runs_no_code_that_it_names(run, tmp_path):
    import shutil

    bundle = shutil.copytree(run[0] / "incidents/3", tmp_path / "bundle")
    manifest = json.loads((bundle / "incident.json").read_text())
    manifest["config"]["callbacks"] = [{"_target_": "os.mkdir", "path": str(tmp_path / "ran")}]
    (bundle / "incident.json").write_text(json.dumps(manifest))
    assert "--trust" in refused("replay", bundle, cwd=tmp_path)
    assert not (tmp_path / "ran").exists()
