"""Guards a loop that stays as it is, by standing in front of the torch calls that every loop makes.

interception.py   which calls those are, and who is told of them
follower.py       makes steps of them, and drives the engine
tally.py          the step's loss, and its gradient norms from before clipping
loop.py           the script as the engine's `Loop`, whose rerun is the model's recorded call
discovery.py      finds the models, and the optimizers with their wrappers
attach.py         `attach`: when guarding starts, starts anew and ends

`guardtrain audit` attaches in the same way, and uses `discovery.py` too:

trial.py          audits the first step, and stops the script
tape.py           records how the script computes its loss
first_steps.py    the checks that only a run shows
"""
