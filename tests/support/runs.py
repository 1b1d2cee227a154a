"""Trains a `Training` of the healthy suite's kind in a plain loop, for tests that make it sick."""

import math

import torch

import guardtrain
from tests.healthy.registry import Run


def train(build, steps, *own, seed=0):
    """Under the default guards, with `own` in the place of theirs. No guard may have failed quietly."""
    result = Run("", "", "", steps, math.inf, build).train(guardtrain.default_guards(*own), seed=seed)
    assert "watch_failures" not in result.summary
    return result


def train_unguarded(build, steps, seed=0):
    return Run("", "", "", steps, math.inf, build).train(seed=seed)


def of_kind(result, kind):
    return [event for event in result.events if event["kind"] == kind]


def actions(result):
    return [(event["step"], event["action"]) for event in result.events if event["action"] != "log"]


def at(step, action):
    """A `before_step` that calls `action` once, without gradients."""
    return torch.no_grad()(lambda now: now == step and action())
