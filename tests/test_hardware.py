"""Machines that we do not have, made of a stand-in nvidia-smi and stand-in system files."""

import os
import warnings

import pytest
import torch

from benchmarks.harness import TINY, job_for
from guardtrain import hardware
from guardtrain.cli.doctor import examine
from guardtrain.errors import InputError
from guardtrain.trainer.device import prepare
from tests.support.cli import QUICK, guardtrain, summary
from tests.support.programs import stand_in

OLD_DRIVER = (
    "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040). "
    "Please update your GPU driver."
)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(driver=None, files=(), cuda="13.0", warning=None, available=False):
        answers = f'case "$1" in *driver*) echo {driver};; *memory*) echo 81559;; *) echo H100;; esac'
        stand_in("nvidia-smi", answers if driver else "exit 9", tmp_path, monkeypatch)
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(hardware, "_ROOT", tmp_path)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        unsaid = [warning] if warning else []

        def is_available():
            if unsaid:
                warnings.warn(unsaid.pop(), stacklevel=1)
            return available

        monkeypatch.setattr(torch.cuda, "is_available", is_available)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    hardware.why_gpu_is_unusable.cache_clear()
    yield build
    hardware.why_gpu_is_unusable.cache_clear()


def card(vendor, kind):
    return {"sys/bus/pci/devices/0/vendor": f"{vendor}\n", "sys/bus/pci/devices/0/class": f"{kind}\n"}


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"driver": "550.54.15", "warning": OLD_DRIVER}, "driver is 550.54.15.* CUDA 13.0, which needs 580"),
        ({"warning": OLD_DRIVER}, r"too old \(found version 12040\)\. Check"),
        ({"driver": "580.65", "warning": "CUDA initialization: Error 802: not ready"}, "Error 802"),
        ({"driver": "580.65", "cuda": None}, "built without CUDA"),
        ({"files": {"dev/nvidia0": ""}}, "Check that nvidia-smi works"),
        ({"files": card("0x10de", "0x030200")}, "driver is not loaded"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(machine, state, reason):
    machine(**state)
    with pytest.warns(UserWarning, match=f"This run is on the CPU.*{reason}"):
        assert prepare(job_for("trainer.accelerator=auto").config.trainer) == "cpu"
    with pytest.raises(InputError, match=f"{reason}.*trainer.accelerator=cpu"):
        prepare(job_for("trainer.accelerator=cuda").config.trainer)


def test_a_hidden_gpu(machine, monkeypatch):
    machine(driver="580.65")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES='' hides it" in hardware.why_gpu_is_unusable()


@pytest.mark.parametrize(("capability", "is_usable"), [((7, 0), False), ((7, 5), True), ((12, 1), True)])
def test_a_gpu_that_is_older_than_torchs_kernels(machine, monkeypatch, capability, is_usable):
    machine(driver="580.65", available=True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_100", "compute_120"])
    problem = hardware.why_gpu_is_unusable()
    assert (
        problem is None if is_usable else "capability is 7.0, and this torch has kernels from 7.5" in problem
    )


@pytest.mark.parametrize("files", [{}, card("0x8086", "0x030000"), card("0x10de", "0x020000")])
def test_a_machine_without_an_nvidia_gpu_is_told_nothing(machine, files):
    machine(files=files)
    with warnings.catch_warnings(action="error"):
        assert prepare(job_for("trainer.accelerator=auto").config.trainer) == "cpu"


def test_doctor_gives_the_reason(machine, capsys):
    machine(driver="550.54.15")
    assert examine(None) == 0 and "needs 580" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this GPU")
def test_a_run_says_once_that_it_is_on_the_cpu(tmp_path, monkeypatch):
    stand_in("nvidia-smi", "echo H100", tmp_path, monkeypatch)
    job = (
        *QUICK,
        "recipe=native_llama",
        "trainer.accelerator=auto",
        "trainer.devices=2",
        "trainer.max_steps=1",
    )
    (line,) = guardtrain(*job, f"output_dir={tmp_path}/run").stderr.splitlines()
    assert "This run is on the CPU" in line and summary(tmp_path / "run")["device"] == "cpu"


def test_a_size_is_refused_by_the_gpus_memory_before_any_data_is_read(machine):
    machine(driver="550.54.15", warning=OLD_DRIVER)
    assert job_for("trainer.accelerator=auto", "model.n_layers=1000000")  # that GPU is not what it would get
    hardware.why_gpu_is_unusable.cache_clear()
    machine(driver="580.65", cuda=None, available=True)
    with pytest.raises(InputError, match=r"of 85\.5 GB on the GPU"):
        job_for(
            "recipe=te_llama_1b",
            "trainer.accelerator=auto",
            "trainer.accumulate_grad_batches=1",
            "data.path=none",
        )


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/memory.max": "600000000\n",
            "sys/fs/cgroup/job/memory.current": "500000000\n",
            "sys/fs/cgroup/job/memory.stat": "anon 400000000\ninactive_file 60000000\nactive_file 40000000\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "600000000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "400000000\n",
        },
    ],
)
def test_a_containers_limit_is_shared_by_its_ranks_and_what_is_used_is_not_spare(machine, files):
    machine(files=files)
    assert (hardware.host_bytes(ranks=2), hardware.spare_host_bytes()) == (3e8, 2e8)


def test_deterministic_sets_the_switches_of_torch_cublas_and_te(te, monkeypatch, request):
    from guardtrain.trainer.models.llama import build_block

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    for wanted in (False, True):
        config = job_for(*TINY, f"trainer.deterministic={wanted}").config
        prepare(config.trainer)
        assert build_block(config.model).self_attention.core_attention.deterministic is wanted
        assert torch.are_deterministic_algorithms_enabled() is wanted
    assert os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] == "0" and "CUBLAS_WORKSPACE_CONFIG" in os.environ
