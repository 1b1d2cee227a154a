import math
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from guardtrain.errors import InputError
from guardtrain.records.bundle import read_part, write_part
from guardtrain.records.console import print_event
from guardtrain.records.event import Event
from guardtrain.records.folder import RunFolder


def test_records_are_strict_json_with_a_version(tmp_path):
    folder = RunFolder(tmp_path)
    folder.metrics.append({"step": 0, "loss": math.nan, "more": [math.inf]})
    assert (
        folder.metrics.path.read_text() == '{"format_version": 1, "step": 0, "loss": null, "more": [null]}\n'
    )


def test_a_torn_last_line_is_tolerated_and_mended_but_a_broken_middle_is_not(tmp_path):
    folder = RunFolder(tmp_path)
    folder.events.path.write_text('{"format_version": 1, "step": 0}\n{"format_ver')
    assert len(list(folder.events)) == 1
    folder.continue_from(5)
    folder.events.append({"step": 5})
    assert [record["step"] for record in folder.events] == [0, 5]
    folder.events.path.write_text('{"format_ver\n{"format_version": 1, "step": 0}\n')
    with pytest.raises(InputError, match="line 1"):
        list(folder.events)


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "summary.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade guardtrain"):
        RunFolder(tmp_path).read_summary()


def test_the_console_shows_markup_and_escapes_as_text(capsys):
    print_event(Event(step=1, kind="drift", message="[red]x[/red] \x1b[2J").record())
    assert "[red]x[/red] \ufffd[2J" in capsys.readouterr().out


def test_a_bundle_keeps_the_structure_of_a_batch(tmp_path):
    @dataclass
    class Extra:
        weight: float

    pair = namedtuple("Pair", "x y")(torch.ones(2, 3).T, np.arange(3))
    write_part(tmp_path, 0, {"pair": pair, 7: (Extra(math.inf), ["text", None])})
    back = read_part(tmp_path, 0)
    assert torch.equal(back["pair"].x, pair.x) and np.array_equal(back["pair"].y, pair.y)
    assert (back[7][0].weight, back[7][1]) == (math.inf, ["text", None])
    write_part(tmp_path, 0, [object()])
    with pytest.raises(InputError, match="cannot store without code"):
        read_part(tmp_path, 0)
