"""The wheel, the default config, and the command that is meant for a GPU."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from guardtrain.trainer.config import RunConfig
from guardtrain.trainer.settings import defaults
from scripts import options
from tests.support.cli import QUICK, summary

ROOT = Path(__file__).parents[1]


def built_wheel(folder):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT], check=True
    )
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of a new repository with the working tree's files, so that changes are tested before they are committed."""
    git = [
        "git",
        f"--work-tree={ROOT}",
        f"--git-dir={folder}/.git",
        "-c",
        "user.name=t",
        "-c",
        "user.email=t@t",
    ]
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    subprocess.run(
        [*git, "add", "pyproject.toml", "README.md", "src", "conf", "recipes"], cwd=ROOT, check=True
    )
    subprocess.run([*git, "commit", "--quiet", "--no-gpg-sign", "--message=Package"], check=True)
    return f"git+{folder.as_uri()}"


def installed(package, folder):
    """A new environment with the package, which borrows the dependencies of this one. Returns its site-packages."""
    venv.create(folder)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "_dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        folder / "bin/python",
        "install",
        "--quiet",
        "--ignore-installed",
    ]
    subprocess.run([*pip, "--no-index", "--no-deps", "--no-build-isolation", package], check=True)
    return site


def test_an_installed_package_trains_and_guards_a_script_away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # which also brings real processes in the place of forks
    sites = [
        installed(make(tmp_path / make.__name__), tmp_path / f"{make.__name__}_env")
        for make in (built_wheel, git_url)
    ]
    of_wheel, of_git = (
        {
            path.relative_to(site): path.read_bytes()
            for path in site.rglob("*")
            if path.suffix in (".py", ".pth", ".yaml", ".html")
        }
        for site in sites
    )
    assert of_wheel == of_git

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    monkeypatch.setenv("PATH", str(tmp_path / "built_wheel_env/bin"), prepend=os.pathsep)
    assert run("python", "-c", "import guardtrain; print(guardtrain.__file__)").startswith(str(sites[0]))
    run("python", "-m", "guardtrain", "recipe=te_llama", *QUICK, "trainer.max_steps=2")
    assert len(list(tmp_path.glob("runs/te_llama-*/report.html"))) == 1
    run("guardtrain", "run", "python", shutil.copy(ROOT / "examples/train.py", tmp_path))
    assert summary(tmp_path / "guardtrain_run")["health"] == "recovered"


@pytest.mark.parametrize("path", options.FILES, ids=lambda path: path.name)
def test_the_options_are_written_from_the_classes(path):
    assert path.read_text() == options.FILES[path](), "Run python scripts/options.py."


def test_the_trainers_defaults_stand_only_in_its_yaml():
    sections = [field.annotation for field in RunConfig.model_fields.values()]
    for section in (each for each in sections if getattr(each, "key", None)):
        assert section.model_fields.keys() == defaults()[section.key].keys()
        assert all(field.is_required() for field in section.model_fields.values())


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
    assert "and the probe, te, 2 ranks" in table
    assert code == 1 and table.count("FAILED") == 1 and "`tests` | FAILED: it crashed" in table


def test_the_gpu_command_keeps_to_its_time(tmp_path):
    code, table = gpu_command("--minutes=0.002", output=tmp_path / "gpu.md")
    assert code == 1 and table.count("ran out of time") == 7
