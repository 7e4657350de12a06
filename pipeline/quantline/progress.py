"""How long jobs tell whoever is watching where they are."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


class Progress:
    """A listener that shows nothing. The command line passes a subclass that draws."""

    def stage_started(self, name: str) -> None:
        """Announce that a stage begins."""

    def stage_finished(self, name: str, seconds: float, summary: str, cached: bool) -> None:
        """Announce that a stage has ended well."""

    def step(self, number: int, steps: Sequence[str]) -> None:
        """Announce that a long stage has come to that one of its steps, counted from 1."""

    def note(self, text: str) -> None:
        """Tell the user something at once, before the job ends."""

    def track(self, items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
        """Yield the items, counting them off."""
        yield from items
