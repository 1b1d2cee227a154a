"""Each incident in a log is listed once, at the log's own step."""

import math
import random
from pathlib import Path

import numpy as np
import pytest

from guardtrain.reports.figures import scan_figures
from guardtrain.reports.log import Log, Stretch
from guardtrain.reports.log_steps import Curve
from guardtrain.reports.scan import scan
from tests.support.logs import climbing, healthy


def scanned(loss, grad_norm=None, validation=None, every=1, part=None):
    def curve(name, values, every):
        return Curve(name, np.arange(len(values)) * every, np.array(values, float))

    norms, parts = (
        [curve(n, values, every)] if values else []
        for n, values in (("grad_norm", grad_norm), ("part", part))
    )
    held_out = [curve("val", validation, len(loss) * every // len(validation))] if validation else []
    return scan(Log(Path("log"), "step", [Stretch([curve("loss", loss, every)], parts, norms, held_out)], []))


def fields(result, *names):
    return [tuple(event.get(name) for name in names) for event in result.events]


def test_a_healthy_log_is_clean_and_a_short_one_is_not_called_so():
    assert scanned(healthy()).verdict().startswith("No spike, regression or NaN in 400 values")
    assert scanned(healthy(), every=5).facts()["spike test"].startswith("from step 100,")
    assert scanned(healthy(20)).verdict().startswith("Too few rows to judge")
    assert "but 1 stretch of NaN" in scanned([3.0, *[math.nan] * 50]).verdict()
    assert "spikes and regressions: grad_norm." in scanned(healthy(), [1.0] * 5).notes()[0]


def test_adjacent_rows_are_one_spike_with_its_peak_and_last_step():
    loss = healthy()
    loss[300:303], loss[305] = [4.0, 7.0, 3.5], 5.0
    assert fields(scanned(loss, every=5), "kind", "step", "last_step", "peak", "peak_step", "action") == [
        ("spike", 1500, 1510, 7.0, 1505, "log"),
        ("spike", 1525, 1525, 5.0, 1525, "log"),
    ]


def test_a_spike_that_hovers_round_the_threshold_is_one():
    loss = healthy(noise=0.03)
    loss[300:305] = [4.0, 2.8, 4.0, 2.8, 4.0]
    assert fields(scanned(loss), "step", "last_step", "came_back") == [(300, 304, True)]


def test_a_small_lasting_jump_is_said_to_stay_and_hides_no_later_spike():
    loss = climbing(healthy(600, 0.005), 300, 1, by=0.3)
    loss[500] = 5.0
    assert fields(scanned(loss), "kind", "step", "came_back") == [("spike", 301, False), ("spike", 500, True)]


@pytest.mark.parametrize("noise", [0.002, 0.02, 0.2])
@pytest.mark.parametrize("rows", [1, 75, 400])
def test_a_climb_is_one_regression(rows, noise):
    (event,) = scanned(climbing(healthy(900, noise), 300, rows)).events
    assert event["kind"] == "regression" and not event["came_back"]
    assert 295 < event["since"] < event["step"] < 400 and event["peak"] > 7.4


def test_a_spike_is_part_of_a_climb_but_not_of_the_level_after_it():
    loss = climbing(healthy(1200), 300, 400)
    loss[600] = loss[1000] = 20.0
    assert fields(scanned(loss), "kind", "last_step") == [("regression", 1199), ("spike", 1000)]


def test_a_loss_that_came_back_can_regress_again():
    loss = healthy(700)
    loss[300:360], loss[600:] = [6.0] * 60, [8.0] * 100
    assert fields(scanned(loss), "kind", "since", "peak", "came_back") == [
        ("regression", 300, 6.0, True),
        ("regression", 600, 8.0, False),
    ]


def test_values_that_are_not_finite_are_merged_and_do_not_blind_the_tests():
    loss = healthy()
    loss[100:103], loss[104], loss[390:] = [math.nan, math.inf, -math.inf], 9.0, [math.nan] * 10
    assert fields(scanned(loss), "kind", "step", "last_step", "came_back") == [
        ("nonfinite", 100, 102, True),
        ("spike", 104, 104, True),
        ("nonfinite", 390, 399, False),
    ]


def test_the_gradient_norm_has_an_event_of_its_own_only_where_the_loss_has_none():
    loss, norms = healthy(), [1.0] * 400
    norms[100], norms[150], norms[200], norms[299], norms[379:] = 10.0, 90.0, math.inf, 90.0, [math.nan] * 21
    loss[300], loss[380:] = 9.0, [math.nan] * 20
    assert fields(scanned(loss, norms), "kind", "step", "column", "also") == [
        ("spike", 150, "grad_norm", None),
        ("nonfinite", 200, "grad_norm", None),
        ("spike", 300, "loss", ["grad_norm"]),
        ("nonfinite", 380, "loss", ["grad_norm"]),
    ]


@pytest.mark.parametrize(
    ("validation", "expected"),
    [
        ([3.0, 2.0, 1.5, 1.4, 1.6, 1.9, 2.3, 2.8], [("regression", 300, 200, False)]),
        ([3.0, 2.0, 1.5, 1.4, 5.0, 1.4, 1.3, 1.3], [("spike", 200, None, True)]),
        ([3.0, 2.0, 1.5, 1.4, 1.41, 1.45, 1.5, 1.52], []),
        ([3.0, 0.5, 0.1, 0.01, 0.01, 0.02, 0.03, 0.03], []),
    ],
)
def test_a_validation_loss_is_judged_against_its_own_best(validation, expected):
    result = scanned(healthy(), validation=validation)
    assert fields(result, "kind", "step", "since", "came_back") == expected
    assert all(event["phase"] == "validation" for event in result.events)


def test_a_noisy_validation_loss_is_no_event_nor_one_that_goes_with_the_loss():
    chance = random.Random(0)
    assert scanned(healthy(), validation=[chance.gauss(2, 0.2) for _ in range(100)]).events == []
    loss = climbing(healthy(), 200, 10)
    assert fields(scanned(loss, validation=loss[::40]), "kind", "also") == [("regression", ["val"])]


def test_a_short_list_keeps_the_regression_among_many_spikes():
    loss = climbing(healthy(2000), 1900, 1)
    loss[200:1800:40] = [9.0] * 40
    assert [event["kind"] for event in scanned(loss).gravest(3)] == ["spike", "spike", "regression"]


def test_the_figure_of_a_long_log_is_thinned_and_keeps_a_peak_beside_an_infinity():
    loss = healthy(30_000)
    loss[20_001], loss[20_002] = 777.0, math.inf
    figure = scan_figures(scanned(loss))["Loss"]
    line, *marks = figure["data"]
    assert len(line["x"]) < 10_000 and line["y"][line["x"].index(20_001)] == 777.0
    assert [(mark["name"], mark["x"]) for mark in marks] == [("spike", [20_001]), ("nonfinite", [20_002])]
    assert figure["layout"]["yaxis"]["type"] == "log"


def test_one_spike_does_not_hide_the_next():
    loss = [3.4 + 3 * math.exp(-row / 6) for row in range(60)]
    loss[38:44], loss[47] = [8.0, 7.1, 6.3, 5.6, 4.9, 4.2], 5.5
    assert fields(scanned(loss), "step", "came_back") == [(38, True), (47, True)]


@pytest.mark.parametrize("seed", range(10))
def test_validation_that_is_noisy_while_the_rate_is_high_is_no_event_but_a_late_spike_is(seed):
    chance = random.Random(seed)
    validation = [(2 - i / 200) * (1 + abs(chance.gauss(0, 0.2 * math.exp(-i / 40)))) for i in range(200)]
    assert scanned(healthy(), validation=validation).events == []
    validation[170] = 3.0
    assert fields(scanned(healthy(), validation=validation), "kind", "step") == [("spike", 340)]


def test_an_overfit_that_wavers_is_one_event_and_hides_no_spike_in_training():
    loss = healthy()
    validation = [1 + 2 * 0.8**i for i in range(25)] + [1.1, 1.3, 1.05, 1.3, 1.35, 1.05, 1.4] + [1.5, 1.6] * 4
    loss[380] = 9.0
    assert fields(scanned(loss, validation=validation), "kind", "column", "came_back") == [
        ("regression", "val", False),
        ("spike", "loss", True),
    ]


@pytest.mark.parametrize(
    ("loss", "step"),
    [
        (healthy(100) + [0.0] * 5, 100),
        (healthy(3) + [0.0] * 9, 3),
        (healthy(100) + [0.6931] * 30, 100),
        ([0.6931] * 8, 0),
        ([10.8249 + i % 3 / 1e4 for i in range(50)], 0),
        ([round(0.8**i, 4) for i in range(100)], None),
        ([round(2 + 0.9**i, 2) for i in range(100)], None),
        (healthy(100) + [0.0] * 10 + healthy(130)[100:], None),
        (healthy(100) + [0.0] * 30 + healthy(130)[100:], 100),
    ],
    ids=[
        "dies",
        "dies early",
        "freezes",
        "constant",
        "nearly so",
        "solved",
        "rounded",
        "masked batches",
        "for long",
    ],
)
def test_a_loss_that_dies_or_never_moves(loss, step):
    assert fields(scanned(loss), "kind", "step") == ([] if step is None else [("stuck", step)])


def test_a_dead_loss_and_its_gradient_norm_are_one_event():
    result = scanned(healthy(100) + [0.0] * 50, [1.0] * 100 + [math.nan] * 50)
    assert fields(result, "kind", "step", "also") == [("nonfinite", 100, ["loss"])]


def test_the_loss_of_a_policy_gradient_is_neither_stuck_at_zero_nor_worse_than_its_lowest():
    chance = random.Random(0)
    assert scanned([0.0] * 100, healthy(100)).events == []
    assert scanned([-0.3] + [chance.gauss(0, 0.01) for _ in range(100)]).events == []


def test_a_part_of_the_loss_is_named_with_the_total_and_counts_alone_only_if_it_is_large_or_nan():
    loss, part = healthy(), [0.01 + i / 2000 + i % 2 / 200 for i in range(400)]
    assert scanned(loss, part=part).events == []
    loss[100], part[100], part[200], part[300] = 9.0, 6.0, 6.0, math.nan
    assert fields(scanned(loss, part=part), "step", "column", "also") == [
        (100, "loss", ["part"]),
        (200, "part", None),
        (300, "part", None),
    ]


@pytest.mark.parametrize(("shift", "expected"), [(0, [(305, 1)]), (2, [])], ids=["resumed", "another run"])
def test_a_resumed_loss_needs_no_warm_up_and_any_other_is_judged_alone(shift, expected):
    first, second = np.array(healthy(350)), np.array(healthy(400)[300:]) + shift
    second[5] = 20.0
    parts = [Curve("loss", np.arange(350), first), Curve("loss", np.arange(300, 400), second)]
    log = Log(Path("log"), "step", [Stretch([each], restart=i) for i, each in enumerate(parts)], [])
    assert fields(scan(log), "step", "restart") == expected
