"""Healthy training runs that are hard for a detector.

    from tests.healthy import RUNS

    twin = RUNS["rare_domain"].train()
    guarded = RUNS["rare_domain"].train(guardtrain.default_guards())

A run is tuned only so that it learns without guards. Never change one to make the guards pass.
"""

from tests.healthy import (
    data_orders,
    generative,
    losses,
    reinforcement,
    side_effects,
    supervised,
    weight_changes,
)
from tests.healthy.registry import RUNS, Result, Run

FAMILIES = (supervised, generative, reinforcement, data_orders, losses, weight_changes, side_effects)

__all__ = ["FAMILIES", "RUNS", "Result", "Run"]
