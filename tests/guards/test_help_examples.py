"""The examples that `help(...)` shows. They share the names that a reader's own script would have."""

import inspect
import re
import textwrap

import lightning as L
import pytest
import torch

import guardtrain
from guardtrain import te_reference
from guardtrain.parity.check import Parity
from tests.support import blocks
from tests.support.loops import Run, hf_trainer
from tests.support.toy import Batches, Block, Toy, batches

DOCUMENTED = [*(getattr(guardtrain, name) for name in guardtrain.__all__), Parity, te_reference.install]


@pytest.mark.parametrize("name", guardtrain.__all__)
def test_every_argument_and_method_is_described(name):
    public = getattr(guardtrain, name)
    arguments = set(inspect.signature(public).parameters) - {"args", "kwargs"}
    described = re.findall(r"^    \**(\w+): ", inspect.getdoc(public).partition("Args:")[2], re.M)
    assert arguments <= set(described)
    if public is guardtrain.GuardedLoop:
        assert all(member.__doc__ for key, member in vars(public).items() if not key.startswith("_"))


@pytest.mark.parametrize("public", DOCUMENTED, ids=lambda public: public.__name__)
def test_the_example_runs(public, te, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"^Example:\n((?: {4}.*\n|\n)+)", inspect.getdoc(public) + "\n", re.M)
    names = {"guardtrain": guardtrain, "L": L, "torch": torch}
    names |= {"model": Toy(), "loader": Batches(batches(10)), "MyTrustedBlock": Block, "MyModule": Toy}
    names |= {
        "te_layer": blocks.te_layer(te, blocks.LLAMA),
        "my_block": blocks.Block(blocks.LLAMA | {"layernorm_epsilon": 1e-6}),
        "example_input": torch.randn(2, 16, blocks.WIDTH),
    }
    if public is guardtrain.guard_hf_trainer:
        names["trainer"] = hf_trainer(Run(steps=2))
    exec(textwrap.dedent(example), names)
