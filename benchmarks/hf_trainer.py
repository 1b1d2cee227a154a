"""SmolLM2-135M under Hugging Face's Trainer: unguarded, guarded, and guarded with planted NaNs.

python -m benchmarks.hf_trainer shakespeare.txt
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import guardtrain
from benchmarks.harness import print_table
from examples.hf_finetune import make_trainer
from guardtrain.records.folder import RunFolder

STEPS = 6
FAULTS: dict[str, dict[str, Any]] = {
    "None": {},
    "NaN in an activation, once": {"target": "activation", "where": "model.layers.17.mlp", "step": 2},
    "NaN in a weight": {"target": "weight", "where": "model.layers.9.self_attn.q_proj", "step": 3},
}


def fine_tune(name: str, text: str, guards: list[Any] | None) -> tuple[list[torch.Tensor], float, list[Any]]:
    """The weights, the validation loss and the events."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(name, text, STEPS, Path(folder))
        trainer.args.save_strategy = transformers.trainer_utils.SaveStrategy.NO
        for callback in (transformers.PrinterCallback, transformers.ProgressCallback):
            trainer.remove_callback(callback)
        if guards is not None:
            guardtrain.guard_hf_trainer(trainer, guards)
        trainer.train()
        weights = [weight.detach() for weight in trainer.model.parameters()]
        return weights, trainer.evaluate()["eval_loss"], list(RunFolder(folder).events)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8")[:100_000]
    clean, loss, _ = fine_tune(options.model, text, None)
    rows: list[list[object]] = [["None, and no guards", "", f"{loss:.4f}", ""]]
    for title, fault in FAULTS.items():
        recovery = guardtrain.Recovery(snapshot_every_n_steps=2)
        guards = [*([guardtrain.Fault(**fault)] if fault else []), *guardtrain.default_guards(recovery)]
        weights, loss, events = fine_tune(options.model, text, guards)
        told = "; ".join(
            f"{event['action']} at step {event['step']}, in `{event['where']}`" for event in events
        )
        is_same = all(map(torch.equal, weights, clean))
        rows.append([title, told or "none", f"{loss:.4f}", "yes" if is_same else "no"])
    print_table(["Fault", "Events", "Validation loss", "Weights equal the unguarded run's"], rows)


if __name__ == "__main__":
    main()
