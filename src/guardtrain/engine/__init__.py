"""The step that all guards share. It knows no training framework. Start with `step.py`.

Every step:

    step.py         `Engine.judge`, which leads a step through the files below
    passes.py       remembers the micro-batches, and runs them again exactly
    measurement.py  takes the norms of the tensors that `inventory.py` lists, and shares them among the ranks
    detection.py    asks the detectors, and picks the gravest finding
    recorder.py     writes metrics and events

A step with a finding:

    retries.py      decides whether running it again has cured it
    remedying.py    offers it to the guards that have remedies
    policy.py       chooses among retry, skip, rollback and halt, and keeps the budgets
    rollback.py     takes snapshots and goes back to them: `snapshot.py` in memory, `archive.py` on disk
    bundles.py      saves the step for `replay`
    events.py       words its event
    halt.py         ends the run
    raising.py      gives a NaN loss to a forward pass that raised because of a NaN

Extra passes in a healthy step:

    trials.py       runs a kept batch, on the present weights or on a snapshot's
    aside.py        makes sure that this leaves no trace

What they share:

    loop.py         what an adapter supplies
    watcher.py      the hooks that a guard may override, and what it is given
    findings.py     the values that pass from stage to stage
    state.py        the list of weights, optimizers and buffers; `optimizers.py` finds an optimizer's state
    health.py       what is known to be wrong with the model
"""
