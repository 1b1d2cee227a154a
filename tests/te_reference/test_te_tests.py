"""How `benchmarks.te_tests` draws cases and counts them, on a file of tests whose outcomes are known."""

import os
import sys
from collections import Counter

import pytest
import torch

from benchmarks import te_tests
from guardtrain.errors import InputError

KNOWN = """
import pytest, torch
from guardtrain.te_reference.refusals import missing_kernel

@pytest.fixture
def bad_teardown():
    yield
    raise RuntimeError("after the test")

@pytest.mark.parametrize("case", range(50))
def test_many(case):
    assert torch.ones(1, device="cuda").cuda().item() == 1

def test_wrong():
    assert 1 == 2

def test_teardown(bad_teardown):
    pass

def test_kernel():
    raise missing_kernel("CUDA kernel")

def test_skip():
    pytest.skip("not this GPU")

def test_graph():
    torch.cuda.CUDAGraph()
"""


@pytest.fixture
def outcomes(tmp_path, monkeypatch):
    (tmp_path / "test_known.py").write_text(KNOWN)
    monkeypatch.setattr(sys, "meta_path", [te_tests.Finder(tmp_path), *sys.meta_path])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("GUARDTRAIN_CACHE", str(tmp_path))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)

    def outcomes(seed):
        sample = te_tests.Sample(seed, cases=3)
        options = [f"--config-file={os.devnull}", f"--rootdir={tmp_path}", "--assert=plain", "--tb=no"]
        pytest.main([*options, str(tmp_path)], plugins=[sample])
        del sys.modules["test_known"]
        return {item.name: outcome for item, (outcome, _) in sample.results.items()}

    return outcomes


def test_only_a_test_that_asks_for_cuda_is_said_to_need_it(outcomes):
    results = outcomes(0)
    failed = {name for name, outcome in results.items() if outcome == te_tests.FAILED}
    assert failed == {"test_wrong", "test_teardown", "test_kernel"}
    assert (results["test_skip"], results["test_graph"]) == (te_tests.SKIPPED, te_tests.NEEDS_CUDA)
    assert Counter(results.values())[te_tests.PASSED] == 3


def test_the_seed_chooses_the_cases(outcomes):
    assert outcomes(0).keys() == outcomes(0).keys() != outcomes(1).keys()


def test_the_memory_of_a_case_is_that_of_its_own_tensors():
    cuda, tensors = te_tests.CudaOfTests(), [torch.ones(100)]
    cuda.start_counting()
    tensors += [torch.ones(100, device="meta"), torch.nn.Parameter(torch.ones(3))]
    assert cuda.memory_allocated() == 12


@pytest.mark.parametrize(
    ("version", "fix"),
    [(None, "git clone"), ("2.9.0", "Check out a tag in that range"), ("2.21.0", "Give --files")],
    ids=["no checkout", "too old", "no such test"],
)
def test_a_checkout_that_cannot_be_used_is_refused_with_the_fix(tmp_path, version, fix):
    if version:
        for name in ("build_tools/VERSION.txt", "transformer_engine/pytorch/__init__.py"):
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text(version)
    with pytest.raises(InputError, match=fix):
        te_tests.version_of(tmp_path, [tmp_path / "tests/pytorch/test_numerics.py"])
