"""Finds a place for a run's records that is no other run's, live or ended.

A place has an ID in its summary, and the guards' state carries that ID into checkpoints. So a resume finds its
own records again, and any other run gets a subfolder: `run-2`, `run-3` and so on.
"""

import itertools
import time
import uuid
from dataclasses import dataclass

from guardtrain.errors import cause_of
from guardtrain.records import older
from guardtrain.records.destination import Destination


@dataclass(frozen=True)
class Claim:
    destination: Destination
    """It is locked, and holds the run's earlier records if there are any."""
    run_id: str | None
    reason: str | None = None
    """Why it is not the folder that was asked for."""


def claim(home: Destination, run_id: str | None, resumes: bool) -> Claim:
    """`run_id` is the one in the checkpoint that the run `resumes` from."""
    new_id, reason = uuid.uuid4().hex, None
    try:
        if home.glance().holds_foreign_files():
            home, reason = home.inside("guardtrain"), "The log directory has other files with our names"
        older.hide_private_parts(home.folder)
        elsewhere = f"{home.address_of()} holds another run"

        for place in [home, *home.later_runs()] if resumes else ():
            seen = place.glance()
            if seen.is_run() and seen.read_summary().get("run_id") == run_id and place.lock():
                place.fetch_records()
                return Claim(place, run_id, reason if place is home else elsewhere)

        for number in itertools.count(1):
            place = home if number == 1 else home.inside(f"run-{number}")
            if not place.glance().is_used() and place.lock():
                if not place.glance().is_used():  # a short run may have come and gone since the first glance
                    break
                place.unlock()
        return Claim(place, new_id, reason if place is home else elsewhere)
    except Exception as error:  # each of fsspec's back ends has errors of its own
        place = home.inside(f"guardtrain-{time.strftime('%Y%m%d-%H%M%S')}-{new_id[:6]}")
        return Claim(place, new_id, f"The earlier records could not be read ({cause_of(error)})")
