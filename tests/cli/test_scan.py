"""`guardtrain scan`, as a user runs it."""

import json
import math
import subprocess
import sys

import pytest

from guardtrain.cli.commands import run_command
from guardtrain.errors import InputError
from guardtrain.records.event import Event
from guardtrain.reports.log import read_log
from guardtrain.reports.scan import scan
from tests.support.logs import healthy, write_csv

MARKUP = "</script><img src=x>[bold]"


@pytest.fixture
def log(tmp_path):
    loss = healthy()
    loss[200], loss[300] = 9.0, math.inf
    return write_csv(
        tmp_path / "log.csv", ["t", MARKUP], [(10 * row, value) for row, value in enumerate(loss)]
    )


def test_it_lists_events_and_writes_them_and_the_page_without_torch(log, tmp_path):
    events, page = tmp_path / "new/events.json", tmp_path / "scan.html"
    code = "import sys; sys.modules['torch'] = None; from guardtrain.cli.main import main; main()"
    flags = ["--loss", MARKUP, "--step", "t", "--json", events, "--html", page]
    shown = subprocess.check_output([sys.executable, "-c", code, "scan", log, *flags], text=True)
    assert shown.startswith(f"step 2000  spike       {MARKUP} is 9, against a usual 2.5")

    spike, nonfinite = json.loads(events.read_text(), parse_constant=pytest.fail)
    assert (spike["step"], spike["column"], nonfinite["step"]) == (2000, MARKUP, 3000)
    assert Event(step=0, kind="spike").record().keys() <= spike.keys()
    assert "<img src=x>" not in (html := page.read_text()) and "&lt;img src=x&gt;[bold] is 9" in html


def test_a_clean_log_gives_an_empty_list(tmp_path, capsys):
    log = write_csv(tmp_path / "log.csv", ["step", "loss"], enumerate(healthy()))
    assert run_command(["scan", str(log), "--json", str(tmp_path / "events.json")]) == 0
    assert json.loads((tmp_path / "events.json").read_text()) == []
    assert capsys.readouterr().out.startswith("No spike, regression or NaN")


def test_it_overwrites_neither_the_log_nor_a_folder(log):
    before = log.read_bytes()
    for output, says in ((log, "would overwrite the log"), (log.parent, "plain file")):
        with pytest.raises(InputError, match=says):
            run_command(["scan", str(log), "--loss", MARKUP, "--json", str(output)])
    assert log.read_bytes() == before


def test_a_missing_log_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"nothing\.csv: No such file"):
        run_command(["scan", str(tmp_path / "nothing.csv")])


def test_it_takes_a_jobs_output_from_a_pipe_and_says_which_run_of_an_export_went_wrong(log):
    printed = "".join(f"iter {step}: loss {loss:.4f}\n" for step, loss in enumerate([*healthy(50), math.nan]))
    shown = subprocess.check_output(
        [sys.executable, "-m", "guardtrain", "scan", "-"], input=printed, text=True
    )
    assert shown.startswith("step 50    nonfinite   loss is NaN.")

    rows = [(step, loss, 9.0 if step == 300 else loss) for step, loss in enumerate(healthy())]
    write_csv(log, ["Step", "a - loss", "b - loss"], rows)
    assert scan(read_log(log)).verdict().endswith("1 of 2 runs went wrong: b.")
