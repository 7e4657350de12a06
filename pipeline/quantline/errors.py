"""The exceptions for bad input, and help in wording them."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class QuantlineError(Exception):
    """Bad input. The message gives the cause and the remedy, one problem a line."""


def did_you_mean(name: str, known: Iterable[str], count: int = 1) -> str:
    """Suggest the nearest known names, after a space. Return nothing if none is near."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(name.lower(), by_lower, n=count)
    return f" Did you mean {' or '.join(by_lower[match] for match in near)}?" if near else ""


def first_and_more(names: Sequence[str]) -> str:
    """Name one and count the others, so that like messages become one."""
    return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)


class RuntimeRefusal(QuantlineError):
    """A runtime would not load or run a model that the user gave."""


@contextmanager
def advising(advice: Iterable[str]) -> Iterator[None]:
    """Add the advice to any bad input's message in the block."""
    try:
        yield
    except QuantlineError as error:
        error.args = (" ".join([str(error), *advice]),)
        raise
