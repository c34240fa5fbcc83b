"""Nested tuples, lists and dicts. As in JAX, None holds nothing, and all else is a leaf."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any


def _is_branch(tree: object) -> bool:
    return tree is None or isinstance(tree, tuple | list | dict)


def leaves_of(tree: Any) -> list[Any]:
    if not _is_branch(tree):
        return [tree]
    return [leaf for item in (tree.values() if isinstance(tree, dict) else tree or ()) for leaf in leaves_of(item)]


def with_leaves(tree: Any, leaves: Iterable[Any]) -> Any:
    """A tree of the same form. It takes from an iterator only as many leaves as it needs."""
    rest: Iterator[Any] = iter(leaves)
    if isinstance(tree, dict):
        return {key: with_leaves(value, rest) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([with_leaves(item, rest) for item in tree])
    return None if tree is None else next(rest)


def _form_of(tree: Any) -> str:
    return repr(with_leaves(tree, [...] * len(leaves_of(tree)))).replace("Ellipsis", "*")


def matched(label: str, tree: Any, other: Any, *, spreads: bool = False) -> list[Any]:
    """What `other` has in the place of each leaf of `tree`. Its None stands for all the leaves of a branch, and so does
    any of its leaves if it `spreads`."""

    def match(mine: Any, theirs: Any) -> list[Any]:
        if theirs is None or (not _is_branch(theirs) and (spreads or not _is_branch(mine))):
            return [theirs] * len(leaves_of(mine))
        if isinstance(mine, dict) and isinstance(theirs, dict) and mine.keys() == theirs.keys():
            return [leaf for key in mine for leaf in match(mine[key], theirs[key])]
        if isinstance(mine, tuple | list) and isinstance(theirs, tuple | list) and len(mine) == len(theirs):
            return [leaf for pair in zip(mine, theirs, strict=True) for leaf in match(*pair)]
        raise (ValueError if spreads else TypeError)(
            f"{label} must have the form {_form_of(tree)}, not {_form_of(other)}"
        )

    return match(tree, other)
