"""Tells the user how to make a remedy permanent, so that the next run does not have to find it again."""

from collections.abc import Sequence

from guardtrain.remedies.remedy import Remedy


class Wording:
    """Gives the advice as a line of Python. The trainer has a subclass that gives command-line overrides."""

    def permanent(self, remedy: Remedy, in_force: Sequence[Remedy]) -> str:
        """What to write to have `remedy` from the start. There is one `start_with`, so it lists all in force."""
        return f"guardtrain.Remedies(start_with={[each.spec for each in in_force]!r})"

    def is_adopted(self, permanent: str) -> bool:
        """Whether a resumed run has taken that advice, so that the remedy must not be applied on top of it."""
        return False
