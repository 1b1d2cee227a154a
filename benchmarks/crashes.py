"""Kills a run with SIGKILL at 20 random moments, every other one inside a save, and resumes it each time.

A difference at any resume would carry through to the final weights.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import TINY, print_table

KILLS = 20
JOB = [
    sys.executable,
    "-m",
    "guardtrain",
    "recipe=te_llama",
    *TINY,
    "trainer.accelerator=cpu",
    "wandb.mode=disabled",
]
JOB += [
    "trainer.max_steps=400",
    "checkpoint.every_n_steps=5",
    "model.dropout=0.1",
    "guards.probe.every_n_steps=50",
]
JOB += ["faults=[{target:activation,where:blocks.1,probability:0.02,lasting:true}]"]


def steps_logged(folder: Path) -> int:
    return (
        (folder / "metrics.jsonl").read_text().count("train/loss")
        if (folder / "metrics.jsonl").exists()
        else 0
    )


def finish(folder: Path) -> dict[str, object]:
    subprocess.run([*JOB, f"output_dir={folder}"], check=True, stdout=subprocess.DEVNULL)
    summary = json.loads((folder / "summary.json").read_text())
    return {key: summary[key] for key in ("weights_sha256", "val_loss", "skips")} | {
        "rows": steps_logged(folder)
    }


def main() -> None:
    chance, folder, in_saves = random.Random(0), Path(tempfile.mkdtemp()), 0

    def is_saving() -> bool:
        return any(folder.glob("checkpoints/.step-*.partial"))

    for kill in range(KILLS):
        target = steps_logged(folder) + chance.randint(1, 15)
        launcher = subprocess.Popen(
            [*JOB, f"output_dir={folder}"], stdout=subprocess.DEVNULL, start_new_session=True
        )
        while steps_logged(folder) < target or (kill % 2 and not is_saving()):
            assert launcher.poll() is None, "the run ended before it was killed"
            time.sleep(0.003)
        time.sleep(chance.uniform(0, 0.01 if kill % 2 else 0.05))
        os.killpg(launcher.pid, signal.SIGKILL)
        launcher.wait()
        in_saves += is_saving()
    resumed, whole = finish(folder), finish(Path(tempfile.mkdtemp()))
    print_table(
        ["Kills", "Inside a save", "Same weights, loss and records"], [[KILLS, in_saves, resumed == whole]]
    )
    sys.exit(resumed != whole)


if __name__ == "__main__":
    main()
