"""Parameter groups, Muon and schedules."""

import copy
import math
import os
import signal

import lightning as L
import pytest
import torch
from torch.optim import lr_scheduler

from benchmarks.harness import TINY, compose, run
from guardtrain.errors import InputError
from guardtrain.trainer.config import parse
from guardtrain.trainer.models.config import ModelConfig
from guardtrain.trainer.optimizer import build_optimizer
from guardtrain.trainer.schedule import Schedule
from tests.support.llama import build, gradients
from tests.support.overrides import ONE_CYCLE, PLATEAU, TORCH

JOB = (*TINY, "recipe=native_llama", "data.batch_size=2", "trainer.max_steps=16", "trainer.val_batches=1")


def built(words, **settings):
    config = parse(compose("trainer.max_steps=16", *words.split()))
    model = build(ModelConfig(dim=32, n_layers=2, ffn_dim=48, **settings))
    optimizer = build_optimizer(config.optimizer, model, model.blocks)
    return model, optimizer, Schedule(config.schedule, config.trainer.max_steps, optimizer)


def rates(words, steps=16, key="lr"):
    _, optimizer, schedule = built(f"{words} trainer.max_steps={steps}")
    return [schedule.apply(step) or optimizer.param_groups[0][key] for step in range(steps)]


def groups_by_name(words, **settings):
    model, optimizer, _ = built(words, **settings)
    group_of = {weight: group for group in optimizer.param_groups for weight in group["params"]}
    return {name: group_of[weight] for name, weight in model.named_parameters()}


def test_muon_is_torchs_on_the_blocks_matrices_and_adamw_on_the_rest():
    model, optimizer, _ = built("optimizer=muon")
    twin = copy.deepcopy(model)
    matrices = [weight for weight in twin.blocks.parameters() if weight.ndim == 2]
    gains = {"params": [weight for weight in twin.parameters() if weight.ndim == 1], "weight_decay": 0}
    by_hand = [
        torch.optim.Muon(matrices, 3e-3, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(
            [{"params": [twin.embed.weight, twin.head.out.weight]}, gains],
            3e-3,
            (0.9, 0.95),
            1e-8,
            0.1,
            fused=True,
        ),
    ]
    for _ in range(3):
        for each, optimizers in ((model, [optimizer]), (twin, by_hand)):
            each.zero_grad()
            gradients(each)
            for part in optimizers:
                part.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    assert len(optimizer.state) == len(list(model.parameters()))


def test_groups_by_pattern():
    groups = groups_by_name(
        "optimizer=muon optimizer.lr=0.01 ++optimizer.groups.first={match:blocks.0,lr_scale:0.5,betas:[0.5,0.6]} "
        "++optimizer.groups.mlp={match:['*.mlp'],lr_scale:0.1,weight_decay:0.3} "
        "++optimizer.groups.head={match:head.out,lr:1e-4}",
        tie_embeddings=True,
    )
    found = {name: (round(g["lr"], 9), g["weight_decay"], g.get("betas")) for name, g in groups.items()}
    assert found["blocks.0.attention.qkv.weight"] == (0.005, 0.1, None)
    assert found["blocks.0.attention.norm.weight"] == (0.005, 0, (0.5, 0.6))
    assert found["blocks.0.mlp.down.weight"] == (0.0005, 0.3, None)
    assert found["blocks.1.mlp.norm.weight"] == (0.001, 0.3, (0.9, 0.95))
    assert found["blocks.1.attention.out.weight"] == (0.01, 0.1, None)
    assert found["embed.weight"] == (1e-4, 0.1, (0.9, 0.95))


def test_a_later_rate_keeps_an_earlier_scale():
    words = "++optimizer.groups.a={match:embed,lr_scale:0.5} ++optimizer.groups.b={match:embed,lr:0.1}"
    assert groups_by_name(words)["embed.weight"]["lr"] == 0.05


def test_te_goes_by_the_native_names(te):
    groups = groups_by_name("++optimizer.groups.a={match:'*.gate_up',lr:1}", backend="te")
    assert [name for name, group in groups.items() if group["lr"] == 1] == [
        f"blocks.{index}.layernorm_mlp.fc1_weight" for index in (0, 1)
    ]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("++optimizer.groups.a={match:embedd.weight,lr:1}", "matches no weight. Did you mean embed.weight"),
        ("++optimizer.groups.a={lr:1}", "optimizer.groups.a.match must be set"),
        ("++optimizer.groups.a={match:embed,weight_decya:1}", "Did you mean weight_decay"),
        ("++optimizer.groups.a={match:embed,lr:-1}", "optimizer.groups.a: Invalid learning rate"),
        ("++optimizer.groups=[{match:embed}]", "takes groups by name"),
        ("optimizer._target_=torch.optim.Muon ~optimizer.betas ~optimizer.fused", "Use optimizer=muon"),
        ("schedule=torch", "needs a scheduler"),
        ("++schedule.warmup_fractoin=0", "Did you mean warmup_fraction"),
        ("++schedule._target_=torch.optim.lr_scheduler.ConstantLR", "Add schedule=torch"),
        ("schedule=wsd schedule.decay_fraction=0.95", "add up to over 1"),
        (f"{TORCH}StepLR", "step_size"),
        (f"{ONE_CYCLE} trainer.max_steps=40", "fails at step 17"),
    ],
)
def test_mistakes_are_named(words, complaint):
    with pytest.raises(InputError, match=complaint):
        built(words)


def test_the_shapes():
    words = "optimizer.lr=1 schedule.warmup_fraction=0.2"
    assert rates(f"{words} schedule=constant", 10) == [0.5, *[1] * 9]
    words += " schedule.final_lr_fraction=0.3"
    assert rates(f"{words} schedule=linear", 10) == pytest.approx(
        [0.5, 1, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3]
    )
    assert rates(f"{words} schedule=wsd", 10) == pytest.approx([0.5, *[1] * 7, 0.65, 0.3])
    cosine = [0.65 + 0.35 * math.cos(math.pi * step / 7) for step in range(8)]
    assert rates(words, 10) == pytest.approx([0.5, 1, *cosine])


def halved(step, every):
    return 0.5 ** (step // every)


@pytest.mark.parametrize(
    ("words", "make"),
    [
        (ONE_CYCLE, lambda each: lr_scheduler.OneCycleLR(each, 0.01, 16)),
        (f"{TORCH}ExponentialLR ++schedule.gamma=0.9", lambda each: lr_scheduler.ExponentialLR(each, 0.9)),
        (
            f"{TORCH}LambdaLR ++schedule.lr_lambda={{_target_:{__name__}.halved,_partial_:true,every:3}}",
            lambda each: lr_scheduler.StepLR(each, 3, 0.5),
        ),
        (
            f"{TORCH}SequentialLR ++schedule.milestones=[5] ++schedule.schedulers=["
            "{_target_:torch.optim.lr_scheduler.LinearLR},{_target_:torch.optim.lr_scheduler.PolynomialLR}]",
            lambda each: lr_scheduler.SequentialLR(
                each, [lr_scheduler.LinearLR(each), lr_scheduler.PolynomialLR(each)], [5]
            ),
        ),
    ],
    ids=["one cycle", "exponential", "lambda", "sequential"],
)
def test_a_torch_scheduler_gives_what_it_gives_in_a_plain_loop(words, make):
    optimizer = torch.optim.AdamW([torch.zeros(1)], 3e-3, (0.9, 0.95))
    scheduler, wanted = make(optimizer), []
    for _ in range(16):
        wanted.append(dict(optimizer.param_groups[0]))
        optimizer.step()
        scheduler.step()
    for key in ("lr", "betas"):
        assert rates(words, key=key) == [group[key] for group in wanted]
    warmed = [group["lr"] * min((step + 1) / 4, 1) for step, group in enumerate(wanted)]
    assert rates(f"{words} schedule.warmup_fraction=0.25") == pytest.approx(warmed)


def test_groups_keep_their_share_of_a_rate_that_the_scheduler_sets():
    _, optimizer, schedule = built(
        f"{ONE_CYCLE} optimizer=muon ++optimizer.matrices.lr=0.03 ++optimizer.groups.a={{match:embed,lr:0}} "
        "++optimizer.groups.b={match:head.out,lr_scale:0.5}"
    )
    schedule.apply(5)
    rate = rates(ONE_CYCLE)[5]
    assert [group["lr"] / rate for group in optimizer.param_groups] == pytest.approx([1, 0, 0.5, 10])


class Terminate(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 7:
            os.kill(os.getpid(), signal.SIGTERM)


def test_a_signal_costs_no_validation_that_the_schedule_follows(tmp_path):
    job = (*JOB, *PLATEAU.split(), "++schedule.threshold=0.9", "trainer.val_every_n_steps=4")
    assert (
        run(*job, f"output_dir={tmp_path}", f"callbacks=[{{_target_:{__name__}.Terminate}}]").summary["steps"]
        == 8
    )
    resumed = run(*job, f"output_dir={tmp_path}")
    assert list(resumed.series["train/lr"].values[[7, 8, 12]]) == pytest.approx([3e-3, 2.1e-3, 1.47e-3])


def test_a_lower_rate_as_a_remedy_reaches_muon_once():
    job = (*JOB, "optimizer=muon", "trainer.max_steps=4")
    remedied = run(*job, "optimizer.lr=0.004", "guards=heal", "guards.remedies.start_with=[rate:0.25]")
    assert remedied.summary["weights_sha256"] == run(*job, "optimizer.lr=0.001").summary["weights_sha256"]


def test_a_checkpoint_of_adamw_is_not_resumed_under_muon(tmp_path):
    run(*JOB, f"output_dir={tmp_path}", "trainer.stop_after_step=0")
    with pytest.raises(InputError, match=r"AdamW, not .*Muon"):
        run(*JOB, f"output_dir={tmp_path}", "optimizer=muon")
