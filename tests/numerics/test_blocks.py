import pytest
import torch
from torch import nn

from guardtrain.numerics.blocks import hookable, is_compiled


@pytest.mark.parametrize(("wrap", "compiled"), [(torch.compile, True), (torch.compiler.disable, False)])
def test_a_forward_that_is_kept_from_the_compiler_is_not_compiled(wrap, compiled):
    block = nn.Sequential(nn.Linear(2, 2))
    block.forward = wrap(block.forward)
    assert is_compiled(block) == compiled
    assert (block[0] in hookable(block)) != compiled
