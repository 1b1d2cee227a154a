"""SmolLM2-135M against transformers: as downloaded, and as exported from a fine-tuned run.

guardtrain recipe=smollm2_finetune output_dir=runs/smol && guardtrain export runs/smol
python -m benchmarks.smollm2 runs/smol
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import print_table
from guardtrain.reports.run import Run
from guardtrain.trainer.checkpoint_files import list_checkpoints
from guardtrain.trainer.checkpoint_io import read_weights
from guardtrain.trainer.data.readers import builtin_text
from guardtrain.trainer.defaults import stored_config
from guardtrain.trainer.models import weights
from guardtrain.trainer.models.hf import pretrained_weights
from guardtrain.trainer.models.llama import Llama
from guardtrain.trainer.models.te_loading import load_te
from guardtrain.trainer.run import quieten


@torch.no_grad()
def main() -> None:
    quieten()
    load_te("cpu")
    run = Run.load(Path(sys.argv[1]))
    config, export = stored_config(run.config).model, run.folder.path / "export"
    tuned = read_weights(list(list_checkpoints(run.folder.checkpoints).values())[-1])
    tokens = AutoTokenizer.from_pretrained(export)(builtin_text()[:1500], return_tensors="pt").input_ids
    rows: list[list[object]] = []
    for title, folder, source in (
        ("pretrained", config.pretrained, pretrained_weights(str(config.pretrained))),
        ("exported", export, lambda name, shape: tuned[name]),
    ):
        expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits
        for backend in ("native", "te"):
            model = Llama(config.model_copy(update={"backend": backend}))
            weights.fill(model, model.config, source)
            error = (model(tokens) - expected).abs().max() / expected.abs().max()
            rows.append([f"Logits against transformers, {title}, {backend}", f"{error:.1e}"])
    losses = ", ".join(f"{loss:.3f}" for loss in run.series["val/loss"].values)
    print_table(
        ["What", "Measured"],
        [*rows, ["Validation loss while fine-tuning", losses], ["Events", len(run.events)]],
    )


if __name__ == "__main__":
    main()
