"""Faults of earlier releases that stored wrong values for some items, and left the rest right.

Raising a code version would compute a whole column again. A correction names just the items to
drop. Each receipt lists the corrections that its items have passed, so it is checked only once.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class OldItem(NamedTuple):
    """An item that was stored before a correction."""

    read: Callable[[], Any]
    """Its input: a text, or an image's bytes."""
    failure: str
    """Its reason, if it failed."""
    info: Mapping[str, Any]
    """What its segment records, such as the precision. Empty if it failed."""
    digest: str = ""
    arrays: Callable[[], Mapping[str, Any]] = dict
    """Reads what is stored of it."""


class Correction(NamedTuple):
    name: str
    """Stored in receipts, so it never changes."""
    why: str
    """For `plan`, after a count: "3 `with a caption that was not lower-cased`"."""
    affects: Callable[[OldItem], bool]
    concerns: Callable[[Mapping[str, Any]], bool] | None = None
    """Whether a segment that records this may hold such items. Unset, every segment may."""
