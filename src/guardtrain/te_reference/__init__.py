"""Runs Transformer Engine's own Python code on a CPU, over kernels written in plain PyTorch.

TE cannot even be imported without CUDA. Mocking its layers would hide the very mistakes that guardtrain looks
for, which lie in their arguments and defaults. So TE's Python stays real, and only its compiled kernels are
replaced. Call `install()` before importing TE. Nothing in TE's installation is changed, and in torch only
`.cuda()` where there is no GPU.

    importer.py   rewrites TE's modules in memory, from CUDA to the CPU, as they are imported
    standins.py   what they then find in place of the compiled extension and `torch.cuda`
    kernels.py    matrix products, norms and activations
    sequences.py  RoPE and packed sequences
    quantized.py  FP8 tensors, with their arithmetic in `fp8.py`
    enums.py      the extension's enumerations
    refusals.py   the error for a kernel that has no reference
"""

from guardtrain.compat.kernels import CudaOnCpu as cuda_on_cpu
from guardtrain.te_reference.importer import install, is_installed
from guardtrain.te_reference.kernels import emulate_tf32

__all__ = ["cuda_on_cpu", "emulate_tf32", "install", "is_installed"]
