"""The probe where a model is large, accumulates, recomputes, or has a TE layer and no mapping."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from guardtrain import DivergenceProbe, default_guards, te_reference
from guardtrain.reports.run import Run
from tests.support import toy
from tests.support.blocks import GPT2, LENGTH, LLAMA, VOCABULARY, WIDTH, Block, Model, te_layer


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fit(model, reference, modules="blocks.*", trainer=(), **options):
    probe = DivergenceProbe(modules, reference and (lambda live: reference()), every_n_steps=1, **options)
    tokens = list(torch.randint(VOCABULARY, (12, 4, LENGTH)))
    return toy.fit(model, default_guards(probe), tokens, **{"max_steps": 2, **dict(trainer)})


def probed(outcome):
    return json.loads(Path(outcome.trainer.log_dir, "summary.json").read_text())["probed"]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_te_layer_needs_no_mapping(te, precision):
    model = Model(te_layer(te, GPT2), te_layer(te, GPT2, layernorm_epsilon=1e-6, hidden_dropout=0.1))
    outcome = fit(model, lambda: Block(GPT2, layout=3), trainer={"precision": precision})
    (event,) = outcome.events
    assert (event["step"], event["blocks"]) == (0, ["blocks.1"])
    assert event["settings"] == ["layernorm_epsilon", "hidden_dropout"]
    assert "Set layernorm_epsilon=1e-05" in event["message"]
    assert probed(outcome)["blocks.0"] == {"checked": 2, "missed": 0}


@pytest.mark.parametrize("wrong", [{}, {"layernorm_epsilon": 1e-6}, {"rotary_base": 11000.0}], ids=str)
def test_tf32_hides_no_epsilon_or_rope_even_where_the_names_match(te, wrong):
    with te_reference.emulate_tf32():
        outcome = fit(Model(te_layer(te, LLAMA | wrong)), lambda: te_layer(te, LLAMA), matmul="tf32")
    assert [setting for event in outcome.events for setting in event["settings"]] == [*wrong]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_cut_input_gives_no_false_alarm(te, precision):
    options = {
        "memory_budget_gb": 1e-4,
        "fp32_every_probe": True,
        "trainer": {"precision": precision, "max_steps": 3},
    }
    with pytest.warns(UserWarning, match=r"took 1 of 4 samples"):
        assert fit(Model(te_layer(te, LLAMA)), lambda: Block(LLAMA), **options).events == []


@pytest.mark.parametrize("row", [None, 5, VOCABULARY - 1])
def test_a_head_is_probed_in_parts_and_every_row_counts(row):
    rows = set()

    class Twin(nn.Linear):
        def forward(self, x):
            rows.add(len(self.weight))
            return super().forward(x)

    model = Model()
    if row is not None:
        factors = 1 + 0.01 * (torch.arange(VOCABULARY) == row)
        model.head.register_forward_hook(lambda head, args, y: y * factors if head is model.head else None)
    outcome = fit(
        model, lambda: Twin(WIDTH, VOCABULARY, bias=False), "head", {"max_steps": 1}, memory_budget_gb=2e-3
    )
    assert [event["step"] for event in outcome.events] == [0] * (row is not None)
    assert max(rows) < VOCABULARY / 2


def test_the_event_names_the_micro_batch_that_differs():
    class Uneven(Block):
        def mlp(self, x):
            return super().mlp(x) * (1.1 if model.trainer.fit_loop.epoch_loop.batch_idx == 5 else 1)

    model = Model(Uneven(LLAMA))
    (event,) = fit(model, lambda: Block(LLAMA), trainer={"accumulate_grad_batches": 3}).events
    assert (event["step"], event["micro_batch"]) == (1, 2) and "micro-batch 2" in event["message"]


@pytest.mark.parametrize("keeps_random_state", [True, False])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_recomputation_that_draws_anew_is_seen(is_inside, reentrant, keeps_random_state):
    def recomputed(function, x):
        return checkpoint(function, x, use_reentrant=reentrant, preserve_rng_state=keeps_random_state)

    class Recomputing(Block):
        def forward(self, x):
            return recomputed(super().forward, x)

    settings = LLAMA | {"hidden_dropout": 0.2}
    model = Model(Recomputing(settings)) if is_inside else Model(Block(settings), call=recomputed)
    outcome = fit(model, lambda: Block(settings))
    events = [event for event in outcome.events if event["kind"] == "divergence"]
    assert probed(outcome)["blocks.0"] == {"checked": 2, "missed": 0}
    assert [(e["step"], "recomputation" in e["message"]) for e in events] == [(0, True)] * (
        not keeps_random_state
    )


def test_a_probe_that_failed_or_saw_nothing_does_not_read_as_agreement():
    class Failing(Block):
        def forward(self, x):
            raise MemoryError

    model = Model(*(Block(LLAMA) for _ in range(3)), call=lambda b, x: x if b is model.blocks[2] else b(x))
    twins = {model.blocks[0]: Block(LLAMA), model.blocks[1]: Failing(LLAMA)}
    probe = DivergenceProbe("blocks.*", twins.__getitem__, every_n_steps=2)
    with pytest.warns(UserWarning, match="saw no pass of blocks.2"):
        outcome = toy.fit(model, [probe], list(torch.randint(VOCABULARY, (3, 4, LENGTH))), max_steps=3)
    never = {"checked": 0, "missed": 2}
    assert probed(outcome) == {"blocks.0": {"checked": 2, "missed": 0}, "blocks.1": never, "blocks.2": never}
    assert "blocks.1, blocks.2 in 0 of 2 probed steps" in str(Run.load(Path(outcome.trainer.log_dir)).facts())


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_weight_that_a_block_only_borrows_keeps_its_gradient(recomputes):
    class Borrowing(Block):
        def forward(self, x):
            return checkpoint(self.borrow, x, use_reentrant=True) if recomputes else self.borrow(x)

        def borrow(self, x):
            return super().forward(x) + lender[0].embed.weight[0]

    def build():
        torch.manual_seed(0)
        lender[:] = [Model(Borrowing(LLAMA))]
        return lender[0]

    lender = []
    watched = fit(build(), None)
    assert probed(watched)["blocks.0"]["checked"] == 2
    toy.assert_same(watched, fit(build(), None, from_step=99))


def test_a_block_that_is_called_twice_under_autocast_gives_no_false_alarm():
    model = Model(Block(GPT2), call=lambda block, x: block(block(x)))
    outcome = fit(model, None, trainer={"precision": "bf16-mixed"})
    assert not outcome.events and probed(outcome)["blocks.0"] == {"checked": 2, "missed": 0}


class HuggingFace(Model):
    def __init__(self):
        super().__init__()
        sizes = {
            "hidden_size": WIDTH,
            "intermediate_size": 80,
            "num_attention_heads": 4,
            "num_hidden_layers": 2,
        }
        self.net = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=VOCABULARY, rms_norm_eps=1e-5, **sizes)
        )

    def training_step(self, tokens):
        return self.net(tokens, labels=tokens, use_cache=True).loss


@pytest.mark.parametrize("twin", ["itself", "the first layer", "the first layer, and the second is TE"])
def test_hugging_faces_cache_may_be_on(te, twin):
    model = HuggingFace()
    if "TE" in twin:
        model.net.model.layers[1] = te_layer(te, LLAMA)
    reference = None if twin == "itself" else lambda: HuggingFace().net.model.layers[0]
    outcome = fit(model, reference, "net.model.layers.*")
    assert not [event for event in outcome.events if event["kind"] == "divergence"]
    assert [*probed(outcome).values()] == [{"checked": 2, "missed": 0}] * 2
