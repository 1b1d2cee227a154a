"""What counts as a rise and as damage, on made-up numbers. `test_regression.py` has runs that reach each rule."""

import pytest

from guardtrain.guards.regression import Growth, Leap, counts, damage_in, ends_on_a_leap, growth, upheaval
from guardtrain.numerics.curves import Curve
from tests.support.logs import climbing, healthy

STILL, JUMP = Growth(1.0), Growth(3.0, "w")


def curve_of(values):
    curve = Curve()
    for step, value in enumerate(values):
        curve.add(step, value)
    return curve


@pytest.mark.parametrize(
    ("leap", "is_damage"),
    [
        (Leap(4, JUMP, STILL, STILL, False), True),
        (Leap(3, JUMP, STILL, STILL, False), False),
        (Leap(16, STILL, JUMP, STILL, True), True),
        (Leap(12, STILL, JUMP, STILL, True), False),
        (Leap(16, STILL, JUMP, JUMP, True), False),
        (Leap(16, STILL, JUMP, STILL, False), False),
        (Leap(16, STILL, STILL, STILL, True), False),
    ],
    ids=[
        "a jump before the leap",
        "that, too briefly",
        "an outlier's update",
        "that, too briefly to tell from new data",
        "weights that go on following new data",
        "still better than untrained",
        "no jump",
    ],
)
def test_which_leaps_are_damage(leap, is_damage):
    assert damage_in(leap) == (JUMP if is_damage else None)


def test_a_weight_that_grows_from_almost_nothing_has_not_jumped():
    before = {"bias": 1e-3, "a": 2.0, "b": 2.0}
    assert growth(before, before | {"bias": 0.5}).factor == 1
    assert growth(before, before | {"bias": 0.5, "b": 6.0}) == Growth(3.0, "b", 2.0, 6.0)


@pytest.mark.parametrize(
    ("change", "named"), [({"a": 1.4}, None), ({"a": 0.0}, "a"), ({"b": 12.0}, "b"), ({"bias": 0.0}, None)]
)
def test_a_collapse_or_an_explosion_counts_unless_the_weight_is_small(change, named):
    before = {"bias": 1e-3, "a": 2.0, "b": 2.0}
    assert upheaval(before, before | change) == named


@pytest.mark.parametrize(
    ("values", "level", "expected"),
    [
        ([4.0] + [2.0] * 30, 2.6, True),
        ([4.0] + [0.01] * 30, 0.5, False),
        ([4.0] + [0.01] * 30, 2.6, True),
        ([0.0] * 30, 2.6, False),
    ],
    ids=["usual", "near zero", "half of the progress", "a policy gradient"],
)
def test_which_rises_count(values, level, expected):
    assert counts(curve_of(values), level) == expected


@pytest.mark.parametrize(
    ("end", "expected"),
    [([], False), ([3.5], False), ([6.0], True), ([6.0, 2.5, 2.5, 6.0], False), ([3.5] * 4, True)],
    ids=["calm", "small", "large", "as a recent one", "small and lasting"],
)
def test_which_last_losses_are_a_leap(end, expected):
    assert ends_on_a_leap(curve_of([*healthy(200), *end])) == expected


@pytest.mark.parametrize("offset", [0, -2.5, -100, 100])
@pytest.mark.parametrize(("rows", "seed"), [(1, 0), (60, 1), (400, 2)])
def test_losing_all_progress_counts_however_slowly_and_whatever_constant_the_loss_has(offset, rows, seed):
    values = [value + offset for value in climbing(healthy(330 + rows, seed=seed), 300, rows, by=4.0)]
    before, after = curve_of(values[:300]), curve_of(values)
    assert before.is_well and after.is_worse and counts(after, after.median)
    assert 300 <= after.since <= 305 + rows / 4
