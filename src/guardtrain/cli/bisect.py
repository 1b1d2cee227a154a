"""`guardtrain bisect`: finds the first step at which a module differed from its reference.

The probe runs only every few steps. So the steps between the last probe that agreed and the first that did not
are run again from a checkpoint, with a probe on each.
"""

from contextlib import suppress
from pathlib import Path

from guardtrain.cli import exits, launch
from guardtrain.errors import InputError
from guardtrain.files import new_folder
from guardtrain.records.console import say
from guardtrain.records.folder import RunFolder
from guardtrain.records.journal import Record
from guardtrain.records.secrets import redacted, references_in
from guardtrain.records.settings import changes
from guardtrain.trainer.checkpoint_files import damage, list_checkpoints, read_manifest
from guardtrain.trainer.defaults import stored_config
from guardtrain.trainer.job import Job, prepare
from guardtrain.trainer.trust import distrust, filled_in, refuse_unless_harmless


def bisect_run(path: Path, trust: bool) -> int:
    folder = RunFolder(path)
    if not folder.read_config():
        raise InputError(f"{path} is not a run of the guardtrain trainer: it has no config.yaml.")
    event = next((event for event in folder.events if event["kind"] == "divergence"), None)
    if event is None:
        raise InputError(f"{path} logged no divergence, so there is nothing to bisect.")
    agreed, seen = event["last_agreed_step"], event["step"]
    if seen == 0 or agreed == seen - 1:
        say(f"First divergence: step {seen}, in {event['where']}. It is exact, so nothing was run again.")
        return exits.FINISHED

    stored = folder.config_at(seen - 1)
    earlier = [p for step, p in list_checkpoints(folder.checkpoints).items() if step <= (agreed or 0) + 1]
    own = next((p for p in reversed(earlier) if damage(p) is None), None)
    values = stored_config(stored).model_dump(mode="json")
    values["name"], values["output_dir"] = "bisect", str(path)
    values["wandb"] = {"mode": "disabled", "project": "", "entity": None, "group": None}
    values["checkpoint"] |= {"every_n_steps": None} | ({"resume_from": str(own)} if own else {})
    values["trainer"]["stop_after_step"] = seen
    values["guards"]["probe"] |= {"every_n_steps": 1, "halt": True, "from_step": (agreed or 0) + 1}
    values["guards"]["remedies"]["max_remedies"] = 0  # a remedy would hide what is looked for
    job = _job(values, folder, own is not None, trust)
    rerun, start = RunFolder(new_folder(path / "bisect")), job.config.checkpoint.resume_from
    place = {"output_dir": str(rerun.path)}
    job.config, job.stored = job.config.model_copy(update=place), job.stored | place
    before = (
        "no earlier probe agreed" if agreed is None else f"the last probe that agreed was at step {agreed}"
    )
    say(f"The divergence was seen at step {seen}, and {before}. Running again from {start or 'the start'}.")
    code = launch.run(job, show=False)
    if code not in (exits.FINISHED, exits.HALTED):
        return code
    first = next((event for event in rerun.events if event["kind"] == "divergence"), None)
    if first is None and (changed := changes(redacted(stored), redacted(folder.config_at(seen)))):
        say(
            f"First divergence: step {seen}, where the run resumed with {', '.join(changed.values())}.",
            "bold",
        )
        return exits.FINISHED
    if first is None:
        say(
            f"No divergence up to step {seen} this time. It was transient, or the kernels are not deterministic."
        )
        return exits.CRASHED
    say(f"First divergence: step {first['step']}, in {first['where']}. Records: {rerun.path}", "bold")
    return exits.FINISHED


def _job(values: Record, folder: RunFolder, has_own_start: bool, trust: bool) -> Job:
    """What is trained on ends up in the run's folder. So a stranger's config must not choose any file of ours."""
    records = [folder.read_summary()]
    for checkpoint in list_checkpoints(folder.checkpoints).values():
        with suppress(InputError):
            records.append(read_manifest(checkpoint))
    known = [record["data_sha256"] for record in records if "data_sha256" in record]
    if not trust:
        values["data"]["cache_dir"] = None
        refuse_unless_harmless(values, folder.path)
        start = values["checkpoint"]["resume_from"] or values["model"]["pretrained"]
        files = values["data"]["path"] or values["data"]["val_path"] or values["data"]["mix"]
        if start and not has_own_start:
            raise distrust(folder.path, f"starts from the weights at {start}")
        if files and not known:
            raise distrust(
                folder.path, f"trains on {files}, and has no checksum to show that this was its data"
            )
    job = prepare(filled_in(values, folder.path), references_in(values))
    if known and job.data_sha256 not in known:
        if not trust:
            raise distrust(folder.path, "was trained on other data than its config now gives")
        say(
            "The data matches no checksum that the run has kept, so these steps may not be the same.",
            "yellow",
        )
    return job
