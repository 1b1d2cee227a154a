"""Each mistake is found and placed, and its healthy twin passes the same check."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import guardtrain
from tests.auditing.parts import (
    LENGTH,
    PAD,
    VOCABULARY,
    WIDTH,
    Applying,
    Block,
    Model,
    attend,
    causal,
    cubing,
    entropy,
    language,
    real,
    text,
    told,
)
from tests.healthy.parts import mlp
from tests.support.own import wrong_gelu

MISTAKES = {}


def mistake(topic, where=None, also=()):
    """Registers a function from `broken` to the arguments of an audit."""

    def register(build):
        MISTAKES[build.__name__] = build, topic, where, also
        return build

    return register


def regression(model, forward):
    return model, lambda x: F.mse_loss(forward(x), x.sum(1, keepdim=True)), torch.randn(32, 8)


def classification(model, x, forward=None):
    return (
        model,
        lambda batch: F.cross_entropy((forward or model)(batch[0]), batch[1]),
        (x, torch.arange(len(x)) // 2 % 3),
    )


def library(kind, batch, **settings):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    model = kind(kind.config_class(**sizes, num_attention_heads=2, num_key_value_heads=2, **settings))
    return model, lambda batch: model(**batch).loss, batch


# The same pass


@mistake("not finite", "blocks.1.activation")
def a_root_of_a_negative_number(broken):
    return language(Model(Block(activation=torch.sqrt if broken else torch.tanh)))


@mistake("repeatability", "blocks.1.activation")
def a_kernel_with_a_race(broken):
    calls = itertools.count()
    return language(Model(Block(activation=lambda x: x.tanh() * (1 + 0.01 * broken * next(calls)))))


@mistake("uninitialised memory", "blocks.1.mix")
def a_shift_that_leaves_its_first_position_unwritten(broken):
    def shift(x):
        result = torch.empty_like(x) if broken else torch.zeros_like(x)
        result[:, 1:] = x[:, :-1]
        return result

    return language(Model(Block(shift)))


@mistake("recomputation", "blocks.1.dropout", also=["derivative"])
def checkpointing_that_draws_again(broken):
    class Checkpointed(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True, preserve_rng_state=not broken)

    return language(Model(Checkpointed(dropout=0.2)))


# Gradients


@mistake("no gradient", "2.weight")
def reentrant_checkpoint_after_a_frozen_layer_beside_an_unused_head(broken):
    model = nn.ModuleList(
        [nn.Linear(3, 3), nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8), nn.Linear(8, 1)]
    )
    return regression(model, lambda x: model[3](checkpoint(model[2], model[1](x), use_reentrant=broken)))


@mistake("no gradient", "0.weight")
def rounding_with_no_straight_through(broken):
    model = mlp(8, 16, 1)

    def forward(x):
        hidden = 4 * model[0](x)
        return model[2](hidden.round() if broken else hidden + (hidden.round() - hidden).detach())

    return regression(model, forward)


@mistake("no gradient", "2.weight")
def a_detach_after_a_branch_whose_factors_are_both_zero(broken):
    model = nn.ModuleList([*(nn.Linear(8, 8, bias=False) for _ in range(3)), nn.Linear(8, 1)])
    for layer in model[:2]:
        nn.init.zeros_(layer.weight)

    def forward(x):
        hidden = model[2](x)
        return model[3](model[1](model[0](x)) + (hidden.detach() if broken else hidden))

    return regression(model, forward)


@mistake("stale weights", "0.weight")
def copies_that_autograd_does_not_see(broken):
    model = mlp(8, 16, 1)
    kept = {name: w.detach().clone() if broken else w.detach() for name, w in model.named_parameters()}

    def forward(x):
        weights = {name: kept[name] + (weight - weight.detach()) for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, weights, x)

    return regression(model, forward)


@mistake("stale weights", "blocks.1.up.weight")
def one_quantised_copy_that_is_never_refreshed(broken):
    model = Model()
    layer = model.blocks[1].up
    first = layer.weight.detach().clone()

    def forward(x):
        rounded = (8 * (first if broken else layer.weight)).round() / 8
        return F.linear(x, layer.weight + (rounded - layer.weight).detach())

    layer.forward = forward
    return language(model)


@mistake("detached term")
def a_penalty_that_goes_through_item(broken):
    model = Model()

    def loss_fn(tokens):
        logits = model(tokens[:, :-1])
        penalty = logits.logsumexp(-1).square().mean()
        return entropy(logits, tokens[:, 1:]) + 1e-4 * (penalty.item() if broken else penalty)

    return model, loss_fn, text()


@mistake("detached term")
def mixtrals_balancing_loss_under_reentrant_checkpointing(broken):
    batch = {"input_ids": text(), "labels": text(), "output_router_logits": True, "use_cache": False}
    step = library(transformers.MixtralForCausalLM, batch, num_local_experts=4)
    step[0].gradient_checkpointing_enable({"use_reentrant": broken})
    return step


@mistake("derivative", "blocks.1.activation")
def a_kernel_that_is_one_percent_off(broken):
    return language(Model(Block(activation=cubing(3.03 if broken else 3))))


@mistake("derivative", "blocks.1.activation")
def a_wrong_kernel_in_bf16_behind_an_estimator_and_with_no_float64(broken):
    class Reversing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, gradient: -gradient)

    def narrow(x):
        assert x.dtype != torch.float64
        return Reversing.apply(causal(x))

    return language(Model(Block(narrow, cubing(1 if broken else 3))).bfloat16())


# Influence


@mistake("later tokens", "blocks.1.mix")
def attention_in_both_directions_behind_weights_of_zero(broken):
    model = Model(Block(attend if broken else causal))
    nn.init.zeros_(model.blocks[1].out.weight)
    return language(model)


@mistake("later tokens", "blocks.1.mix")
def a_leak_of_a_billionth_and_a_loss_that_is_written_by_hand(broken):
    model = Model(Block(lambda x: causal(x) + 1e-9 * broken * x.mean(1, keepdim=True)))
    return model, lambda t: -model(t[:, :-1]).log_softmax(-1).gather(-1, t[:, 1:, None]).mean(), text()


@mistake("later tokens", "mix")
def a_convolution_that_looks_one_ahead_with_time_first_and_a_loss_in_chunks(broken):
    model = nn.Sequential()
    model.embed, convolution = nn.Embedding(VOCABULARY, 8), nn.Conv1d(8, VOCABULARY, 3)
    model.mix = Applying(
        lambda x: convolution(F.pad(x.permute(1, 2, 0), (1, 1) if broken else (2, 0))).permute(2, 0, 1)
    )
    model.mix.convolution = convolution

    def loss_fn(tokens):
        chunks = zip(model(tokens)[:-1].split(4), tokens[1:].split(4), strict=True)
        return sum(entropy(*chunk, reduction="sum") for chunk in chunks)

    return model, loss_fn, text().T


@mistake("labels")
def labels_that_are_shifted_for_a_library_that_shifts_them_too(broken):
    batch = {
        "input_ids": text()[:, :-1],
        "labels": (text()[:, 1:] if broken else text()[:, :-1]).contiguous(),
    }
    return library(transformers.LlamaForCausalLM, batch)


@mistake("later tokens", "blocks.1.mix")
def a_leak_under_a_loss_that_first_picks_the_labelled_positions(broken):
    model, labels = Model(Block(attend if broken else causal)), text().where(real(), -100)

    def loss_fn(batch):
        picked = batch["labels"][:, 1:] >= 0
        return F.cross_entropy(
            model.head(model.hidden(batch["ids"])[:, :-1][picked]), batch["labels"][:, 1:][picked]
        )

    return model, loss_fn, {"ids": text(), "labels": labels}


@mistake("labels")
def labels_that_are_shifted_backwards(broken):
    model = Model()
    return (
        model,
        lambda t: entropy(model(t)[:, 1:], t[:, :-1]) if broken else entropy(model(t)[:, :-1], t[:, 1:]),
        text(),
    )


@mistake("labels")
def labels_that_are_not_shifted(broken):
    model = Model()
    return model, lambda t: entropy(model(t)[:, :-1], t[:, :-1] if broken else t[:, 1:]), text()


@mistake("padding", "blocks.0.mix")
def left_padding_without_a_mask(broken):
    def mix(x, mask):
        return causal(x) if broken else attend(x, attn_mask=(mask[:, None] & mask[..., None]).tril()[:, None])

    model, mask = Model(block=lambda: Block(mix)), real("left")
    batch = text().where(mask, PAD), mask
    return model, lambda b: entropy(model(*b)[:, :-1], b[0].where(b[1], -100)[:, 1:]), batch


@mistake("padding")
def a_loss_that_counts_the_padding(broken):
    tokens = text().where(real(), PAD)
    batch = {"input_ids": tokens, "attention_mask": real(), "labels": tokens.where(real() | broken, -100)}
    return library(transformers.LlamaForCausalLM, batch)


@mistake("padding", "pool")
def a_mean_over_padding_of_zeros(broken):
    model = nn.ModuleDict({"embed": nn.Embedding(VOCABULARY, WIDTH, PAD), "head": nn.Linear(WIDTH, 3)})
    model["pool"] = Applying(lambda x, lengths: x.mean(1) if broken else x.sum(1) / lengths[:, None])
    batch = text().where(real(), PAD), real().sum(1), torch.tensor([0, 2, 1, 1])
    return model, lambda b: F.cross_entropy(model.head(model.pool(model.embed(b[0]), b[1])), b[2]), batch


DOCUMENTS = torch.tensor([[0] * 4 + [1] * 5 + [2] * 3, [0] * 6 + [1] * 3 + [2] * 3])
POSITIONS = torch.stack([torch.cat([torch.arange(n) for n in row.bincount()]) for row in DOCUMENTS])


@mistake("packing", "blocks.0.mix")
def numbered_documents_under_a_mask_that_is_only_causal(broken):
    def mix(x, documents):
        return attend(x, attn_mask=((documents[:, None] == documents[..., None]) | broken).tril()[:, None])

    model = Model(block=lambda: Block(mix))
    return model, lambda b: entropy(model(b[0][:, :-1], b[1][:, :-1]), b[0][:, 1:]), (text(2), DOCUMENTS)


@mistake("packing", "model.layers.0.self_attn")
def llamas_packed_documents_under_its_default_cache(broken):
    batch = {"input_ids": text(2), "position_ids": POSITIONS, "labels": text(2).where(POSITIONS > 0, -100)}
    return library(transformers.LlamaForCausalLM, batch, use_cache=broken)


@mistake("samples", "blocks.1.mix")
def a_view_in_place_of_a_transpose(broken):
    def mix(x):
        return x.transpose(0, 1).reshape(x.shape).cumsum(0) if broken else causal(x)

    model = Model(Block(mix))
    return classification(model, text(), lambda tokens: model(tokens).mean(1))


@mistake("samples", "3")
def a_softmax_over_the_batch_after_a_batch_norm(broken):
    model = nn.Sequential(
        nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3), nn.LogSoftmax(0 if broken else 1)
    )
    return classification(model, torch.randn(6, 8))


# What enters the loss


@mistake("micro-batches")
def a_mean_of_means(broken):
    model, batches = Model(), [text(length=6), text(length=12)]

    def loss_fn(tokens):
        losses = entropy(model(tokens[:, :-1]), tokens[:, 1:], reduction="none")
        return losses.mean() / 2 if broken else losses.sum() / 64

    return model, loss_fn, *batches


@mistake("probabilities", "1")
def a_sigmoid_before_a_loss_for_logits(broken):
    model = nn.Sequential(nn.Linear(8, 1), nn.Sigmoid() if broken else nn.Identity())
    return (
        model,
        lambda x: F.binary_cross_entropy_with_logits(model(x), (x[:, :1] > 0).float()),
        torch.randn(32, 8),
    )


@mistake("probabilities")
def logits_for_a_loss_that_takes_logarithms(broken):
    model = mlp(8, 16, 3)
    return (
        model,
        lambda x: F.nll_loss(model(x) if broken else model(x).log_softmax(1), x[:, :3].argmax(1)),
        torch.randn(32, 8),
    )


@mistake("first loss")
def raw_pixels_with_soft_targets(broken):
    model, batch = mlp(8, 16, 4), (torch.rand(32, 8) * (255 if broken else 1), torch.randn(32, 4).softmax(1))
    return model, lambda pair: F.cross_entropy(model(pair[0]), pair[1]), batch


# Other modes and kernels


@mistake("dropout in eval", "blocks.1.activation")
def functional_dropout_with_its_default(broken):
    model = Model(Block(activation=lambda x: F.dropout(x, 0.1, training=broken or model.training)))
    return language(model)


@mistake("precision", "blocks.1.mix")
def angles_in_a_product_under_autocast(broken):
    def mix(x):
        with torch.autocast("cpu", enabled=broken):
            angles = torch.arange(x.shape[1])[:, None].float() @ torch.linspace(0.5, 1, WIDTH)[None]
        return x * angles.cos()

    model, loss_fn, tokens = language(Model(Block(mix)), text(2, 600))
    return model, torch.autocast("cpu")(loss_fn), tokens


@mistake("compiler", "blocks.0.activation")
def a_compiler_that_swaps_an_activation(broken):
    return language(
        torch.compile(
            Model(block=lambda: Block(dropout=0.1)), backend=wrong_gelu() if broken else "aot_eager"
        )
    )


@mistake("compiler", "head")
def a_compiled_product_in_bf16_that_leaves_its_last_row_unwritten(broken):
    def backend(graph, inputs):
        def run(*args):
            (result,) = graph(*args)
            return (torch.cat([result.flatten(0, 1)[:-1], result[-1, -1:] * (not broken)]).view_as(result),)

        return run

    model = Model().bfloat16()
    model.head = torch.compile(model.head, backend=backend)
    return language(model)


@mistake("attention", "model.layers.0.self_attn.o_proj")
def a_kernel_that_ignores_the_sliding_window(broken):
    def kernel(module, query, key, value, mask, sliding_window, **_):
        seen = (
            torch.ones(LENGTH, LENGTH, dtype=torch.bool)
            .tril()
            .triu(1 - (LENGTH if broken else sliding_window))
        )
        return F.scaled_dot_product_attention(query, key, value, seen).transpose(1, 2), None

    transformers.AttentionInterface.register("windowed", kernel)
    batch = {"input_ids": text(), "labels": text()}
    return library(transformers.MistralForCausalLM, batch, sliding_window=2, attn_implementation="windowed")


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_found_and_its_healthy_twin_passes_the_same_check(name):
    build, topic, where, also = MISTAKES[name]
    healthy, broken = (guardtrain.audit(*(torch.manual_seed(0) and build(each))) for each in (False, True))
    assert healthy.ok and topic in healthy.checked, healthy
    assert [each for each in told(broken) if each[0] not in also] == [(topic, where)], broken
    assert not broken.ok and broken.findings[0]["message"] in str(broken)
    assert "raised" not in f"{healthy}{broken}"


def test_ten_times_the_layers_take_less_than_three_times_the_passes():
    shallow, deep = (
        guardtrain.audit(*language(Model(Block(activation=cubing(2)), depth))) for depth in (3, 30)
    )
    assert told(shallow) == told(deep) == [("derivative", "blocks.1.activation")]
    assert deep.passes < 3 * shallow.passes
