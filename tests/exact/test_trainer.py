"""Recovery and a resume are exact in the trainer, with each kind of model, optimizer, schedule and data."""

import pytest

from benchmarks.harness import run
from guardtrain.trainer.data.readers import builtin_text
from tests.exact.drill import drill
from tests.support.overrides import BLOCK, MODULE, ONE_CYCLE, PLATEAU, TORCH, from_transformers

FP8 = "model.backend=te trainer.val_every_n_steps=5 guards.probe.enabled=false model.fp8="
ROWS = {
    "a mix, and a rate that ends at zero": "data.mix={a:{path:a.txt,weight:3},b:{path:b.txt,weight:1}} "
    "schedule=linear schedule.final_lr_fraction=0 ++optimizer.groups.a={match:embed,lr_scale:0}",
    "muon, one cycle": f"optimizer=muon {ONE_CYCLE}",
    "fp8, current scaling": f"{FP8}current",
    "fp8, delayed scaling": f"{FP8}delayed",
    "attention": f"{BLOCK}Attention model.activation_checkpointing=true model.tie_embeddings=true",
    "recurrent, plateau": f"{BLOCK}Recurrent model.n_layers=1 {PLATEAU} trainer.val_every_n_steps=2",
    "fft, restarts": f"{BLOCK}LongConvolution {TORCH}CosineAnnealingWarmRestarts ++schedule.T_0=4 "
    "schedule.warmup_fraction=0.5",
    "experts": f"{BLOCK}Experts model.n_layers=1",
    "a user's TE layer in fp8": f"{BLOCK}te_layer model.n_layers=1 model.backend=te model.fp8=delayed",
    "spectral norm": f"{BLOCK}spectral",
    "one block for all layers, muon": f"{BLOCK}the_same optimizer=muon schedule=constant",
    "shared layers": f"{MODULE}Shared",
    "gpt2, muon": from_transformers("gpt2") + " optimizer=muon",
    "mixtral": from_transformers("mixtral", ",num_key_value_heads:1,intermediate_size:32"),
}
PLACES = {
    "shared layers": ("model.embed", "model.layers.0.1"),
    "gpt2, muon": ("model.transformer.wte", "model.transformer.h.0"),
    "mixtral": ("model.model.embed_tokens", "model.model.layers.0"),
}
"""Where the faults strike a whole model of the user's, whose names are its own."""


@pytest.mark.parametrize("name", ROWS)
def test_recovery_and_a_resume_are_exact(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(builtin_text()[:30_000], encoding="utf-8")
    (tmp_path / "b.txt").write_text("ab" * 4000)
    drill(lambda *overrides: run(*overrides).summary, ROWS[name], tmp_path, *PLACES.get(name, ()))
