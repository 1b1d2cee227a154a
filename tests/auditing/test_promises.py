"""Healthy models are left in peace and as they were, and the report says what it did not check."""

import copy
import gc
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import guardtrain
from benchmarks.harness import TINY, job_for
from guardtrain.auditing.run import CHECKS
from guardtrain.errors import InputError
from guardtrain.records.audit import OF_A_STEP
from guardtrain.trainer.models.te_loading import load_te
from guardtrain.trainer.own_code import build_module
from tests.auditing.parts import PAD, Block, Model, attend, cubing, entropy, language, real, text, told
from tests.auditing.test_mistakes import library, regression
from tests.healthy import RUNS
from tests.healthy.parts import mlp

HEALTHY = {}


def healthy(build):
    HEALTHY[build.__name__] = build
    return build


@healthy
def a_target_network_in_the_optimizer():
    online = mlp(8, 16, 1)
    model = nn.ModuleList([online, copy.deepcopy(online)])
    return regression(model, lambda x: online(x) - model[1](x).detach() / 2)


@healthy
def a_contrastive_loss_with_hard_negatives_and_a_low_temperature():
    model = mlp(8, 16, 4)

    def loss_fn(batch):
        query, *keys = (F.normalize(model(each)) for each in batch.values())
        return F.cross_entropy(query @ torch.cat(keys).T / 0.01, torch.arange(6))

    return model, loss_fn, {name: 3 * torch.randn(6, 8) for name in ("query", "positive", "negative")}


@healthy
def a_prefix_in_both_directions_and_a_head_that_looks_two_ahead():
    mask = (torch.arange(12) < 4) | torch.ones(12, 12, dtype=torch.bool).tril()
    model = Model(block=lambda: Block(lambda x: attend(x, attn_mask=mask)))

    def loss_fn(tokens):
        logits, targets = model(tokens), tokens.where(torch.arange(12) > 4, -100)
        return entropy(logits[:, :-1], targets[:, 1:]) + entropy(logits[:, :-2], targets[:, 2:])

    return model, loss_fn, text()


@healthy
def left_padding_under_attention_that_is_written_out():
    tokens = text().where(real("left"), PAD)
    batch = {"input_ids": tokens, "attention_mask": real("left"), "labels": tokens.where(real("left"), -100)}
    return library(transformers.LlamaForCausalLM, batch, attn_implementation="eager")


@healthy
def experts_in_bf16():
    step = library(
        transformers.Qwen3MoeForCausalLM,
        {"input_ids": text(), "labels": text()},
        num_experts=16,
        moe_intermediate_size=8,
    )
    step[0].bfloat16()
    return step


@healthy
def a_sequence_with_time_first_and_noise_from_its_own_generator():
    model, generator = nn.ModuleList([nn.LSTM(8, 6), nn.Linear(6, 8)]), torch.Generator().manual_seed(0)

    def loss_fn(x):
        return F.mse_loss(model[1](model[0](x + torch.randn(x.shape, generator=generator))[0]), x)

    return model, loss_fn, torch.randn(9, 4, 8)


@healthy
def a_gradient_penalty_and_a_batch_that_is_a_dataclass():
    @dataclass
    class Batch:
        x: torch.Tensor

    model = mlp(8, 16, 1, activation=nn.Tanh)

    def loss_fn(batch):
        score = model(batch.x.requires_grad_())
        return score.mean() + torch.autograd.grad(score.sum(), batch.x, create_graph=True)[0].square().mean()

    return model, loss_fn, Batch(torch.randn(6, 8))


@healthy
def hard_samples_in_an_autoencoder_of_values_from_0_to_1():
    model = nn.ModuleList([mlp(8, 16, 4), mlp(4, 16, 8)])

    def loss_fn(x):
        return F.binary_cross_entropy(model[1](F.gumbel_softmax(model[0](x), hard=True)).sigmoid(), x)

    return model, loss_fn, torch.rand(6, 8)


@healthy
def a_learned_step_size_and_a_loss_with_the_gradient_of_a_surrogate():
    model = mlp(8, 16, 1)
    model.step = nn.Parameter(torch.tensor(0.5))

    def loss_fn(x):
        step = (0.9 * model.step).detach() + 0.1 * model.step
        output = model(x * step)
        surrogate = output.square().mean()
        return output.abs().mean().detach() + surrogate - surrogate.detach()

    return model, loss_fn, torch.randn(6, 8)


def test_an_average_of_the_weights_outside_the_model_is_put_back_too():
    model = mlp(8, 16, 1)
    teacher = copy.deepcopy(model).requires_grad_(False)

    def forward(x):
        torch._foreach_lerp_(list(teacher.parameters()), [weight.data for weight in model.parameters()], 0.1)
        return model(x) + teacher(x)

    assert "derivative" in guardtrain.audit(*regression(model, forward)).checked
    assert all(map(torch.equal, teacher.parameters(), model.parameters()))


def test_a_layer_that_sets_its_weights_from_the_first_batch_is_not_judged_until_it_has():
    model = mlp(8, 16, 1)

    def set_up(layer, args):
        if not hasattr(layer, "is_set"):
            layer.is_set = layer.weight.data.div_(args[0].std()) is not None

    model[2].register_forward_pre_hook(set_up)
    step = regression(model, model)
    assert "call the model once" in guardtrain.audit(*step).not_checked["derivative"]
    model(step[2])
    assert "derivative" in guardtrain.audit(*step).checked


@pytest.mark.parametrize("name", HEALTHY)
def test_what_only_looks_like_a_mistake_is_none(name):
    torch.manual_seed(0)
    report = guardtrain.audit(*HEALTHY[name]())
    assert report.ok and "derivative" in report.checked and "raised" not in str(report), report


def test_no_hard_healthy_run_has_a_finding():
    """The GAN takes six steps to give each of its halves a turn."""
    reports = {}
    for name, run in RUNS.items():
        torch.manual_seed(0)
        training = run.build()
        reports[name] = guardtrain.audit(
            training.model, training.loss, *map(training.batch, range(6 if name == "gan" else 1))
        )
    assert not {name: report for name, report in reports.items() if not report.ok or "raised" in str(report)}


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_model_and_the_random_streams_are_left_as_they_were(is_interrupted):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    model.teacher, outside = nn.Parameter(torch.zeros(()), requires_grad=False), nn.Parameter(torch.ones(()))
    model.register_buffer("lazy", None)
    model.seen, model.total, model.draws, calls = [], torch.zeros(()), np.random.default_rng(0), []
    model[0].weight.register_post_accumulate_grad_hook(lambda weight: calls.append("an update in backward"))

    def forward(x):
        model.teacher.data += 1
        model.total += 1
        model.lazy = x.mean(0)
        model.seen.append(model.draws.random() + np.random.rand())
        if is_interrupted and x.dtype == torch.float64:
            raise KeyboardInterrupt
        return model(x) * outside

    def everything():
        gradients = [weight.grad for weight in (*model.parameters(), outside)]
        streams = [
            torch.get_rng_state(),
            np.random.get_state()[2],
            model.draws.bit_generator.state["state"]["state"] % 1000,
        ]
        modes = [each.training for each in model.modules()]
        return copy.deepcopy(
            [model.state_dict(), gradients, streams, modes, model.seen, model.total, len(calls)]
        )

    step = regression(model, forward)
    step[1](step[2]).backward()
    before = everything()
    if is_interrupted:
        with pytest.raises(KeyboardInterrupt):
            guardtrain.audit(*step)
    else:
        assert guardtrain.audit(*step).ok
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("fp8", ["null", "delayed"])
def test_te_layers_are_clean_and_then_train_as_they_would_have(fp8):
    load_te("cpu")
    config = job_for("recipe=te_llama", *TINY, "trainer.strategy=single", f"model.fp8={fp8}").config

    def train(is_audited):
        model, tokens = build_module(config), text(4, 33)
        model.place(torch.device("cpu"))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def loss_fn(tokens):
            return model(tokens[:, :-1], tokens[:, 1:]).mean()

        if is_audited:
            report = guardtrain.audit(model, loss_fn, tokens)
            assert report.ok and {"derivative", "later tokens", "precision"} <= {*report.checked}, report
        for _ in range(3):
            loss_fn(tokens).backward()
            optimizer.step()
        return list(model.parameters())

    assert all(map(torch.equal, train(False), train(True)))


def test_its_copies_are_freed_without_the_garbage_collector():
    model, copies = Model(), []
    model.head.register_forward_hook(lambda module, *_: copies.append(weakref.ref(module.weight)))
    gc.disable()
    try:
        guardtrain.audit(*language(model))
        assert len(copies) > 10 and not any(each() is not None for each in copies)
    finally:
        gc.enable()


def test_a_small_budget_takes_fewer_samples_and_says_so():
    step = language(Model(Block(attend, cubing(1))), text(64))
    report = guardtrain.audit(*step, memory_budget_gb=2e-4)
    assert [topic for topic, _ in told(report)] == ["derivative", "later tokens"]
    assert "of 64 samples" in str(report)
    assert "derivative" not in guardtrain.audit(step[0].bfloat16(), *step[1:], memory_budget_gb=1e-9).checked


def test_each_topic_is_checked_or_has_a_reason():
    model = mlp(8, 16, 1)
    report = guardtrain.audit(*regression(model, model))
    assert sorted([*report.checked, *report.not_checked]) == sorted(CHECKS) == sorted(OF_A_STEP)
    assert "Not checked: probabilities, first loss, because the loss is not" in str(report)


def test_a_topic_can_be_ignored_and_bad_input_is_refused():
    step = language(Model(Block(attend)))
    assert guardtrain.audit(*step, ignore=["later tokens"]).ok
    for arguments, options, words in [
        (step, {"ignore": ["later token"]}, "Did you mean later tokens"),
        (step, {"memory_budget_gb": 0}, "positive"),
        ((Model(), *step[1:]), {}, "does not use the model"),
        (step[:2], {}, "at least one batch"),
        ((step[0], step[0], step[2]), {}, "one element"),
    ]:
        with pytest.raises(InputError, match=words):
            guardtrain.audit(*arguments, **options)
