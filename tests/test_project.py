"""The wheel, the docs' examples, and the command that is meant for a GPU."""

import dataclasses
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import guardtrain
from benchmarks.harness import compose
from guardtrain.cli.commands import COMMANDS
from guardtrain.models.config import ModelConfig
from guardtrain.training.config import parse
from guardtrain.training.guarding import GUARDS
from tests.support.cli import QUICK

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def test_the_wheel_runs_the_main_job_away_from_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT], check=True
    )
    subprocess.run(
        [sys.executable, "-m", "zipfile", "--extract", *tmp_path.glob("*.whl"), tmp_path / "site"], check=True
    )
    code = "import guardtrain.cli.main as m; assert '/site/' in m.__file__; m.main()"
    command = [sys.executable, "-c", code, "recipe=te_llama", *QUICK, "trainer.max_steps=2"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert len(list(tmp_path.glob("runs/te_llama-*/report.html"))) == 1


@pytest.mark.parametrize(
    "page",
    [
        page for page in PAGES if blocks(page, "python") and page.name != "models.md"
    ],  # see test_own_code_on_ranks
    ids=lambda page: page.name,
)
def test_python_examples_run(page, te, tmp_path, monkeypatch, capsys):
    """They share the names that a reader's own script would have."""
    from tests.support.toy import Batches, Block, Toy, batches

    monkeypatch.chdir(tmp_path)
    data = batches(30)
    data[25][0][0, 0] = float("nan")
    names = {"model": Toy(), "loader": Batches(data), "MyTrustedBlock": Block, "MyModule": Toy}
    if page.name == "loops.md":
        from tests.support.loops import Run, hf_trainer

        names["trainer"] = hf_trainer(Run(steps=2))
    if page.name == "README.md":
        from tests.support import blocks as swap

        names["te_layer"], names["example_input"] = (
            swap.te_layer(te, swap.LLAMA),
            torch.randn(2, 16, swap.WIDTH),
        )
        names["my_block"] = swap.Block(swap.LLAMA | {"layernorm_epsilon": 1e-6, "rotary_base": 500000.0})
    for block in blocks(page, "python"):
        exec(block, names)
    reports = [" ".join(block.split()) for block in blocks(page, "text") if block.startswith("The TE layer")]
    printed = " ".join(capsys.readouterr().out.split())
    assert all(report in printed for report in reports)
    assert reports or list(tmp_path.rglob("events.jsonl"))


def test_the_detector_in_the_docs_is_short_and_gets_the_ladder():
    from tests.support.toy import Toy, fit

    (example,) = [
        block for block in blocks(ROOT / "docs/guards.md", "python") if "guardtrain.Detector" in block
    ]
    definition = example[example.index("class ") : example.index("\n\n\n", example.index("class "))]
    names = {"guardtrain": guardtrain}
    exec(definition, names)
    planted = guardtrain.Fault(
        target="activation_gradient", where="blocks.2", kind="scale", factor=0, step=4, until=4, lasting=True
    )
    (event,) = fit(Toy(), [planted, names["DeadGradient"]()]).events
    assert (event["step"], event["action"], event["where"]) == (4, "skip", "first.weight")
    assert len(definition.splitlines()) < 20


def commands():
    text = "\n".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    return [
        shlex.split(match, comments=True) for match in re.findall(r"(?:^|-m )guardtrain (.+)", text, re.M)
    ]


@pytest.mark.parametrize("arguments", commands(), ids=" ".join)
def test_command_examples_are_valid(arguments):
    if arguments[0] in COMMANDS:
        usage = subprocess.check_output(
            [sys.executable, "-m", "guardtrain", arguments[0], "--help"], text=True
        )
        assert all(flag in usage for flag in arguments if flag.startswith("--"))
        return
    overrides = [argument for argument in arguments if "=" in argument]
    if "-m" in arguments:  # the first job of the sweep
        overrides = [override.replace("range(20)", "0").partition(",")[0] for override in overrides]
    assert parse(compose(*overrides))


def test_links_between_pages_hold():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_yaml_defaults_are_those_of_the_classes():
    guards = yaml.safe_load((ROOT / "conf/guards/default.yaml").read_text())
    for key, kind in (GUARDS | {"probe": lambda: guardtrain.DivergenceProbe("*")}).items():
        written = {name: value for name, value in guards[key].items() if name not in ("enabled", "reference")}
        assert written.items() <= dataclasses.asdict(kind()).items()
    assert yaml.safe_load((ROOT / "conf/config.yaml").read_text())["model"] == ModelConfig().model_dump()


def gpu_command(*arguments, output, **environment):
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu",
        "--device=cpu",
        "--quick",
        f"--output={output}",
        *arguments,
    ]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert output.read_text().splitlines()[:-1] == done.stdout.splitlines()[:-2]
    return done.returncode, output.read_text()


def test_the_gpu_command_runs_on_the_cpu_and_goes_on_past_a_failing_part(tmp_path):
    code, table = gpu_command(output=tmp_path / "gpu.md", PYTEST_ADDOPTS="-k no_such_test")
    assert "not a GPU result" in table and table.count("0 events") == 2 and table.count("MFU") == 2
    assert code == 1 and table.count("FAILED") == 1 and "`tests` | FAILED: it crashed" in table


def test_the_gpu_command_keeps_to_its_time(tmp_path):
    code, table = gpu_command("--minutes=0.002", output=tmp_path / "gpu.md")
    assert code == 1 and table.count("ran out of time") == 7
