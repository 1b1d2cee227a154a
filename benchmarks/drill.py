"""Plants faults under stock Lightning, its usual remedies and guardtrain, and scores each.

Needs `pip install zclip`. Every contender trains the same Llama on the same batches, with clipping at 1
unless it clips by itself. A fault that lasts strikes on every pass of its steps, as a bad batch does.
"""

import argparse
import contextlib
import io
import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping

import guardtrain
from benchmarks.harness import TINY, job_for, print_table
from guardtrain.numerics.norms import all_sound
from guardtrain.records.folder import RunFolder
from guardtrain.trainer.data.batches import Sequences
from guardtrain.trainer.loader import loaders_for
from guardtrain.trainer.module import LlamaModule
from guardtrain.trainer.run import quieten

STEPS, BIRTH = 200, 70
SURVIVAL = 1.05
"""A run survives if it takes every step, has sound weights, and ends within this factor of a clean run's loss."""

_BAD_BATCH = {"lasting": True, "until": BIRTH}
FAULTS: dict[str, dict[str, Any]] = {
    "NaN activation, once": {"target": "activation", "where": "blocks.1.mlp"},
    "-inf out of a norm, once": {"target": "activation", "where": "blocks.0.attention.norm", "kind": "-inf"},
    "NaN logit, once": {"target": "activation", "where": "head.out"},
    "NaN activation, one batch": {"target": "activation", "where": "blocks.0.mlp.down", **_BAD_BATCH},
    "inf activation, three batches": {
        "target": "activation",
        "where": "blocks.1.attention",
        "kind": "inf",
        "lasting": True,
        "until": BIRTH + 2,
    },
    "NaN activation, 5% of steps": {
        "target": "activation",
        "where": "blocks.0",
        "probability": 0.05,
        "seed": 3,
    },
    "Bit flip in an activation": {
        "target": "activation",
        "where": "blocks.0.mlp.gate_up",
        "kind": "bit_flip",
    },
    "Logits x 100, once": {"target": "activation", "where": "head.out", "kind": "scale", "factor": 100},
    "Batch of noise": {"target": "batch"},
    "NaN in backward, once": {"target": "activation_gradient", "where": "blocks.1.mlp.gate_up"},
    "inf in backward, one batch": {
        "target": "activation_gradient",
        "where": "blocks.0.attention.qkv",
        "kind": "inf",
        **_BAD_BATCH,
    },
    "NaN gradient": {"target": "gradient", "where": "blocks.0.mlp.down"},
    "Gradient x 1e30": {"target": "gradient", "where": "blocks.1.attention.out", "kind": "scale"},
    "Gradient x 1,000": {"target": "gradient", "where": "head.out", "kind": "scale", "factor": 1e3},
    "NaN weight": {"target": "weight", "where": "blocks.0.attention.qkv"},
    "Bit flip in a weight": {"target": "weight", "where": "blocks.1.mlp.down", "kind": "bit_flip"},
    "Rare embedding row x 1e38": {
        "target": "weight",
        "where": "embed",
        "kind": "scale",
        "factor": 1e38,
        "row": ord("Q"),
    },
    "Weight x 1,000": {"target": "weight", "where": "blocks.0.mlp.down", "kind": "scale", "factor": 1e3},
    "Weight x 20": {"target": "weight", "where": "head.out", "kind": "scale", "factor": 20},
    "Weight zeroed": {"target": "weight", "where": "blocks.1.mlp.down", "kind": "scale", "factor": 0},
    "NaN in Adam's momentum": {"target": "optimizer_state", "where": "blocks.0.mlp.gate_up"},
    "Adam's momentum x 1e8": {
        "target": "optimizer_state",
        "where": "head.out",
        "kind": "scale",
        "factor": 1e8,
    },
    "inf in Adam's variance": {
        "target": "optimizer_state",
        "where": "embed",
        "state": "exp_avg_sq",
        "kind": "inf",
    },
    "NaN activation, for ever": {"target": "activation", "where": "blocks.1.mlp", "lasting": True},
}


class Logged(LlamaModule):
    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss)
        return loss


class SkipNonFinite(Callback):
    """The callback that people write by hand, at its best: it drops the gradients and does not zero them."""

    def __init__(self) -> None:
        self.skipped: list[int] = []

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Any) -> None:
        if not all(p.grad.isfinite().all() for p in module.parameters()):
            self.skipped.append(trainer.global_step)
            optimizer.zero_grad(set_to_none=True)


class StopAtOnce(EarlyStopping):
    """`check_finite` looks only at the end of an epoch or a validation. Here it looks after every step."""

    def __init__(self) -> None:
        super().__init__("loss", patience=STEPS, check_finite=True)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._run_early_stopping_check(trainer)


class ZClipping(Callback):
    def __init__(self) -> None:
        from zclip import ZClip

        self.zclip = ZClip()  # its defaults include clipping at 1

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Any) -> None:
        self.zclip.step(module)


CONTENDERS: dict[str, Callable[[], dict[str, Any]]] = {
    "Lightning": dict,
    "detect_anomaly": lambda: {"detect_anomaly": True},
    "EarlyStopping": lambda: {"callbacks": [StopAtOnce()]},
    "skip callback": lambda: {"callbacks": [SkipNonFinite()]},
    "ZClip": lambda: {"callbacks": [ZClipping()], "gradient_clip_val": None},
    "guardtrain": lambda: {"callbacks": guardtrain.default_guards()},
}


@dataclass
class Score:
    loss: float
    """Validation loss, or NaN if the run stopped or its state is not sound."""
    lost: int
    delay: int | None
    named: bool


def play(contender: str, fault: dict[str, Any] | None) -> Score:
    job = job_for(
        *TINY,
        "recipe=native_llama",
        "trainer.strategy=single",
        "trainer.precision=fp32",
        f"trainer.max_steps={STEPS}",
    )
    config, (training, _) = job.config, loaders_for(job)
    options = {"gradient_clip_val": 1.0} | CONTENDERS[contender]()
    own, planted = options.pop("callbacks", []), [guardtrain.Fault(step=BIRTH, **fault)] if fault else []
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = Trainer(
        accelerator="cpu",
        max_steps=STEPS,
        limit_val_batches=0,
        callbacks=[*planted, *own],
        default_root_dir=config.output_dir,
        **quiet,
        **options,
    )
    module, seen, named, lost = Logged(config), None, False, 0
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(record=True):
        try:
            trainer.fit(module, training)
        except guardtrain.GuardHalt:
            pass
        except RuntimeError as error:  # detect_anomaly names the first backward function to give a NaN
            assert "returned nan values" in str(error)
            seen, named = trainer.global_step, fault is not None and fault["target"] == "activation_gradient"
    if contender == "EarlyStopping" and trainer.global_step < STEPS:
        seen = trainer.global_step - 1
    elif contender == "skip callback" and own[0].skipped:
        seen, lost = own[0].skipped[0], len(own[0].skipped)
    elif events := list(RunFolder(Path(config.output_dir)).events):
        first, place = events[0], (fault or {}).get("where")
        seen, found = first["step"], first["where"] or ""
        # It counts as named if the event has the module or parameter itself, or the block around it.
        named = (
            first["cause"] == "batch"
            if place is None
            else bool(found) and (found.startswith(place) or place.startswith(found))
        )
        undone = (e for e in events if e["action"] in ("skip", "rollback") or e["restored_step"] is not None)
        lost = len(
            {
                s
                for e in undone
                for s in range(
                    e["step"] if e["restored_step"] is None else e["restored_step"],
                    min(e["step"] + 1, trainer.global_step),
                )
            }
        )
    _, validation = job.sources[0].tokens(config.data)
    batch = torch.from_numpy(Sequences(validation, config.data.seq_len, 0).take(0, 256))
    with torch.no_grad():
        loss = module(batch[:, :-1], batch[:, 1:]).mean().item()
    is_whole = trainer.global_step == STEPS and all_sound(module.state_dict())
    delay = None if seen is None or not planted else seen - planted[0].struck[0]
    return Score(loss if is_whole else math.nan, lost + STEPS - trainer.global_step, delay, named)


def cell(score: Score, clean: float) -> str:
    outcome = f"{score.loss / clean - 1:+.1%}" if math.isfinite(score.loss) else "dead"
    outcome = outcome if score.loss < SURVIVAL * clean else f"~~{outcome}~~"
    notes = (
        [f"lost {score.lost}"] * bool(score.lost)
        + [f"seen +{score.delay}" if score.delay else "seen"] * (score.delay is not None)
        + ["named"] * score.named
    )
    return ", ".join([outcome, *notes])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    quieten()
    logging.disable(logging.WARNING)
    clean = {name: play(name, None).loss for name in CONTENDERS}
    scores = {title: {name: play(name, fault) for name in CONTENDERS} for title, fault in FAULTS.items()}
    rows: list[list[object]] = [
        [title, *(cell(s, clean[name]) for name, s in row.items())] for title, row in scores.items()
    ]
    totals: dict[str, Callable[[str, Score], bool]] = {
        "Survived": lambda name, score: score.loss < SURVIVAL * clean[name],
        "Detected": lambda name, score: score.delay is not None,
        "Origin named": lambda name, score: score.named,
    }
    for title, holds in totals.items():
        rows.append(
            [
                f"**{title}, of {len(FAULTS)}**",
                *(f"**{sum(holds(n, row[n]) for row in scores.values())}**" for n in CONTENDERS),
            ]
        )
    print_table(["Fault", *CONTENDERS], rows)


if __name__ == "__main__":
    main()
