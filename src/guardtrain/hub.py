"""Files of a Hugging Face model, from a folder or from the hub."""

from pathlib import Path

from guardtrain.errors import InputError


def fetch(model: str, filename: str, setting: str) -> Path:
    """The local path of one of `model`'s files, downloaded if need be. An error names the config key `setting`."""
    folder = Path(model).expanduser()
    if folder.exists():
        if not (folder / filename).is_file():
            raise InputError(f"{setting}={model} has no {filename}.")
        return folder / filename
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, filename))
    except Exception as error:  # network errors come from whichever HTTP library the hub uses
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{setting}={model} is no folder, and its {filename} did not download: {reason}"
        ) from None
