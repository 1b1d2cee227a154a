import csv
import json

from guardtrain.reports.comparison import compare
from tests.support.cli import QUICK, guardtrain, refused, summary
from tests.support.wandb_file import WandbFile


def test_a_sweep_over_recipes_and_device_counts_goes_on_after_a_halt(tmp_path):
    # One job has the second rank and the probe that are needed to halt: TE blocks on 2 devices.
    (tmp_path / "drill.py").write_text(
        "import guardtrain\n"
        "def on_the_second_rank():\n"
        "    import os, lightning\n"
        "    if os.environ['WORLD_SIZE'] == '1': return lightning.Callback()\n"
        "    return guardtrain.Fault(target='activation', where='blocks.0', kind='scale',"
        " factor=2, step=2, rank=1, lasting=True)\n"
    )
    done = guardtrain(
        "-m",
        "recipe=te_llama,native_llama",
        "trainer.devices=2,1",
        *QUICK,
        "wandb.mode=offline",
        "trainer.max_steps=12",
        "trainer.precision=fp32",
        "guards.probe.halt=true",
        "callbacks=[{_target_:drill.on_the_second_rank}]",
        "hydra.sweep.dir=sweep",
        cwd=tmp_path,
        code=3,
    )
    sweep = tmp_path / "sweep"
    jobs = [summary(sweep / str(number)) for number in range(4)]
    assert [(job["backend"], job["world_size"], job["status"]) for job in jobs] == [
        ("te", 2, "halted"),
        ("te", 1, "finished"),
        ("native", 2, "finished"),
        ("native", 1, "finished"),
    ]
    runs = [WandbFile(sweep / str(number)).of("run")[0] for number in range(4)]
    assert len({run.run_id for run in runs}) == 4 and {run.run_group for run in runs} == {"sweep"}
    assert runs[1].display_name == " ".join(runs[1].tags) == "recipe=te_llama trainer.devices=1"
    failure = (
        "1 of 4 runs halted on divergence in blocks.0 (phase forward, cause implementation) at step 2: run 0."
    )
    assert failure in done.stdout and failure in (sweep / "comparison.html").read_text()
    assert (sweep / "0/report.html").exists()

    guardtrain("compare", "sweep", "--json", "out.json", "--csv", "out.csv", cwd=tmp_path)
    result = json.loads((tmp_path / "out.json").read_text())
    assert result["settings"] == ["name", "model.backend", "trainer.devices", "guards.probe.every_n_steps"]
    assert [pair["setting"] for pair in result["partings"]] == ["recipe"] * 2 + ["trainer.devices"] * 2
    assert [row["first_divergence_step"] for row in result["runs"]] == [2, None, None, None]
    assert not any(parting["calibrated"] for parting in result["partings"]) and "uncalibrated" in done.stdout
    with (tmp_path / "out.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == [job["status"] for job in jobs]


def test_invalid_and_crashed_jobs_are_recorded(tmp_path):
    (tmp_path / "crash.py").write_text("import os\ndef now(): os._exit(9)\n")
    arguments = (
        "recipe=native_llama",
        *QUICK,
        "model.n_heads=3,2",
        "callbacks=[{_target_:crash.now}]",
        "output_dir=sweep",
    )
    done = guardtrain("-m", *arguments, cwd=tmp_path, code=2)
    assert [summary(tmp_path / "sweep" / job)["status"] for job in "01"] == ["invalid", "crashed"]
    assert "Rank 0 failed with exit code 9" in done.stderr
    assert [group.name for group in compare([tmp_path / "sweep"]).groups] == [
        "model.n_heads=3",
        "model.n_heads=2",
    ]


def test_a_sweep_folder_resumes_its_own_jobs_and_no_others(tmp_path):
    job = ("-m", "recipe=native_llama", *QUICK, "hydra.sweep.dir=sweep")
    for steps in (2, 3):
        guardtrain(*job, f"trainer.max_steps={steps}", cwd=tmp_path)
    assert summary(tmp_path / "sweep/0")["resumed_from_step"] == 2
    complaint = refused(*job, "trainer.max_steps=5", "seed=4,5", cwd=tmp_path)
    assert "holds another job: this one has seed=4 (was 0)." in complaint
    assert summary(tmp_path / "sweep/0")["steps"] == 3 and not (tmp_path / "sweep/1/summary.json").exists()
