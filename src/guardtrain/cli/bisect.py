"""`guardtrain bisect`: finds the first step at which a module differed from its reference.

The probe runs only every few steps. So the steps between the last probe that agreed and the first that did not
are run again from a checkpoint, with a probe on each.
"""

import shutil
from pathlib import Path

from guardtrain.cli import exits, launch
from guardtrain.errors import InputError
from guardtrain.records.console import say
from guardtrain.records.folder import RunFolder
from guardtrain.records.settings import changes
from guardtrain.training.checkpoint_files import damage, list_checkpoints
from guardtrain.training.defaults import stored_config
from guardtrain.training.job import prepare


def bisect_run(path: Path) -> int:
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
    values = stored_config(stored).model_dump(mode="json")
    earlier = [p for step, p in list_checkpoints(folder.checkpoints).items() if step <= (agreed or 0) + 1]
    start = next(
        (str(p) for p in reversed(earlier) if damage(p) is None), values["checkpoint"]["resume_from"]
    )
    rerun = RunFolder(path / "bisect")
    shutil.rmtree(rerun.checkpoints, ignore_errors=True)  # or an earlier bisect would be resumed
    values["output_dir"], values["wandb"]["mode"] = str(rerun.path), "disabled"
    values["checkpoint"] |= {"resume_from": start, "every_n_steps": None}
    values["trainer"]["stop_after_step"] = seen
    values["guards"]["probe"] |= {"every_n_steps": 1, "halt": True, "from_step": (agreed or 0) + 1}
    values["guards"]["remedies"]["max_remedies"] = 0  # a cure would hide what is looked for
    before = (
        "no earlier probe agreed" if agreed is None else f"the last probe that agreed was at step {agreed}"
    )
    say(f"The divergence was seen at step {seen}, and {before}. Running again from {start or 'the start'}.")
    code = launch.run(prepare(values), show=False)
    if code not in (exits.FINISHED, exits.HALTED):
        return code
    first = next((event for event in rerun.events if event["kind"] == "divergence"), None)
    if first is None and (changed := changes(stored, folder.config_at(seen))):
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
