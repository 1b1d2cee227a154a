"""The report and the comparison, in a real browser with no network."""

import csv
import itertools
import math
import re
import shutil

import numpy as np
import pytest
from lightning.pytorch.loggers import WandbLogger

from guardtrain import Fault, Recovery, Remedies, default_guards
from guardtrain.records.event import Event
from guardtrain.records.folder import RunFolder
from guardtrain.records.story import COLOURS
from guardtrain.reports.comparison import compare
from guardtrain.reports.figures import DIVERGENCE, thin
from guardtrain.reports.pages import write_comparison, write_report
from guardtrain.reports.run import Run, Series
from tests.support.toy import Toy, fit
from tests.support.wandb_file import WandbFile

MARKUP = '</script><img src=x onerror="document.title=`owned`"><a href="https://example.com">link</a>'


@pytest.fixture(scope="module")
def visit():
    from playwright.sync_api import sync_playwright

    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    with sync_playwright() as playwright:
        if not shutil.which("chromium"):
            pytest.skip("needs chromium on PATH")
        context = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=quiet
        ).new_context(offline=True)
        context.set_default_timeout(
            180_000
        )  # on a busy machine, the usual 30 s can pass before a page has loaded

        def open_page(path):
            page, problems = context.new_page(), []
            page.on("console", lambda message: message.type == "error" and problems.append(message.text))
            page.on("pageerror", lambda error: problems.append(error))
            page.on(
                "request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or problems.append(r.url)
            )
            page.goto(path.as_uri())
            page.wait_for_function(
                "[...document.querySelectorAll('[id^=figure]')].every(f => f.querySelector('.main-svg'))"
            )
            assert problems == []
            return page

        yield open_page


def write_run(path, losses, config=None, events=(), name="run"):
    folder = RunFolder(path)
    folder.continue_from(0)
    folder.write_config(config or {})
    for step, loss in enumerate(losses):
        folder.metrics.append(
            {
                "step": step,
                "train/loss": loss,
                "grad_norm/total": 1.0,
                f"grad_norm/{name}": 0.5,
                f"divergence/{name}": 1.5,
            }
        )
    for event in events:
        folder.events.append(event.record())
    folder.write_summary({"name": name, "status": "halted" if events else "finished", "steps": len(losses)})
    return path


@pytest.mark.browser
def test_a_library_users_halted_run(visit, tmp_path):
    planted = [Fault(target="batch", step=2), Fault(target="weight", where="last", step=6, lasting=True)]
    fit(
        Toy(), [*planted, *default_guards(Recovery(max_rollbacks=1, snapshot_every_n_steps=4))], root=tmp_path
    )
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"format_version": 1, "step": 8, "train/lo')
    page = visit(write_report(Run.load(tmp_path)))
    assert re.fullmatch(r"degraded \w+ halted after 7 steps, with 1 skip, 1 rollback.", page.inner_text("h1"))
    assert "Step 6: NaN in last.weight, row 0 (optimizer)." in page.inner_text(".verdict dl")
    assert page.locator("article h2").all_inner_texts() == [
        "Step 2: skipped",
        "Step 6: rolled back",
        "Step 7: halted",
    ]
    assert "guardtrain.replay(" in page.locator("article code").first.inner_text()
    assert page.evaluate("document.getElementById('figure-0').layout.shapes.map(s => [s.x0, s.x1])") == [
        [4, 6],
        [0, 7],
    ]
    assert page.locator(".heatmaplayer image").count() == 1


@pytest.mark.browser
@pytest.mark.parametrize("highest", [3.0, 12.0, 25.0, 1e6])
def test_the_labels_of_a_log_axis_do_not_overlap(highest, visit, tmp_path):
    folder = RunFolder(write_run(tmp_path, [1.0] * 30))
    folder.metrics.append({"step": 30, "grad_norm/total": highest})
    labels = visit(write_report(Run.load(tmp_path))).locator("#figure-1 .ytick text").all()
    boxes = sorted((label.bounding_box() for label in labels), key=lambda box: box["y"])
    assert len(boxes) > 1 and all(a["y"] + a["height"] <= b["y"] for a, b in itertools.pairwise(boxes))


@pytest.mark.browser
def test_a_healed_run_shows_its_remedy_and_how_to_keep_it(visit, tmp_path):
    planted = Fault(target="optimizer_state", where="first.weight", row=2, step=3, lasting=True)
    fit(Toy(), [planted, *default_guards(Remedies(start_with=["rate:0.5"]))], root=tmp_path)
    page = visit(write_report(Run.load(tmp_path)))
    assert "with 1 rollback, 2 remedies" in page.inner_text("h1")
    asked, found = page.locator("article.remedy").all_inner_texts()
    assert asked.startswith("From the start, the learning rate is 0.5 times")
    assert "a row of first.weight" in found and "start_with=['rate:0.5', 'rows:first.weight']" in found
    assert page.locator("article h2").last.inner_text().endswith("remedied")
    assert "remedied" in page.locator("#figure-0 svg text").all_text_contents()
    assert "factor on the learning rate" in page.inner_text("main")
    assert "rate:0.5 rows:first.weight" in visit(
        write_comparison(compare([tmp_path]), tmp_path / "comparison.html")
    ).inner_text("table")


@pytest.mark.browser
def test_markup_stays_text_on_both_pages(visit, tmp_path):
    halt = Event(
        step=1, kind="nonfinite", where=MARKUP, action="halt", message=MARKUP, details={"replay": MARKUP}
    )
    for seed in (0, 1):
        write_run(
            tmp_path / f"<b>{seed}", [1.0, math.nan], {"name": MARKUP * seed, "seed": seed}, [halt], MARKUP
        )
    for path in (
        write_report(Run.load(tmp_path / "<b>0")),
        write_comparison(compare([tmp_path]), tmp_path / "comparison.html"),
    ):
        page = visit(path)
        assert MARKUP in page.inner_text("main") and page.title() != "owned"
        assert page.locator("main img, main b, main svg a, main a[href*='example']").count() == 0
        assert any(MARKUP in text for text in page.locator("svg text").all_text_contents())
    page.click("table a")
    assert page.url.endswith("/report.html")


@pytest.mark.browser
def test_the_report_shows_what_harms_without_a_nan_and_the_documents(visit, tmp_path):
    documents = [
        {"file": MARKUP, "line": 8812, "row": None, "excerpt": MARKUP},
        {"file": "b.parquet", "line": None, "row": 1, "excerpt": "two\nlines"},
    ]
    events = [
        Event(step=1, kind="spike", cause="batch", details={"documents": documents}),
        *(Event(step=2, kind="nonfinite", action="skip") for _ in range(250)),
        Event(step=3, kind="setup", details={"topic": "first loss"}),
        Event(step=4, kind="regression", details={"since": 2}),
    ]
    page = visit(write_report(Run.load(write_run(tmp_path, [1.0] * 5, events=events))))
    cards = ["Step 1: spike", "Step 2: skipped", "Step 3: setup", "Step 4: regression"]
    assert page.locator("article h2").all_inner_texts() == cards
    assert "regressions began at step 2 setup findings first loss" in " ".join(
        page.inner_text("#facts").split()
    )
    assert page.locator("figcaption").all_inner_texts() == [f"{MARKUP}, line 8,812", "b.parquet, row 1"]
    assert page.locator("blockquote").all_inner_texts() == [MARKUP, "two\nlines"]
    assert page.locator("main img, main a").count() == 0


@pytest.mark.browser
def test_the_page_of_a_sweep_plots_the_loss_against_a_swept_number(visit, tmp_path):
    for number, (kind, rate, seed) in enumerate(itertools.product(("a", MARKUP), (0.001, 0.1), (0, 1))):
        halt = [Event(step=1, kind="blowup", action="halt")] * (number == 7)
        write_run(
            tmp_path / str(number), [2 + rate + seed] * 3, {"kind": kind, MARKUP: rate, "seed": seed}, halt
        )
    page = visit(write_comparison(compare([tmp_path]), tmp_path / "comparison.html"))
    plot = page.evaluate("(({data, layout}) => ({data, layout}))(document.getElementById('figure-0'))")
    means = [trace for trace in plot["data"] if "error_y" in trace]
    assert plot["layout"]["xaxis"]["type"] == "log"
    assert [trace["y"] for trace in means] == [pytest.approx([2.501, 2.6]), pytest.approx([2.501, 2.1])]
    assert means[1]["error_y"]["array"] == [pytest.approx(0.5**0.5), None]
    assert {MARKUP, f"kind={MARKUP}", f"1 halted with kind={MARKUP}"} <= set(
        page.locator("#figure-0 svg text").all_text_contents()
    )
    assert {"Changing only kind", f"Changing only {MARKUP}"} <= set(page.locator("h2").all_inner_texts())
    assert page.locator("main img, main svg a, main a[href*='example']").count() == 0


def test_a_formula_stays_text_in_the_csv(tmp_path):
    for index, name in enumerate(["=1+1", "@SUM(A1)"]):
        write_run(tmp_path / str(index), [1.0], {"name": name, "offset": -index})
    compare([tmp_path]).write_csv(tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        assert [(row["name"], row["offset"]) for row in csv.DictReader(file)] == [
            ("'=1+1", "0"),
            ("'@SUM(A1)", "-1"),
        ]


def test_thinning_keeps_every_spike_and_every_gap():
    values = np.random.default_rng(0).normal(2, 0.01, 1_000_000)
    spikes = np.arange(137, len(values), 9973)
    values[spikes], values[spikes + 1] = 9.0, math.nan
    kept = thin(Series(np.arange(len(values)), values), 4000)
    assert len(kept.steps) < 10_000 and np.isin([*spikes, *(spikes + 1)], kept.steps).all()


@pytest.mark.parametrize(("seeds", "shift", "parts"), [(4, 0.3, True), (4, 0.0, False), (1, 0.3, True)])
def test_curves_part_against_the_spread_between_seeds(tmp_path, seeds, shift, parts):
    noise = np.random.default_rng(0)
    for backend in ("native", "te"):
        for seed in range(seeds):
            losses = 3 + noise.normal(0, 0.05, 200) + shift * (np.arange(200) >= 120) * (backend == "te")
            write_run(tmp_path / f"{backend}{seed}", losses.tolist(), {"backend": backend, "seed": seed})
    (parting,) = compare([tmp_path]).curve_partings
    assert parting.calibrated == (seeds > 1) and ("uncalibrated" in parting.verdict()) == (seeds == 1)
    assert 118 <= parting.step <= 126 if parts else parting.step is None


@pytest.mark.parametrize(("steps", "verdict"), [(10, "too few to judge"), (30, "part at step 3,")])
def test_a_curve_parts_where_it_turns_to_nan(tmp_path, steps, verdict):
    write_run(tmp_path / "a", [3.0] * steps, {"guards": {"enabled": True}})
    write_run(tmp_path / "b", [3.0] * 3 + [np.nan] * (steps - 3), {"guards": {"enabled": False}})
    assert verdict in compare([tmp_path]).curve_partings[0].verdict()


def test_failures_are_grouped_by_their_diagnosis(tmp_path):
    for seed in range(12):
        halt = Event(
            step=seed, kind="blowup", phase="optimizer", where="embed.weight", cause="state", action="halt"
        )
        write_run(tmp_path / str(seed), [1.0] * 12, {"seed": seed}, [halt] if seed in (2, 10) else [])
    assert [each.sentence for each in compare([tmp_path]).troubles] == [
        "2 of 12 runs halted on blowup in embed.weight (phase optimizer, cause state) at steps 2 to 10: seeds 2, 10."
    ]


def test_a_library_users_wandb_run_loses_no_row_after_a_rollback(tmp_path):
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    planted = [Fault(target="weight", where="last", step=step) for step in (3, 8)]
    fit(Toy(), [*planted, *default_guards()], logger=logger, log_every_n_steps=1)
    logger.experiment.finish()
    file = WandbFile(tmp_path)
    assert [row["trainer/global_step"] for row in file.history if "train/loss" in row] == list(range(12))
    assert [row["step"] for row in file.table()] == [3, 8] and len(
        file.of("alert")
    ) == 1  # the second is too soon
    assert file.summary["status"] == "finished"


def test_a_wandb_failure_never_stops_training(tmp_path):
    class Quiet(Toy):
        def log(self, *args, **kwargs):
            """So that only the guards use the logger."""

    logger = WandbLogger(save_dir=tmp_path, offline=True)
    logger.experiment.finish()  # every later call on this run raises
    outcome = fit(
        Quiet(),
        [Fault(target="batch", step=2), *default_guards()],
        logger=logger,
        enable_autolog_hparams=False,
    )
    assert (outcome.actions, outcome.trainer.global_step) == ([(2, "skip")], 12)


@pytest.mark.browser
def test_both_pages_lead_with_the_verdict_and_a_colour_means_one_thing(visit, tmp_path):
    cause = {"topic": "runaway logits", "step": 6, "text": "Logits have grown", "advice": "Lower the rate."}
    for number, (backend, rate) in enumerate(itertools.product(("native", "te"), (0.003, 0.3))):
        folder = RunFolder(
            write_run(tmp_path / str(number), [3 + rate] * 60, {"backend": backend, "lr": rate})
        )
        folder.metrics.append({"step": 59, "train/lr": rate, "drift/attention_logit": 1e4 * rate})
        doubt = {"health": "suspect", "ailments": [cause["text"]], "first_cause": cause}
        folder.write_summary(folder.read_summary() | (doubt if rate > 0.1 else {"health": "healthy"}))
    amber = "rgb(180, 83, 9)"

    page = visit(write_report(Run.load(tmp_path / "1")))
    assert page.inner_text("section").split("\n")[::2][:3] == [
        "suspect run finished 60 steps.",
        "Logits have grown.",
        "Lower the rate.",
    ]
    assert page.locator("h1 .word").evaluate("e => getComputedStyle(e).backgroundColor") == amber
    assert "Learning rate" in page.locator("h2").all_inner_texts() and "lr: 0.3" in page.text_content("pre")
    assert "smoothed" in page.locator("#figure-0 svg text").all_text_contents()

    page = visit(write_comparison(compare([tmp_path]), tmp_path / "comparison.html"))
    assert page.inner_text("h1") == "2 of 4 runs ended suspect (runaway logits): runs 1, 3."
    assert page.locator("td .word").all_inner_texts() == ["healthy", "suspect"] * 2
    assert {"Largest attention logit", DIVERGENCE} <= set(page.locator("h2").all_inner_texts())
    traces = page.evaluate("[...document.querySelectorAll('[id^=figure]')].flatMap(f => f.data)")
    meanings = {
        (t["name"].split()[0], t["line"]["color"]) for t in traces if t.get("name", "").startswith("backend")
    }
    assert len(meanings) == len({colour for _, colour in meanings} - {*COLOURS.values()}) == 2
