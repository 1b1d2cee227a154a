"""Runs a seeded sample of Transformer Engine's own tests on the reference kernels.

    git clone --branch v2.18 https://github.com/NVIDIA/TransformerEngine ../TransformerEngine
    python -m benchmarks.te_tests ../TransformerEngine

The tests and TE's Python package are both read from the checkout, so they always match, and nothing is written
there. The tests get the rewriting from CUDA to the CPU that TE's modules get. Their assertions and tolerances
are untouched. Two of torch's own operations are set up differently: see `comparable_references`.
Other releases have other tests, and some of those need kernels that we lack, such as grouped GEMM.
"""

import argparse
import contextlib
import gc
import os
import random
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness import print_table
from guardtrain.errors import InputError
from guardtrain.te_reference.importer import RewritingLoader
from guardtrain.te_reference.standins import Cuda
from guardtrain.trainer.models.te_loading import REFERENCE_VERSIONS, load_te

FILES = ("test_numerics", "test_qk_norm", "test_deferred_init")
OUTCOMES = PASSED, FAILED, SKIPPED, NEEDS_CUDA = "Passed", "Failed", "Skipped by TE", "Needs CUDA itself"
# With heads of 64, this leaves two FP8 blocks along both sides of an activation.
MOST_TOKENS, MOST_HEADS = 256, 4


class NeedsCuda(Exception):
    """Raised only where a test itself asks for something that has no meaning on a CPU."""


class CudaOfTests(Cuda):
    """What a test finds as `torch.cuda`. A kernel that we lack is a failure, and never `NeedsCuda`."""

    def __init__(self) -> None:
        self._older: dict[int, torch.UntypedStorage] = {}

    def Stream(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NeedsCuda("It creates a CUDA stream.")

    def CUDAGraph(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NeedsCuda("It captures a CUDA graph.")

    def start_counting(self) -> None:
        self._older = live_storages()

    def memory_allocated(self, device: Any = None) -> int:
        """The bytes of the tensors that this case has made. torch's own count would be 0 whatever TE did."""
        return sum(storage.nbytes() for key, storage in live_storages().items() if key not in self._older)


def live_storages() -> dict[int, torch.UntypedStorage]:
    tensors = (each for each in gc.get_objects() if type(each) in (Tensor, torch.nn.Parameter))
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
    return {storage.data_ptr(): storage for storage in storages}


CUDA = CudaOfTests()


class Loader(RewritingLoader):
    cuda = CUDA


class Finder(MetaPathFinder):
    """Imports the tests, and the helpers beside them, rewritten for the CPU."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path)
        if not (spec and spec.origin and Path(spec.origin).is_relative_to(self.folder)):
            return None
        spec.loader = Loader(fullname, spec.origin)
        return spec


@contextlib.contextmanager
def comparable_references() -> Iterator[None]:
    """Sets up torch's own LayerNorm and attention, with which the tests compare TE. TE runs neither.

    On a CPU, the bf16 LayerNorm loses 1% or more in the sums for its weights' gradients, so it runs in fp32. The bf16
    tolerance for attention is below bf16's own error, and holds only if both sides round in the same places. TE's
    attention is unfused here, so torch's is too.
    """
    layer_norm = F.layer_norm

    def in_fp32(
        x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        weight, bias = (None if each is None else each.float() for each in (weight, bias))
        return layer_norm(x.float(), shape, weight, bias, eps).to(x.dtype)

    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # the CPU obeys it too
    with mock.patch.object(F, "layer_norm", in_fp32), sdpa_kernel(SDPBackend.MATH):
        yield


def shrink(module: ModuleType) -> None:
    """Shorter sequences and fewer heads for the models that `test_numerics` looks up by name.

    The models of other files have more settings, which a rebuilt one would lose.
    """
    models = module.model_configs if module.__name__ == "test_numerics" else {}
    for name, model in models.items():
        tokens, heads = min(model.max_seqlen_q, MOST_TOKENS), min(model.num_heads, MOST_HEADS)
        if tokens < model.max_seqlen_q:
            models[name] = type(model)(
                model.batch_size, tokens, heads, model.head_dim_qk, num_layers=model.num_layers, eps=model.eps
            )


def name_of(item: Any) -> str:
    return f"{item.path.stem}::{item.originalname}"


class Sample:
    """A pytest plugin that draws the cases and notes how each ends."""

    def __init__(self, seed: int, cases: int) -> None:
        self.seed, self.cases = seed, cases
        self.results: dict[pytest.Item, tuple[str, str]] = {}
        """The outcome of each case, and the reason."""

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        for module in {item.module for item in items}:
            shrink(module)
        tests = defaultdict(list)
        for item in items:
            tests[name_of(item)].append(item)
        drawn = {
            item
            for name, cases in tests.items()
            for item in random.Random(f"{self.seed} {name}").sample(cases, min(self.cases, len(cases)))
        }
        # In TE's order, which its tests rely on: a non-reentrant checkpoint changes the next layer's GELU.
        items[:] = [item for item in items if item in drawn]

    def pytest_runtest_setup(self, item: Any) -> None:
        torch.manual_seed(self.seed)
        if "memory_allocated" in item.function.__code__.co_names:  # counting is too slow for every case
            CUDA.start_counting()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo
    ) -> Generator[None, Any, Any]:
        report = yield
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, NeedsCuda):
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, str(error))
            self.results[item] = NEEDS_CUDA, str(error)
        elif report.failed:
            self.results[item] = FAILED, f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        elif report.skipped:
            self.results[item] = SKIPPED, getattr(report, "wasxfail", str(error))
        elif report.when == "call":
            self.results[item] = PASSED, ""
        return report

    def print(self) -> None:
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for item, (outcome, _) in self.results.items():
            counts[f"`{name_of(item)}`"][outcome] += 1
        counts["All"] = sum(counts.values(), Counter())
        rows = ([name, *(count[outcome] for outcome in OUTCOMES)] for name, count in counts.items())
        print_table(["Test", *OUTCOMES], rows)
        reasons = Counter((*result, name_of(item)) for item, result in self.results.items())
        for (outcome, reason, name), count in sorted(reasons.items()):
            if outcome != PASSED:
                print(f"{outcome}: {count} of {name}. {reason}")


def version_of(checkout: Path, tests: Sequence[Path]) -> str:
    """The version of a checkout that has everything that we need."""
    version_file = checkout / "build_tools/VERSION.txt"
    for needed in (version_file, checkout / "transformer_engine/pytorch/__init__.py"):
        if not needed.is_file():
            raise InputError(
                f"{checkout} is not a checkout of Transformer Engine: it has no {needed.relative_to(checkout)}. "
                "Get one with: git clone --branch v2.18 https://github.com/NVIDIA/TransformerEngine"
            )
    version = version_file.read_text(encoding="utf-8").strip()
    if not REFERENCE_VERSIONS.contains(version, prereleases=True):
        raise InputError(
            f"{checkout} holds TE {version}, and the reference kernels serve {REFERENCE_VERSIONS}. "
            "Check out a tag in that range."
        )
    for test in tests:
        if not test.is_file():
            raise InputError(f"{test} does not exist. Give --files the names of files in {test.parent}.")
    return version


def load_from(checkout: Path, version: str, site: Path) -> None:
    """Puts the checkout's package ahead of any installed TE, with the version that TE looks up."""
    (site / "transformer_engine").symlink_to(checkout / "transformer_engine")
    record = site / f"transformer_engine-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: transformer_engine\nVersion: {version}\n", encoding="utf-8")
    sys.path.insert(0, str(site))
    load_te("cpu")


def run(checkout: Path, files: Sequence[str], sample: Sample, stock_torch: bool) -> bool:
    """Whether every case ran and none failed."""
    folder = checkout / "tests/pytorch"
    tests = [folder / f"{name.removesuffix('.py')}.py" for name in files]
    version = version_of(checkout, tests)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # the tests save files
        os.environ["GUARDTRAIN_CACHE"] = scratch  # so that no compiled copy of the checkout stays
        load_from(checkout, version, Path(scratch))
        sys.meta_path.insert(0, Finder(folder))
        # Neither the checkout's settings for pytest nor the shell's may choose among the cases.
        os.environ.pop("PYTEST_ADDOPTS", None)
        options = [f"--config-file={os.devnull}", f"--rootdir={folder}", "-p", "no:cacheprovider"]
        options += ["--assert=plain", "--quiet", "--tb=short", "--disable-warnings"]
        references = contextlib.nullcontext() if stock_torch else comparable_references()
        with contextlib.redirect_stdout(sys.stderr), references:
            code = pytest.main([*options, *map(str, tests)], plugins=[sample])
    print(f"TE {version}, seed {sample.seed}, at most {sample.cases} cases of each test\n")
    sample.print()
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        print("pytest did not run every case. Its output, above the table, says why.")
    return code == pytest.ExitCode.OK


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.te_tests", description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="the root of a checkout of NVIDIA/TransformerEngine")
    parser.add_argument("--seed", type=int, default=0, help="draws the cases and seeds torch (default: 0)")
    parser.add_argument("--cases", type=int, default=12, help="the most cases of one test (default: 12)")
    parser.add_argument("--files", nargs="+", default=FILES, help="files in the checkout's tests/pytorch")
    parser.add_argument(
        "--stock-torch", action="store_true", help="compare with torch's default CPU LayerNorm and attention"
    )
    options = parser.parse_args()
    if options.cases < 1:
        parser.error("--cases must be at least 1.")
    try:
        sample = Sample(options.seed, options.cases)
        passed = run(options.checkout.resolve(), options.files, sample, options.stock_torch)
    except InputError as error:
        parser.exit(2, f"{error}\n")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
