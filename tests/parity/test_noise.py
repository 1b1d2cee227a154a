import math

import pytest
import torch

from guardtrain.parity.noise import noise_ratio

EPS = torch.finfo(torch.bfloat16).eps


@pytest.fixture
def truth():
    values = torch.randn(1024, 256, generator=torch.Generator().manual_seed(0))
    values[:, 7] *= 1e4  # a massive channel, as trained residual streams have
    return values


def ratio(subject, truth):
    return noise_ratio(subject, truth, truth.bfloat16().float() - truth, EPS, is_activation=False)


def test_rounding_is_about_one(truth):
    assert 0.3 < ratio(truth.bfloat16(), truth) < 2


@pytest.mark.parametrize(
    ("where", "error"),
    [((5, 100), 2.0), (5, 0.3), ((slice(None), 100), 0.3)],
    ids=["element", "row", "column"],
)
def test_neither_size_nor_a_massive_channel_hides_a_local_error(truth, where, error):
    subject = truth.bfloat16().float()
    subject[where] += error
    assert (subject - truth).norm() < 1.01 * (truth.bfloat16() - truth).norm()  # a plain norm sees nothing
    assert ratio(subject, truth) > 16


def test_infinities_count_only_where_the_reference_is_finite(truth):
    truth[0, :3] = -math.inf
    subject = truth.bfloat16()
    assert ratio(subject, truth) < 2
    subject[1, 0] = math.nan
    assert ratio(subject, truth) == math.inf
