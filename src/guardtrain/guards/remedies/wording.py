"""Says how to make remedies permanent."""

from collections.abc import Sequence

from guardtrain.guards.remedies.remedy import Remedy


class Wording:
    """For a user's own program. A trainer with settings of its own has a subclass."""

    def permanent(self, remedy: Remedy, in_force: Sequence[Remedy]) -> str:
        """It is an argument, so it names all that are in force."""
        return f"guardtrain.Remedies(start_with={[each.spec for each in in_force]!r})"

    def is_adopted(self, permanent: str) -> bool:
        """Whether a resumed run has taken that advice, so that the remedy must not be applied on top of it."""
        return False
