"""The error for whatever the reference kernels do not cover."""

from guardtrain.errors import InputError


def missing_kernel(what: str) -> InputError:
    return InputError(
        f"Transformer Engine's {what} has no CPU reference kernel. "
        "Run on a GPU, or drop the TE option that needs it."
    )
