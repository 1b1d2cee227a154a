"""What `guards=heal` makes of the incident recipes, and of learning rates that are too high.

python -m benchmarks.remedies incidents
python -m benchmarks.remedies rare-token
pip install zclip && python -m benchmarks.remedies rates tinyshakespeare.txt --plot docs/rates.png
"""

import argparse
import math
import statistics
import subprocess
import tempfile
from collections import deque
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer

from benchmarks.harness import SMALL, print_table, run
from guardtrain.numerics.norms import all_sound
from guardtrain.reports.figures import PALETTE
from guardtrain.reports.run import Run
from guardtrain.trainer.checkpoint_files import list_checkpoints
from guardtrain.trainer.checkpoint_io import read_weights

CLEAN = {
    "incident_compiled_head": "compile.head=false",
    "incident_bf16_cast": "callbacks=[]",
    "incident_rare_token": "optimizer.eps=1e-8",
    "incident_transient_norm": "faults=[]",
}
RATES = (0.003, 0.03, 0.1, 0.3)
OTHERS = {
    "No guards": (),
    "ZClip": ("callbacks=[{_target_:benchmarks.drill.ZClipping}]", "trainer.gradient_clip_val=null"),
    "Six-sigma skip": ("callbacks=[{_target_:benchmarks.remedies.SixSigmaSkip}]",),
}


class SixSigmaSkip(Callback):
    """The rule of `benchmarks.logs.six_sigma`. An optimizer leaves weights without a gradient alone."""

    def __init__(self) -> None:
        self._past: deque[tuple[float, float]] = deque(maxlen=128)

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Any) -> None:
        self._loss = loss.item()

    def on_before_optimizer_step(
        self, trainer: Trainer, module: LightningModule, optimizer: Optimizer
    ) -> None:
        now = self._loss, get_total_norm([weight.grad for weight in module.parameters()]).item()
        if len(self._past) >= 63 and any(
            value - statistics.fmean(past) > 6 * statistics.stdev(past)
            for value, past in zip(now, zip(*self._past, strict=True), strict=True)
        ):
            optimizer.zero_grad()
        self._past.append(now)


def loss_of(result: Run) -> float:
    """NaN unless the run finished."""
    return (result.last("val/loss") or math.nan) if result.status == "finished" else math.nan


def incidents(seeds: range) -> None:
    def row(recipe: str, clean: str) -> list[object]:
        healed = [run(f"recipe={recipe}", f"seed={seed}", "guards=heal") for seed in seeds]
        ours = statistics.fmean(map(loss_of, healed))
        theirs = statistics.fmean(loss_of(run(f"recipe={recipe}", f"seed={seed}", clean)) for seed in seeds)
        names = sorted({f"`{remedy['name']}`" for result in healed for remedy in result.remedies})
        figures = f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.1%}"
        return [f"`{recipe}`", ", ".join(names) or "none", f"`{clean}`", *figures]

    header = ["Recipe", "Remedy", "Its clean run", "Healed", "Clean", "Difference"]
    print_table(header, (row(*pair) for pair in CLEAN.items()))


def rare_token(seeds: range) -> None:
    results = [run("recipe=incident_rare_token", f"seed={seed}", "guards=heal") for seed in seeds]
    last = [read_weights(list(list_checkpoints(each.folder.checkpoints).values())[-1]) for each in results]
    counts = {
        "Run": len(results),
        "Finished, and not degraded": sum(
            each.status == "finished" and not each.failure() for each in results
        ),
        "With sound weights at the end": sum(map(all_sound, last)),
        "With a remedy": sum(bool(each.remedies) for each in results),
    }
    print_table(["What", "Seeds"], counts.items())


def rates(text: Path, seeds: range, overrides: list[str], plot: Path | None) -> None:
    job = (
        "recipe=native_llama",
        *SMALL,
        f"data.path='{text}'",
        "trainer.max_steps=400",
        "trainer.strategy=single",
    )

    def sweep(*more: str) -> list[float]:
        return [loss_of(run(*job, *overrides, *more, f"optimizer.lr={rate}")) for rate in RATES]

    healed = {f"guards=heal, seed {seed}": sweep("guards=heal", f"seed={seed}") for seed in seeds}
    others = {
        f"{name}, seed {seeds[0]}": sweep("guards=off", f"seed={seeds[0]}", *o) for name, o in OTHERS.items()
    }
    best = min(loss for losses in (healed | others).values() for loss in losses if math.isfinite(loss))
    print_table(
        ["Learning rate", *map(str, RATES)],
        [
            [name, *(f"{x:.3f} ({x / best - 1:+.1%})" for x in losses)]
            for name, losses in (healed | others).items()
        ],
    )
    misses = sum(not loss <= 1.1 * best for losses in healed.values() for loss in losses)
    print(f"Healed runs that are more than 10% above the best: {misses} of {len(healed) * len(RATES)}.")
    if plot:
        draw(healed, others, best, plot)


def draw(healed: dict[str, list[float]], others: dict[str, list[float]], best: float, path: Path) -> None:
    """Needs chromium."""
    figure = go.Figure()
    figure.add_hrect(best, 1.1 * best, fillcolor=PALETTE[2], opacity=0.08, line_width=0, layer="below")
    figure.add_annotation(
        text="within 10% of the best", x=0.55, xref="paper", y=1.1 * best, yanchor="top", showarrow=False
    )
    for index, (name, losses) in enumerate(others.items()):
        line = {"color": PALETTE[[7, 1, 0][index]], "dash": ["solid", "solid", "dot"][index]}
        figure.add_scatter(x=RATES, y=losses, name=name, line=line)
    for index, (name, losses) in enumerate(healed.items()):
        line = {"color": PALETTE[2], "width": 3, "dash": "dash" if index else "solid"}
        figure.add_scatter(x=RATES, y=losses, name=name, line=line)
    figure.update_layout(template="simple_white", width=760, height=480, margin={"t": 20, "r": 10, "b": 50})
    figure.update_xaxes(type="log", title="Learning rate", tickvals=RATES)
    figure.update_yaxes(title="Validation loss after 400 steps")
    with tempfile.TemporaryDirectory() as scratch:
        figure.write_html(page := Path(scratch, "plot.html"), config={"displayModeBar": False})
        options = ["--headless", "--no-sandbox", "--hide-scrollbars", "--window-size=780,500"]
        subprocess.run(
            ["chromium", *options, f"--screenshot={path.resolve()}", page.as_uri()],
            check=True,
            capture_output=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--first-seed", type=int, default=0)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("incidents")
    parts.add_parser("rare-token")
    sweep = parts.add_parser("rates")
    sweep.add_argument("text", type=Path)
    sweep.add_argument("overrides", nargs="*", help="for the trainer, as model.dim=128")
    sweep.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    first = arguments.first_seed
    if arguments.part == "incidents":
        incidents(range(first, first + 3))
    elif arguments.part == "rare-token":
        rare_token(range(first, first + 20))
    else:
        rates(arguments.text, range(first, first + 2), arguments.overrides, arguments.plot)


if __name__ == "__main__":
    main()
