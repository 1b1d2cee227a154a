"""`guardtrain run`, in front of real commands."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness import free_port
from tests.scripts.trial import acted
from tests.support.cli import COMMAND, guardtrain, refused, summary
from tests.support.programs import stand_in

SCRIPT = Path(__file__).with_name("train.py")
BIN = Path(sys.executable).parent


@pytest.fixture
def run(tmp_path):
    return lambda *command, code=0: guardtrain(
        "run", "--output-dir", "records", *command, cwd=tmp_path, code=code
    )


def told(folder):
    return [(event["step"], event["action"], event["where"], event["ranks"]) for event in acted(folder)]


def test_a_script_keeps_its_output_its_traceback_and_its_exit_code(run, tmp_path):
    done = run(sys.executable, SCRIPT, "crashing", code=1)
    assert done.stdout == "finite: True\n" and 'KeyError: "the script\'s own"' in done.stderr
    assert "Guarding Model with AdamW" in done.stderr
    assert told(tmp_path / "records") == [(3, "skip", "layers.1", [0])]
    assert (summary(tmp_path / "records")["status"], summary(tmp_path / "records")["steps"]) == ("crashed", 6)


def test_a_halt_exits_with_3(run, tmp_path, monkeypatch):
    monkeypatch.setenv("BAD_STEPS", str(list(range(3, 2000))))
    done = run("--heal", sys.executable, SCRIPT, "long", code=3)
    assert summary(tmp_path / "records")["health"] == "degraded" and "GuardHalt" in done.stderr
    assert "No remedy" in acted(tmp_path / "records")[-1]["message"]


def test_processes_that_a_script_starts_are_each_guarded(run, tmp_path):
    assert run(sys.executable, SCRIPT, "in_other_processes").stdout == "finite: True\n" * 2
    for folder in (tmp_path / "records", tmp_path / "records/run-2"):
        assert told(folder) == [(3, "skip", "layers.1", [0])] and summary(folder)["status"] == "finished"


def test_trainers_get_their_own_adapters_and_so_retry(run, tmp_path):
    run(sys.executable, SCRIPT, "with_trainers")
    assert told(tmp_path / "records") == [(3, "retry", "model.layers.1", [0])]
    assert told(tmp_path / "records/run-2") == [(3, "retry", "layers.1", [0])]
    assert not list(tmp_path.glob("own/*.json*"))


def test_ranks_are_guarded_through_a_shell_and_a_launcher(run, tmp_path, monkeypatch):
    port = free_port()
    launcher = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    stand_in("srun", 'PYTHONPATH=/elsewhere exec "$@"', tmp_path, monkeypatch)
    run("srun", *launcher, SCRIPT, "ddp")
    assert told(tmp_path / "records") == [(3, "skip", "layers.1", [1])]
    assert summary(tmp_path / "records")["world_size"] == 2 and not (tmp_path / "records/run-2").exists()


def test_a_process_without_torch_is_left_as_it_is(run, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    code = "import sys; print([m for m in sys.modules if m.startswith(('torch', 'guardtrain'))]); sys.exit(7)"
    done = run("env", f"PYTHONPATH={tmp_path}", sys.executable, "-c", code, code=7)
    assert done.stdout == "customised\n[]\n" and "Nothing was guarded" in done.stderr
    assert not (tmp_path / "records").exists()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGUSR1, 5), (signal.SIGTERM, 128 + signal.SIGTERM)])
def test_a_signal_reaches_the_command(number, code, tmp_path):
    waiting = "import signal as s; s.signal(s.SIGUSR1, lambda *_: exit(5)); print(flush=True); s.pause()"
    command = [*COMMAND, "run", sys.executable, "-c", waiting]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        os.kill(process.pid, number)
        assert process.wait(60) == code


def test_a_script_without_its_python_is_refused_with_the_fix(tmp_path):
    assert "guardtrain run python train.py" in refused("run", "train.py", cwd=tmp_path)
