"""Runs many scenarios in one launch of real ranks, since starting them is what takes the time."""

import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path


def run_on_ranks(scenarios: str, ranks: int = 2) -> dict[str, str]:
    """`scenarios` is the import path of a dict of functions. Returns "ok" or a traceback for each."""
    scratch = tempfile.mkdtemp()
    command = [sys.executable, "-m", "tests.support.ranks", scenarios, scratch]
    workers = [
        subprocess.Popen(
            command,
            cwd=Path(__file__).parents[2],
            env=os.environ | {"LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)},
        )
        for rank in range(ranks)
    ]
    try:
        codes = [worker.wait(timeout=600) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert codes == [0] * ranks
    results = [json.loads(path.read_text()) for path in sorted(Path(scratch).glob("results-*.json"))]
    return {name: next((r[name] for r in results if r[name] != "ok"), "ok") for name in results[0]}


if __name__ == "__main__":
    from datetime import timedelta

    from guardtrain.cli.startup import load_training_libraries

    load_training_libraries()
    import torch.distributed as dist

    from guardtrain.trainer.run import quieten

    quieten()
    rank, world, folder = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"]), Path(sys.argv[2])
    store = dist.FileStore(str(folder / "store"), world)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timedelta(seconds=40))
    outcomes = {}
    for name, scenario in pkgutil.resolve_name(sys.argv[1]).items():
        try:
            scenario(folder / re.sub(r"\W+", "-", name))  # Hydra would not take a comma in an override
            outcomes[name] = "ok"
        except Exception:
            outcomes[name] = f"rank {rank}: {traceback.format_exc()}"
            print(name, outcomes[name], flush=True)  # the other ranks may now hang, and never report
    (folder / f"results-{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads now and then abort a process that ends in the usual way
