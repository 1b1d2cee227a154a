"""`guardtrain replay`: runs a bundle's step again, and says no more than that shows."""

import warnings
from pathlib import Path

from guardtrain.cli import exits
from guardtrain.loops.replay import why_no_replay
from guardtrain.records.bundle import read_manifest
from guardtrain.records.console import say
from guardtrain.records.journal import encode
from guardtrain.trainer.replay import replay_bundle


def show_replay(bundle: Path, overrides: list[str], trust: bool, as_json: bool) -> int:
    warnings.filterwarnings("ignore", ".*a replay runs one")  # it is said below
    before, after = replay_bundle(bundle, overrides, trust)
    same = after is not None and all(before[key] == after[key] for key in ("kind", "phase", "where", "cause"))
    reason = why_no_replay(read_manifest(bundle))
    is_fixed = bool(overrides and after is None and not reason and replay_bundle(bundle, [], trust)[1])
    if as_json:
        print(encode({"recorded": before, "replayed": after, "same": same, "cured": is_fixed}), end="")
        return exits.FINISHED

    say(f"recorded  step {before['step']}, cause {before['cause']}: {before['message']}")
    if after is not None:
        say(f"replayed  step {after['step']}, cause {after['cause']}: {after['message']}")
        say(
            "Reproduced, with the same diagnosis." if same else "It fails here too, with another diagnosis.",
            "bold",
        )
    elif is_fixed:
        say("replayed  The step passes with these overrides, and fails without them.", "green")
    elif reason:
        say(f"replayed  {reason} To test a fix, resume from a checkpoint before it.", "yellow")
    else:
        nothing = ", even without the overrides, so this says nothing about them" if overrides else ""
        say(
            f"replayed  The fault does not show here{nothing}. It was transient, or needs the run's devices.",
            "yellow",
        )
    return exits.FINISHED
