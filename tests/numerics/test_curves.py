"""The spike and regression tests, on made-up curves."""

import json
import random
import statistics

import pytest

from guardtrain.numerics.curves import GRAD_NORM_RISE, SPIKE_WINDOW, Curve, Recent
from tests.support.logs import climbing, healthy


def spikes(values, test=None, **thresholds):
    test, found = test or Recent(SPIKE_WINDOW), []
    for row, value in enumerate(values):
        if test.is_spike(value, **thresholds):
            found.append(row)
        test.append(value)
    return found


def worse(values, test=None, first=0):
    test, found = test or Curve(), []
    for row, value in enumerate(values, first):
        test.add(row, value)
        if test.is_worse:
            found.append(row)
    return found


@pytest.mark.parametrize("noise", [0.0, 0.02, 0.5])
@pytest.mark.parametrize("shift", [0.0, -2.5, -10.0], ids=["positive", "near zero", "negative"])
def test_a_healthy_curve_passes_both_tests(noise, shift):
    values = [value + shift for value in healthy(2000, noise)]
    assert spikes(values) == worse(values) == []


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-6, 0), (1e6, 0), (1, -5)])
def test_a_spike_is_found_at_any_scale_and_hides_no_later_one(scale, shift):
    values = healthy()
    values[200] += 1000
    values[205] += 0.6
    assert spikes([(value + shift) * scale for value in values]) == [200, 205]


def test_a_spike_must_pass_both_yardsticks():
    steady, noisy = [2.0] * 60, [1.9, 2.1] * 30
    assert spikes([*steady, 2.1]) == spikes([*noisy, 3.0]) == []
    assert spikes([*steady, 2.2]) == spikes([*noisy, 5.0]) == [60]
    assert spikes([*steady, 0.1]) == []


def test_a_gradient_norm_may_rise_much_further():
    assert spikes([1.0] * 30 + [12.0, 1.0, 30.0], rise=GRAD_NORM_RISE) == [32]


def test_spikes_are_not_judged_during_the_warmup_or_after_a_reset():
    test = Recent(SPIKE_WINDOW)
    assert spikes([1.0] * 4 + [9.0]) == spikes([1.0] * 4 + [9.0], test, warmup=5) == []
    test.fill([1.0] * 5)
    assert test.is_spike(9.0, warmup=5)
    test.fill()
    assert not test.is_spike(9.0, warmup=5)


def test_the_median_is_that_of_the_window_even_with_equal_values():
    chance, test, values = random.Random(0), Recent(7), []
    for _ in range(200):
        values.append(float(chance.randrange(5)))
        test.append(values[-1])
        assert test.median == statistics.median_high(values[-7:])


@pytest.mark.parametrize("rows", [1, 75, 400, 4000])
def test_a_climb_is_a_regression_however_slow(rows):
    test = Curve()
    found = worse(climbing(healthy(400 + rows), 300, rows), test)
    assert 300 < test.since < found[0] <= 320 + rows / 8
    assert test.best == pytest.approx(2.5, abs=0.03) and not test.is_well


def test_a_short_burst_is_no_regression_and_a_long_one_ends():
    short, long, test = healthy(), healthy(), Curve()
    short[300:310], long[300:340] = [9.0] * 10, [9.0] * 40
    assert worse(short) == []
    assert worse(long, test) == list(range(314, 345)) and test.is_well


def test_a_run_that_diverges_at_once_is_a_regression_but_a_lucky_first_batch_is_not():
    assert worse([1.4, 3.3, 24.0, 26.0] + [8.0] * 20)
    assert worse([1.4] + [2.0] * 40) == []


@pytest.mark.parametrize("cut", [0, 3, 310])
def test_a_test_restored_from_json_goes_on_as_it_would_have(cut):
    values, whole, first, second = climbing(healthy(), 300, 75), *(Curve() for _ in range(3))
    worse(values[:cut], first)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert worse(values[cut:], second, cut) == worse(values, whole) != []
    assert second.state_dict() == whole.state_dict()
