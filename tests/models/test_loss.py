"""The loss in slabs against the plain formula."""

import pytest
import torch
import torch.nn.functional as F

from guardtrain.trainer.models.config import ModelConfig
from guardtrain.trainer.models.llama import Head
from guardtrain.trainer.models.loss import IGNORED, capped, slab_rows, token_losses

WORDS, DEVICE = 49152, "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = 2 * slab_rows(WORDS, DEVICE == "cpu") + 3


@pytest.fixture
def targets():
    torch.manual_seed(0)
    return torch.randint(WORDS, (TOKENS,)).index_fill_(0, torch.tensor([1, TOKENS - 1]), IGNORED).to(DEVICE)


def plain(logits, targets, cap, _):
    return F.cross_entropy(capped(logits, cap), targets, reduction="none")


@pytest.mark.parametrize("cap", [None, 10.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_losses_and_gradients_are_as_near_to_fp64_as_the_plain_ones(targets, dtype, cap):
    logits, weights = (
        6 * torch.randn(TOKENS, WORDS, device=DEVICE).to(dtype),
        torch.randn(TOKENS, device=DEVICE),
    )
    logits[0, targets[0]] = -300  # whose probability is below the least in fp32

    def results(function, dtype):
        leaf = logits.to(dtype, copy=True).requires_grad_()
        losses = function(leaf * 1, targets, cap, True)
        return losses.double(), torch.autograd.grad(losses @ weights.to(losses), leaf)[0].double()

    for ours, usual, exact in zip(
        results(token_losses, dtype), results(plain, dtype), results(plain, torch.float64), strict=True
    ):
        assert (ours - exact).norm() <= 1.2 * (usual - exact).norm() and not ours[1].any()


@pytest.mark.parametrize("use", [None, "hook", "second backward"])
def test_the_gradient_takes_the_place_of_logits_that_nobody_else_needs(targets, use):
    head, x, seen = (
        Head(ModelConfig(vocab_size=WORDS, dim=16)).to(DEVICE),
        torch.randn(TOKENS, 16, device=DEVICE),
        [],
    )
    torch.nn.init.normal_(head.out.weight)
    if use == "hook":
        head.out.register_forward_hook(lambda *_: None)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t) or t, lambda t: t):
        loss = head(x, targets).sum()
    (logits,) = (each for each in seen if each.shape == (TOKENS, WORDS))
    loss.backward(retain_graph=use == "second backward")
    assert torch.equal(logits, head(x)) == bool(use)


def test_a_second_derivative(targets):
    def second(function):
        leaf = torch.linspace(-3, 3, TOKENS * WORDS, device=DEVICE).view(TOKENS, WORDS).requires_grad_()
        (first,) = torch.autograd.grad(function(leaf * 1, targets, None, True).sum(), leaf, create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaf)

    torch.testing.assert_close(second(token_losses), second(plain))
