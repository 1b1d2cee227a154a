"""The step that all guards share. It knows no training framework. Start with `step.py`.

Every step:

    step.py         `Engine.before_update` and `Engine.after_update`, the two looks
    state.py        the description of every tensor that a step changes; `optimizers.py` finds an optimizer's
    measurement.py  the norms of those tensors, summed over the ranks
    guard.py        what a guard may implement, and what it is given
    passes.py       remembers the micro-batches, so that a step that has failed can run again
    snapshots.py    owns the saved states: `copies.py` in memory, `disk.py`, and the loop's checkpoints
    outlines.py     takes an optimizer's state apart for those, and puts it together again
    averages.py     finds the averages of the weights that a rollback must put back, or cannot
    recorder.py     writes metrics and events; `health.py` has the open findings and the verdict

A step that has failed:

    findings.py     `Finding` is what a guard saw, and `Incident` what has been learned about it
    incidents.py    examines an incident, has it diagnosed, and acts on it
    detection.py    which norm is out of range, and which tensor is behind it; `origin.py` says where it began
    policy.py       chooses among retry, skip, rollback and halt, and keeps the budgets
    raising.py      gives a NaN loss to a forward pass that raised
    ranks.py        keeps an error on one rank from leaving the others waiting
    events.py       words the event
    halt.py         ends the run

`loop.py` is what an adapter supplies.
"""
