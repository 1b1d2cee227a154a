"""Files past a limit are refused, and a disk that stays full leaves a true summary."""

import errno
import gzip
import json
import os
import resource
import subprocess

import pytest
import yaml
from lightning import Callback

from guardtrain import files, limits
from guardtrain.cli.commands import run_command
from guardtrain.errors import InputError
from guardtrain.records.folder import RunFolder
from guardtrain.reports import log_files
from guardtrain.reports.run import Run
from tests.support.cli import COMMAND, QUICK, refused, summary


def nested(line):
    return "a0: &a0 {x: 1}\n" + "".join(line(i) for i in range(1, 12))


YAML = {
    "aliases": nested(lambda i: f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n"),
    "merges": nested(lambda i: f"a{i}: &a{i} {{<<: [{', '.join([f'*a{i - 1}'] * 9)}]}}\n"),
    "long aliases": f"a: &a {'x' * 10**4}\nb: [{'*a,' * 1000}]\n",
    "long names": f"? {'x' * 10**5}\n: {{{', '.join(f'k{i}: 1' for i in range(1000))}}}\n",
    "itself": "a: &a [*a]\n",
    "depth": "a: " + "[" * 10**4,
    "size": "#" * (limits.CONFIG_CHARACTERS + 1),
}


@pytest.mark.parametrize("kind", YAML)
def test_a_stored_config_past_a_limit_is_refused(kind, tmp_path):
    (tmp_path / "events.jsonl").touch()
    (tmp_path / "config.yaml").write_text("format_version: 1\n" + YAML[kind])
    with pytest.raises(InputError, match=r"config\.yaml is past the limit of"):
        run_command(["report", str(tmp_path)])


def test_a_config_with_ordinary_aliases_and_thousands_of_files_is_read():
    text = f"base: &base {{a: 1}}\nother: {{<<: *base, b: 2}}\npaths: [{'corpus/part.txt,' * 2000}]"
    assert limits.load_yaml(text, "config") == yaml.safe_load(text)


@pytest.mark.parametrize(
    "recipe",
    [YAML["aliases"], "a0: x\n" + "".join(f"a{i}: '{f'${{.a{i - 1}}}' * 9}'\n" for i in range(1, 12))],
    ids=["aliases", "interpolations"],
)
def test_a_recipe_that_multiplies_is_refused(recipe, tmp_path):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/mine.yaml").write_text(recipe)
    assert "is past the limit of" in refused("recipe=mine", cwd=tmp_path)


@pytest.mark.parametrize(
    ("start", "repeated", "limit"),
    [
        ("step,loss\n1,", "1", "characters in a line"),
        ("step,loss\n", "1,2\n", "lines"),
        ('step,loss\n1,"', "x" * 99 + "\n", "in a row"),
        ('{"log_history": [\n', "{}," * 30 + "\n", "values in a JSON document"),
        ('{"log_history": \n', "[" + " " * 99 + "\n", "levels of nesting"),
    ],
)
def test_a_log_past_a_limit_is_refused(start, repeated, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LINE_CHARACTERS", 10**5)
    monkeypatch.setattr(limits, "JSON_VALUES", 10**5)
    monkeypatch.setattr(log_files, "_MOST_LINES", 10**4)
    (tmp_path / "log.gz").write_bytes(gzip.compress((start + repeated * (200_000 // len(repeated))).encode()))
    with pytest.raises(InputError, match=limit):
        run_command(["scan", str(tmp_path / "log.gz")])


@pytest.mark.parametrize("name", ["metrics.jsonl", "summary.json"])
def test_a_record_without_an_end_is_refused(name, tmp_path):
    (tmp_path / "events.jsonl").touch()
    with (tmp_path / name).open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(InputError, match="past the limit"):
        run_command(["report", str(tmp_path)])


@pytest.mark.parametrize(
    "arguments",
    [
        "output_dir=s3://bucket/run",
        "hydra.run.dir=s3://bucket/run",
        "-m output_dir=gs://bucket/sweep",
        "checkpoint.resume_from=s3://bucket/run",
        "export run s3://bucket/model",
    ],
)
def test_a_url_is_not_taken_for_a_local_folder(arguments, tmp_path):
    assert "is the URL" in refused(*arguments.split(), cwd=tmp_path)
    assert [path for path in tmp_path.rglob("*") if path.name != "runs"] == []


def test_the_last_summary_is_written_in_place_when_no_new_file_can_be(tmp_path, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = RunFolder(tmp_path)
    folder.write_summary({"status": "running"})
    monkeypatch.setattr(files, "sync", full)
    for summary_now in ({"status": "finished"}, {"status": "crashed", "error": "x" * 5000}):
        folder.write_summary(summary_now)
        assert json.loads(folder.summary.read_text()).items() >= summary_now.items()


class FillsTheDisk(Callback):
    """From step 12 on, no file grows past the size that the metrics then have."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 12:
            size = os.path.getsize(f"{trainer.default_root_dir}/metrics.jsonl")
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_disk_that_stays_full_ends_in_one_error_and_a_true_summary(tmp_path):
    job = (*QUICK, "recipe=native_llama", "trainer.max_steps=30", "checkpoint.every_n_steps=5")
    job += (
        "faults=[{target:activation,where:blocks.0,step:14,until:28,lasting:true}]",
        f"output_dir={tmp_path}",
    )
    filling = "callbacks=[{_target_:tests.safety.test_limits.FillsTheDisk}]"
    done = subprocess.run([*COMMAND, *job, filling], capture_output=True, text=True)
    (error,) = (line for line in done.stderr.splitlines() if line.startswith("error:"))
    assert (
        done.returncode == 1
        and "could not be saved (a write was cut short)" in error
        and "Traceback" not in done.stderr
    )
    assert done.stdout.count("The checkpoint of step") == 1
    stated, shown = summary(tmp_path), Run.load(tmp_path)
    assert (stated["status"], stated["steps"], stated["healthy_checkpoint"]) == (
        "crashed",
        30,
        "step-00000010",
    )
    assert stated["skips"] + stated["rollbacks"] == 15 > len(shown.events)
    assert shown.summary["skips"] == stated["skips"] and shown.last("val/loss") == stated["val_loss"] > 0
