"""The audit: one step is run in ways that must agree, and the first module at which they do not is named.

A check is a function of a `Subject` that returns a `Finding` or None, or raises `CannotTell`. `run.py` lists them:

    agreement.py    the same pass again, recomputed, in another precision, compiled, with plain attention
    gradients.py    weights and terms of the loss that get no gradient
    derivative.py   the gradient against finite differences
    influence.py    later tokens, padding, other documents and other samples
    predictions.py  what enters the loss

They share these tools:

    subject.py   runs a pass on all ranks, and keeps the passes that several checks share
    baseline.py  compares passes, by the probe's measure of rounding noise
    changes.py   the ways in which a pass can differ from the user's
    batches.py   finds texts, padding and documents in a batch
    constants.py records the values that get no gradient, and replays them
    trace.py     what is recorded of a pass
    backup.py    puts the model back after each pass
"""
