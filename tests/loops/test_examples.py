import math
import runpy
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers

import guardtrain
from examples import hf_finetune, nanogpt
from guardtrain.trainer.data.readers import builtin_text
from tests.support.cli import events, summary
from tests.support.toy import read_lines

TEXT = builtin_text()[:20_000]


def run_script(module, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
    runpy.run_path(module.__file__, run_name="__main__")


@pytest.fixture(scope="module")
def text_file(folder):
    (folder / "input.txt").write_text(TEXT)
    return folder / "input.txt"


@contextmanager
def unguarded(model, optimizer, loss_fn, output_dir):
    """What the script's loop did before it had guards."""

    def forward_backward(*batches):
        optimizer.zero_grad()
        for batch in batches:
            (loss_fn(batch) / len(batches)).backward()
        return SimpleNamespace(ok=True, loss=0.0)

    yield SimpleNamespace(forward_backward=forward_backward)


@pytest.mark.parametrize(("norm", "named"), [("h.1.ln_1", "h.1"), ("h.2.ln_2", "h.2"), ("ln_f", "ln_f")])
def test_nanogpt_survives_a_transient_minus_infinity_from_a_layer_norm(
    norm, named, text_file, tmp_path, monkeypatch
):
    calls, start = iter(range(1000)), guardtrain.GuardedLoop

    def fail_once(module, args, output):
        if next(calls) == 9:
            output[3, 17, 5] = -math.inf

    def start_with_a_fault(model, *arguments):
        model.get_submodule(norm).register_forward_hook(fail_once)
        return start(model, *arguments)

    monkeypatch.setattr(guardtrain, "GuardedLoop", start_with_a_fault, raising=False)
    run_script(nanogpt, text_file, "--steps=8", f"--output-dir={tmp_path}", monkeypatch=monkeypatch)
    (event,) = events(tmp_path)
    found = [event[key] for key in ("step", "action", "cause", "phase", "where", "micro_batch", "samples")]
    assert found == [4, "retry", "transient", "forward", named, 1, [3]]

    monkeypatch.setattr(guardtrain, "GuardedLoop", unguarded)
    clean, saved = nanogpt.train(TEXT, 8, tmp_path).state_dict(), torch.load(tmp_path / "model.pt")
    assert all(torch.equal(saved[name], clean[name]) for name in clean)


def test_nanogpt_has_three_lines_for_the_guards():
    lines = Path(nanogpt.__file__).read_text().partition("import argparse")[2].splitlines()
    assert sum("guardtrain" in line or "loop." in line for line in lines) == 3


@pytest.fixture(scope="module")
def pretrained(folder):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=300,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_dropout=0.1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train_from_iterator([TEXT], vocab_size=300, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pairs._tokenizer)
    tokenizer.save_pretrained(folder / "model")
    return folder / "model"


def test_the_fine_tune_runs_and_resumes(pretrained, text_file, tmp_path, monkeypatch):
    for steps in (10, 12):
        options = f"--model={pretrained}", f"--steps={steps}", f"--output-dir={tmp_path}"
        run_script(hf_finetune, text_file, *options, monkeypatch=monkeypatch)
    rows = read_lines(tmp_path / "metrics.jsonl")
    assert [row["step"] for row in rows if "train/loss" in row] == list(range(12))
    assert [row["step"] for row in rows if "val/loss" in row] == [10, 12]
    assert (summary(tmp_path)["status"], events(tmp_path)) == ("finished", [])


def test_after_a_retry_the_fine_tune_has_the_clean_weights_and_logs_the_clean_loss(pretrained, tmp_path):
    clean, faulty = (
        hf_finetune.make_trainer(pretrained, TEXT, 5, tmp_path / name) for name in ("clean", "faulty")
    )
    planted = guardtrain.Fault(target="activation", where="model.layers.1.mlp", step=2)
    transformers.set_seed(0)
    expected = clean.train().training_loss
    transformers.set_seed(0)
    guardtrain.guard_hf_trainer(faulty, [planted, *guardtrain.default_guards()])
    assert faulty.train().training_loss == pytest.approx(expected, rel=1e-6)
    assert [(event["action"], event["where"]) for event in events(tmp_path / "faulty")] == [
        ("retry", "model.layers.1")
    ]
    assert all(map(torch.equal, clean.model.parameters(), faulty.model.parameters()))
    rows = read_lines(tmp_path / "faulty/metrics.jsonl")[:5]
    assert sum(row["train/loss"] for row in rows) / 5 == pytest.approx(expected, rel=1e-6)
