"""Corrections, which find the items that an earlier release stored with wrong values.

Raising a code version would compute a whole column again. A correction names only the items to
drop. Each receipt lists the corrections that its items have passed, so a receipt is checked only
once.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class OldItem(NamedTuple):
    """An item that was stored before a correction."""

    read: Callable[[], Any]
    """Reads the item's input: a text, or an image's bytes."""
    failure: str
    """The reason why the item failed, or empty if it did not."""
    info: Mapping[str, Any]
    """The metadata of the item's segment, such as the precision. Empty if the item failed."""
    digest: str = ""
    arrays: Callable[[], Mapping[str, Any]] = dict
    """Reads the item's stored arrays."""


class Correction(NamedTuple):
    """A test that finds the stored items which one fault of an earlier release affected."""

    name: str
    """The name that receipts record. It must never change."""
    why: str
    """The words that `plan` prints after a count, such as "with a caption that was not
    lower-cased"."""
    affects: Callable[[OldItem], bool]
    concerns: Callable[[Mapping[str, Any]], bool] | None = None
    """Tells from a segment's metadata whether the segment may hold affected items. If unset, every
    segment may."""
