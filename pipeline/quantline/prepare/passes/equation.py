"""Reads an Einsum's equation."""

import re
from collections.abc import Sequence

_TERM = r"([a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*)"
_EQUATION = re.compile(f"{_TERM},{_TERM}(?:->{_TERM})?")
_ELLIPSIS = "9876543210"  # the labels of the axes that "..." stands for, aligned at the right


def product_terms(equation: str, ranks: Sequence[int]) -> tuple[str, str, str] | None:
    """Label each axis of the two operands and the result, if the equation is a matrix product."""
    match = _EQUATION.fullmatch(equation.replace(" ", ""))
    if match is None:
        return None
    left, right = map(_spelled_out, match.groups()[:2], ranks)
    if [len(left), len(right)] != list(ranks):
        return None
    both = left + right
    unnamed = "".join(label for label in _ELLIPSIS if label in both)
    if match[3] is not None:
        result = match[3].replace("...", unnamed)
    else:
        free = "".join(sorted(a for a in both if a.isalpha() and both.count(a) == 1))
        if free not in (free.lower(), free.upper()):
            return None  # runtimes disagree on whether capitals come first
        result = unnamed + free
    has_diagonal = any(len(set(term)) < len(term) for term in (left, right, result))
    summed = set(both) - set(result)
    is_product = summed and summed <= set(left) & set(right) - set(unnamed)
    is_valid = set(result) <= set(both)
    return (left, right, result) if is_product and is_valid and not has_diagonal else None


def _spelled_out(term: str, rank: int) -> str:
    count = rank - len(term.replace("...", ""))
    return term.replace("...", _ELLIPSIS[-count:] if count > 0 else "")
