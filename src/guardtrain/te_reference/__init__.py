"""Transformer Engine's own Python code on a CPU, over kernels written in plain PyTorch.

Call `install()` before importing TE. Nothing in torch is patched and nothing in TE's installation is
changed: TE's modules are rewritten in memory as they are imported, and its compiled extension is
replaced by `kernels`, `quantized` and `sequences`.
"""

from guardtrain.te_reference.importer import install, is_installed
from guardtrain.te_reference.kernels import emulate_tf32

__all__ = ["emulate_tf32", "install", "is_installed"]
