"""The versions whose private names we have checked, and what to say on any other."""

import traceback
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.version import Version

TESTED = {"torch": "2.13", "lightning": "2.6", "transformers": "5.27"}
"""Keep these equal to the pins in constraints.txt."""

_unchecked = set(TESTED)


def untested(libraries: Iterable[str]) -> list[str]:
    """A sentence for each of these whose version is not the tested one. A process gets each only once."""
    sentences = []
    for name in filter(_unchecked.__contains__, libraries):
        _unchecked.remove(name)
        for found in [each.version for each in metadata.distributions(name=name)][:1]:
            if Version(found).release[:2] != Version(TESTED[name]).release:
                sentences.append(
                    f"{name} {found} has not been tested with this release, which uses some of its private names. "
                    f'If the guards misbehave, run: pip install "{name}=={TESTED[name]}.*"'
                )
    return sentences


def moved_name(error: BaseException) -> str | None:
    """The cause and the fix, if `error` came from a name that this package did not find in another library."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name != "__getattr__"]
    is_ours = bool(frames) and Path(frames[-1].filename).parent == Path(__file__).parent
    if not (is_ours and isinstance(error, AttributeError | ImportError)):
        return None
    pins = " ".join(f'"{name}=={version}.*"' for name, version in TESTED.items())
    return (
        f"guardtrain relies on a name that the installed library does not have ({error}). "
        f"Upgrade guardtrain, or install the version that it is tested with, from: {pins}"
    )
