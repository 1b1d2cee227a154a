"""Remedies: changes to a run that cure a fault which retries, skips and rollbacks cannot.

Start with `guard.py`, which has the public `Remedies` guard. The other files answer one question each.

What can be changed?
    remedy.py       the base class
    modules.py      run a module uncompiled, without FP8, in fp32 or on its reference
    updates.py      lower the learning rate, or leave out the updates of rows that blow up
    catalogue.py    the list of all remedies

Which remedy does this run need?
    trials.py       the reruns that both of the next two need
    search.py       tries remedies for modules on the step that failed
    instability.py  decides whether the learning rate is to blame, and since when
    history.py      the losses, gradient norms and attention logits that it decides from
    runaway.py      samples those attention logits

What has been changed?
    active.py       the remedies that are in force
    wording.py      how the user can make them permanent
"""
