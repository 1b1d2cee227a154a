"""What snapshots share, and when they are written."""

import threading

import pytest
import torch
from torch import nn

from guardtrain import Fault, GuardedLoop, Recovery, Remedies, default_guards
from guardtrain.numerics.norms import checksums


def train(model, folder, guards, steps, after_step=lambda step: None):
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    with GuardedLoop(model, optimizer, lambda x: model(x).square().mean(), folder, guards=guards) as loop:
        for step in range(steps):
            if loop.forward_backward(torch.randn(4, 256)).ok:
                optimizer.step()
            after_step(step)


@pytest.fixture
def model():
    frozen = (nn.Linear(256, 256).requires_grad_(False) for _ in range(2))
    return nn.Sequential(*frozen, nn.Linear(256, 1))


@pytest.mark.parametrize(("moves", "copies"), [(False, 2), (True, 3)])
def test_a_frozen_weight_is_kept_once_unless_it_moves_and_a_rollback_has_it_right(
    model, tmp_path, moves, copies
):
    recovery, seen, held = Recovery(snapshot_every_n_steps=3), {}, []

    def after_step(step):
        seen[step] = model[1].weight.clone()
        held.append(recovery.bytes_held())
        model[1].weight.data.add_(1e-4 * moves)  # as a teacher is updated, unseen by autograd

    train(
        model,
        tmp_path,
        default_guards(recovery, Fault(target="weight", where="2.weight", step=7)),
        8,
        after_step,
    )
    assert torch.equal(seen[7], seen[6]) and torch.equal(seen[6], seen[5]) != moves
    assert held[-1] / model[0].weight.nbytes == pytest.approx(copies, abs=0.05)


def test_training_goes_on_while_a_snapshot_is_written(model, tmp_path, monkeypatch):
    may_write, save, files = threading.Event(), torch.save, []

    def slow_save(*args):
        assert not files or may_write.wait(60)  # the first one is written before training
        save(*args)

    def after_step(step):
        if step == 8:
            may_write.set()
        files.append(len(list(tmp_path.glob("*/5.*.pt"))))

    monkeypatch.setattr(torch, "save", slow_save)
    train(model, tmp_path, default_guards(Remedies(reach=5)), 11, after_step)
    assert files[:8] == [0] * 8 and files[-1] == 1


def test_a_checksum_tells_any_change_and_refuses_what_it_cannot_read():
    large, order = torch.randn(3, 2**20), torch.arange(4)
    nudged = large.clone()
    nudged[2, -1] = nudged[2, -1].nextafter(torch.tensor(9.0))
    different = [large, nudged, large.roll(2, 0), -large, order, order.flip(0), order.view(2, 2)]
    assert len({*checksums(different)} - {None}) == 7 and checksums([large]) == checksums([large.clone()])
    assert checksums([large.T, large[0, 1:3], torch.ones(3), torch.ones(0), large.to_sparse()]) == [None] * 5
