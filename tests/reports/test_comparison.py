"""Which groups are compared, and what is said of them. The run folders are made up, from real configs."""

import functools
import itertools
import json
import math
import shutil
from pathlib import Path

import pytest
import rich
import yaml
from omegaconf import OmegaConf
from rich.console import Console

from benchmarks import harness
from guardtrain.cli.commands import run_command
from guardtrain.records.folder import RunFolder
from guardtrain.reports.comparison import compare
from guardtrain.reports.origin import Origin, key_of

GROUPS = {"recipe": "te_llama", "optimizer": "adamw", "guards": "default"}
compose = functools.cache(lambda *choices: harness.compose(*choices, "output_dir=."))


def made_up(path, overrides, loss=2.0, derived=None, is_recorded=True, **summary):
    """The folder that `guardtrain OVERRIDES` could have left."""
    given = {key_of(word): word.partition("=")[2] for word in overrides.split()}
    choices = {group: given.get(group, option) for group, option in GROUPS.items()}
    config = OmegaConf.create(compose(*(f"{group}={option}" for group, option in choices.items())))
    config.name = choices["recipe"]
    config.merge_with_dotlist([f"{key}={value}" for key, value in given.items() if key not in GROUPS])
    config.merge_with_dotlist([f"{key}={value}" for key, value in (derived or {}).items()])
    folder = RunFolder(path)
    folder.continue_from(0)
    folder.write_config(OmegaConf.to_container(config))
    if is_recorded:
        Origin(choices, list(given), list(derived or {})).write(path)
    if loss is not None:
        for step in range(30):
            folder.metrics.append({"step": step, "train/loss": loss})
        folder.metrics.append({"step": 30, "phase": "validation", "val/loss": loss})
    folder.write_summary(
        {"name": config.name, "status": "finished", "steps": 30, "health": "healthy"} | summary
    )


def sweep(path, *swept, **options):
    axes = [
        [f"{key}={value}" for value in values.split(",")] for key, values in (s.split("=") for s in swept)
    ]
    for number, words in enumerate(itertools.product(*axes)):
        made_up(path / str(number), " ".join(words), **options)


def pairs(path):
    return [(p.setting, p.baseline, p.other) for p in compare([path]).curve_partings]


def output_of_compare(path, capsys):
    assert run_command(["compare", str(path), "--json", str(path / "out.json")]) == 0
    return " ".join(capsys.readouterr().out.split()), json.loads((path / "out.json").read_text())


def test_the_rates_effect_is_not_put_down_to_the_backend(tmp_path):
    for number, (backend, rate) in enumerate(itertools.product(("native", "te"), (0.01, 0.001))):
        made_up(tmp_path / str(number), f"model.backend={backend} optimizer.lr={rate}", 2 + 100 * rate)
    found = [(p.setting, p.baseline, p.step, p.loss_change) for p in compare([tmp_path]).curve_partings]
    assert found == [
        ("model.backend", "model.backend=native optimizer.lr=0.01", None, 0),
        ("model.backend", "model.backend=native optimizer.lr=0.001", None, 0),
        ("optimizer.lr", "model.backend=native optimizer.lr=0.001", 0, pytest.approx(0.9)),
        ("optimizer.lr", "model.backend=te optimizer.lr=0.001", 0, pytest.approx(0.9)),
    ]


@pytest.mark.parametrize(
    ("choice", "options"),
    [
        ("optimizer=adamw,row_momentum", 2),
        ("guards=default,heal,off", 3),
        ("recipe=te_llama,native_llama,te_llama_high_lr", 3),
    ],
)
def test_a_config_group_is_one_setting(choice, options, tmp_path):
    sweep(tmp_path, choice, "optimizer.lr=0.001,0.01")
    group, found = key_of(choice), pairs(tmp_path)
    assert compare([tmp_path]).design.swept == [group, "optimizer.lr"]
    assert [setting for setting, *_ in found] == [group] * 2 * math.comb(options, 2) + [
        "optimizer.lr"
    ] * options
    assert all(len(set(baseline.split()) ^ set(other.split())) == 2 for _, baseline, other in found)


def test_an_older_sweep_has_its_groups_inferred(tmp_path):
    swept = ["recipe=te_llama,native_llama", "optimizer=adamw,row_momentum"]
    sweep(tmp_path, *swept, is_recorded=False)
    (tmp_path / "multirun.yaml").write_text(yaml.safe_dump({"hydra": {"overrides": {"task": swept}}}))
    assert sorted(setting for setting, *_ in pairs(tmp_path)) == ["optimizer"] * 2 + ["recipe"] * 2


def test_an_unset_target_is_no_choice(tmp_path):
    settings = {"model.block._target_": None, "optimizer._target_": "torch.optim.AdamW"}
    assert Origin.inferred(tmp_path, settings).choices == {"optimizer": "AdamW"}


def test_somebody_elses_origin_file_is_left_alone(tmp_path):
    (tmp_path / "origin.json").write_text('{"x": 0}')
    made_up(tmp_path, "seed=1")
    assert (tmp_path / "origin.json").read_text() == '{"x": 0}' and len(compare([tmp_path]).groups) == 1


def test_a_key_that_an_older_release_lacked_is_no_difference(tmp_path, capsys):
    old = shutil.copytree(Path(__file__).parents[1] / "release/format_1/run", tmp_path / "old")
    new = RunFolder(shutil.copytree(old, tmp_path / "new"))
    config = new.read_config()
    assert "check_memory" not in config["trainer"]
    config["trainer"]["check_memory"], config["optimizer"]["lr"] = True, 0.5
    new.write_config(config)
    assert [pair["setting"] for pair in output_of_compare(tmp_path, capsys)[1]["partings"]] == [
        "optimizer.lr"
    ]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_separate_runs_are_paired_by_their_settings_and_not_their_names(is_recorded, tmp_path):
    made_up(tmp_path / "a", "name=a model.backend=native", is_recorded=is_recorded)
    made_up(tmp_path / "b", "name=b optimizer.lr=0.01", is_recorded=is_recorded)
    assert pairs(tmp_path) == [] and "No two groups" in compare([tmp_path]).notes()[-1]
    made_up(tmp_path / "c", "name=c", is_recorded=is_recorded)
    assert [setting for setting, *_ in pairs(tmp_path)] == ["model.backend", "optimizer.lr"]


def test_a_recipe_that_was_edited_between_two_runs_is_a_difference(tmp_path):
    made_up(tmp_path / "a", "optimizer=adamw")
    made_up(tmp_path / "b", "optimizer=row_momentum")
    folder = RunFolder(tmp_path / "b")
    config = folder.read_config()
    config["model"]["dim"] = 64
    folder.write_config(config)
    assert compare([tmp_path]).design.swept == ["optimizer", "model.dim"] and pairs(tmp_path) == []


def test_what_follows_from_a_setting_is_part_of_it(tmp_path):
    for dim in (32, 64):
        made_up(tmp_path / f"dims/{dim}", f"model.dim={dim}", derived={"model.ffn_dim": 3 * dim})
        made_up(tmp_path / f"dicts/{dim}", f"model.te_kwargs={{'a':{dim},'b':{dim}}}")
    assert pairs(tmp_path / "dims") == [("model.dim", "model.dim=32", "model.dim=64")]
    assert pairs(tmp_path / "dicts") == [
        ("model.te_kwargs", "model.te_kwargs={a:32,b:32}", "model.te_kwargs={a:64,b:64}")
    ]


def test_a_hole_in_the_grid_takes_only_its_own_pairs(tmp_path):
    sweep(tmp_path, "model.backend=native,te", "model.n_heads=2,4")
    shutil.rmtree(tmp_path / "3")
    # An invalid job's config is as the user wrote it, with whole numbers where the trainer has floats.
    invalid = "model.backend=te model.n_heads=4 model.rope_base=10000"
    made_up(tmp_path / "3", invalid, None, status="invalid", error="No.")
    assert compare([tmp_path]).settings == ["model.backend", "model.n_heads"]
    assert [setting for setting, *_ in pairs(tmp_path)] == ["model.backend", "model.n_heads"]
    made_up(tmp_path / "4", "model.backend=te model.n_heads=8 model.dim=64")
    assert compare([tmp_path]).notes()[-1].endswith("away: model.backend=te model.dim=64 model.n_heads=8.")


def test_the_mean_over_seeds_never_hides_one_that_failed(tmp_path, capsys):
    endings = [
        (1.0, {}),
        (3.0, {"health": "degraded", "remedies": [{"name": "rate:0.25"}]}),
        (0.1, {"status": "halted", "health": "degraded"}),
        (None, {"status": "crashed", "error": "Rank 0 was killed"}),
        (math.nan, {"health": None}),
    ]
    for seed, (loss, summary) in enumerate(endings):
        made_up(tmp_path / f"high{seed}", f"optimizer.lr=0.1 seed={seed}", loss, **summary)
    for seed, loss in enumerate((2.4, 2.6)):
        made_up(tmp_path / f"low{seed}", f"optimizer.lr=0.001 seed={seed}", loss)
    console, result = output_of_compare(tmp_path, capsys)
    high, low = result["groups"]
    assert (high["mean"], high["std"], high["seeds"]) == (2.0, pytest.approx(2**0.5), 2)
    assert high["outcomes"] == dict.fromkeys(["healthy", "degraded", "halted", "crashed", "non-finite"], 1)
    assert result["best"] == low["name"] and [row["health"] for row in result["runs"]][:2] == [
        "healthy",
        "degraded",
    ]
    (pair,) = result["partings"]
    # Seed by seed, -1.4 and 0.4.
    assert (pair["loss_change"], pair["loss_change_error"]) == pytest.approx((-0.5, 0.9))
    (plot,) = result["plots"]
    assert plot["log"] and [(p["x"], p["mean"]) for p in plot["series"][0]["points"]] == [
        (0.001, 2.5),
        (0.1, 2),
    ]
    assert "2.0 ± 1.4 2 of 5" in console and "rate:0.25" in console and "against optimizer.lr" in console
    # The group, the plot, the pair.
    assert console.count("1 degraded, 1 halted, 1 crashed, 1 non-finite") == 3


def test_groups_with_other_seeds_are_not_paired_seed_by_seed(tmp_path):
    for seed, (backend, loss) in enumerate([("native", 1.0), ("native", 3.0), ("te", 2.4), ("te", 2.6)]):
        made_up(tmp_path / str(seed), f"model.backend={backend} seed={seed}", loss)
    assert compare([tmp_path]).curve_partings[0].loss_change_error == pytest.approx(math.hypot(1, 0.1))


def test_a_repeat_of_one_seed_is_no_spread(tmp_path):
    sweep(tmp_path, "model.backend=native,te", "seed=0,0")
    comparison = compare([tmp_path])
    assert [group.spread for group in comparison.groups] == [None, None]
    assert not comparison.curve_partings[0].calibrated


def test_scattered_points_are_plotted_and_not_paired(tmp_path):
    for number, (rate, decay) in enumerate([(1e-4, 0.2), (0.00100001, 0.1), (0.00100002, 0.3), (1e-2, 0.4)]):
        made_up(tmp_path / str(number), f"optimizer.lr={rate:f}{number} optimizer.weight_decay={decay}")
    comparison = compare([tmp_path])
    assert (
        comparison.curve_partings == [] and len({group.name.split()[0] for group in comparison.groups}) == 4
    )
    assert [(t.setting, t.is_log, t.is_matched, len(t.series)) for t in comparison.trends] == [
        ("optimizer.lr", True, False, 1),
        ("optimizer.weight_decay", False, False, 1),
    ]


def test_along_many_values_only_neighbours_are_compared(tmp_path):
    sweep(tmp_path, "model.n_layers=9,1,5,3,7,2,8,4,6")
    assert sorted(pair[1:] for pair in pairs(tmp_path)) == [
        (f"model.n_layers={n}", f"model.n_layers={n + 1}") for n in range(1, 9)
    ]


def test_a_narrow_terminal_gets_whole_cells(tmp_path, capsys, monkeypatch):
    sweep(tmp_path, "optimizer.weight_decay=0.1234,0.2345", "trainer.accumulate_grad_batches=1,2", loss=1.234)
    monkeypatch.setattr(
        rich, "get_console", lambda: Console(width=70, force_terminal=True, color_system=None)
    )
    console, _ = output_of_compare(tmp_path, capsys)
    assert (
        "3 2 0.2345 healthy" in console
        and "finished 30 1.234 1.234" in console
        and console.count(" run ") == 2
    )


def test_a_users_text_stays_text_on_the_console(tmp_path, capsys):
    sweep(tmp_path, "data.field=a[bold]b,c[/x]", "optimizer.lr=0.1,0.2")
    console, _ = output_of_compare(tmp_path, capsys)
    assert "data.field=a[bold]b" in console and "a[bold]b c[/x]" in console


def test_an_own_block_against_ours_is_a_setting_like_any_other(tmp_path):
    sweep(tmp_path, "model.block._target_=null,my.Block", "optimizer.lr=0.001,0.01")
    assert (
        sorted(setting for setting, *_ in pairs(tmp_path))
        == ["model.block._target_"] * 2 + ["optimizer.lr"] * 2
    )
