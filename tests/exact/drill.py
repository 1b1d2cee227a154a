"""The proof of exact recovery in the trainer, on any number of ranks."""

import torch.distributed as dist

from benchmarks.harness import TINY
from tests.support.cli import events

JOB = (*TINY, "recipe=native_llama", "data.batch_size=2", "trainer.max_steps=10", "trainer.val_batches=1")
JOB += ("guards.recovery.snapshot_every_n_steps=2", "guards.diagnosis.bundle_budget_gb=0")


def drill(train, words, root, early="embed", late="blocks.0"):
    """A run with faults, which is stopped and resumed, must end as one without guards that leaves out its lost updates.

    `train` takes overrides and returns the summary. The faults strike the modules `early` and `late`.
    """
    last = dist.get_world_size() - 1 if dist.is_initialized() else 0
    planted = [
        (0, "retry", last, f"target:activation,where:{early},kind:inf"),
        (1, "retry", 0, f"target:gradient,where:{late}"),
        (2, "skip", last, f"target:activation,where:{late},lasting:true"),
        (3, "skip", 0, f"target:activation_gradient,where:{late},kind:inf,lasting:true"),
        (4, "retry", last, f"target:activation,where:{early},kind:inf"),
        (8, "rollback", last, f"target:weight,where:{late}"),
    ]
    faults = ",".join(f"{{{what},step:{step},until:{step},rank:{rank}}}" for step, _, rank, what in planted)
    job = (*JOB, *words.split())
    faulty = (*job, f"faults=[{faults}]", f"output_dir={root}/faulty")
    train(*faulty, "trainer.stop_after_step=5")
    resumed, found = train(*faulty), events(root / "faulty")
    assert [(e["step"], e["action"], e["ranks"]) for e in found] == [(s, a, [r]) for s, a, r, _ in planted], (
        found
    )
    assert resumed["resumed_from_step"] == 6

    gone = [2, 3, *range(found[-1]["restored_step"], 9)]
    oracle = f"callbacks=[{{_target_:tests.support.toy.LeaveOut,steps:{gone}}}]"
    plain = train(*job, "guards=off", "model.check=false", oracle, f"output_dir={root}/oracle")
    assert resumed["weights_sha256"] == plain["weights_sha256"]
