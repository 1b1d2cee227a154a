"""Healthy runs of modules that are easy to disturb."""

import json
import math
from collections import UserDict

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn

from guardtrain import DivergenceProbe, DriftGuard, Fault, Recovery, default_guards
from guardtrain.errors import InputError
from guardtrain.reports.run import Run
from tests.support.toy import Batches, Toy, batches, fit, read_lines


class Around(L.LightningModule):
    """A trained layer on top of whatever `features(module, x)` does with `part`."""

    def __init__(self, make_part, features):
        super().__init__()
        torch.manual_seed(0)
        self.part, self.features, self.top = make_part(), features, nn.Linear(8, 1)

    def training_step(self, batch, batch_idx):
        return self.top(self.features(self.part, batch[0])).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def frozen_encoder():
    return (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        .eval()
        .requires_grad_(False)
    )


def with_buffer(buffer):
    module = nn.Identity()
    module.register_buffer("adjacency", buffer)
    return module


CASES = {
    "frozen encoder": (
        frozen_encoder,
        lambda part, x: part(x.view(4, 8, 8), src_key_padding_mask=(torch.arange(8) > 5).expand(4, 8)),
    ),
    "COO buffer": (lambda: with_buffer(torch.eye(32).to_sparse()), lambda part, x: part.adjacency @ x),
    "CSR buffer": (lambda: with_buffer(torch.eye(32).to_sparse_csr()), lambda part, x: part.adjacency @ x),
    "sparse momentum": (
        lambda: nn.Embedding(4, 8, sparse=True),
        lambda part, x: part(x.abs().long().clamp(max=3)),
    ),
    "lazy buffers": (nn.LazyBatchNorm1d, lambda part, x: part(x)),
    "TorchScript": (lambda: torch.jit.script(nn.Linear(8, 8)), lambda part, x: part(x)),
    "vmap": (lambda: nn.Linear(8, 8), lambda part, x: torch.vmap(part)(x)),
    "empty softmax": (nn.Identity, lambda part, x: x + torch.zeros(0, 4, 4).softmax(-1).sum()),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CASES)
def test_the_run_is_untouched(name):
    guarded = fit(
        Around(*CASES[name]), default_guards(DriftGuard(every_n_steps=2), Recovery(snapshot_every_n_steps=3))
    )
    assert guarded.events == []
    assert torch.equal(guarded.module.top.weight, fit(Around(*CASES[name])).module.top.weight)


def test_a_batch_with_a_constructor_of_its_own():
    class Pair(UserDict):
        def __init__(self, x, y):
            super().__init__({0: x, 1: y})

        def to(self, device, **options):
            return self

    planted = Fault(target="activation", where="top", step=2)
    outcome = fit(
        Around(nn.Identity, lambda part, x: x),
        [planted, *default_guards()],
        [Pair(*batch) for batch in batches(12)],
    )
    assert outcome.actions == [(2, "retry")]


def test_a_weight_average_never_takes_in_a_bad_update():
    planted = Fault(
        target="optimizer_state", where="last", state="exp_avg", kind="scale", factor=1e11, step=5
    )
    outcome = fit(Toy(), [planted, WeightAveraging(use_buffers=False), *default_guards()])
    assert outcome.actions == [(5, "rollback")] and outcome.module.last.weight.abs().max() < 10


def test_two_validation_loaders_and_outputs_that_a_module_collects(tmp_path):
    class Collecting(Toy):
        def __init__(self):
            super().__init__()
            self.outputs, self.epochs = [], ()

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.outputs.append(batch_idx)
            super().validation_step(batch, batch_idx)

        def on_validation_epoch_end(self):
            self.epochs += (list(self.outputs),)
            self.outputs.clear()

    module, bad = Collecting(), batches(2)
    bad[1][0][0] = math.nan
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=2,
        num_sanity_val_steps=0,
        logger=False,
        default_root_dir=tmp_path,
        callbacks=default_guards(),
    )
    trainer.fit(module, Batches(batches(2)), [Batches(batches(1)), Batches(bad)])
    assert module.epochs == ([0, 0, 1], [0, 0, 1])
    assert [(event["dataloader"], event["batch"]) for event in read_lines(tmp_path / "events.jsonl")] == [
        (1, 1)
    ] * 2
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["val_loss/dataloader_idx_0"] > 0


def test_the_users_own_files_are_left_alone(tmp_path):
    (tmp_path / "summary.json").write_text('{"mine": 1}')
    with pytest.warns(UserWarning, match="records go to"):
        fit(Toy(), default_guards(), root=tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text()) == {"mine": 1}
    assert Run.load(tmp_path / "guardtrain").steps == 12


def test_a_resume_after_a_halt_keeps_the_record_of_what_was_undone(tmp_path):
    halt = fit(
        Toy(), [Fault(target="weight", where="last", step=6), Recovery(max_rollbacks=0)], root=tmp_path
    ).halt
    resumed = fit(Toy(), default_guards(), root=tmp_path, ckpt_path=halt.event["checkpoint"])
    assert [(event["step"], event["restored_step"]) for event in resumed.events] == [(6, 0)]
    assert Run.load(tmp_path).failure() is None


def test_the_probe_refuses_a_block_that_one_rank_cannot_run_alone():
    with pytest.raises(InputError, match="SyncBatchNorm"):
        fit(nn.SyncBatchNorm.convert_sync_batchnorm(Toy()), [DivergenceProbe("blocks.*")])
