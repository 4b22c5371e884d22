"""Reads the dates in a source's cells, for comparing them with a date in the pipeline file."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import lru_cache

from dateutil import parser

_ISO = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9].*)?")
_YEAR_FIRST = re.compile(r"[0-9]{4}")
_WITH_DOTS = re.compile(r"[0-9]{1,2}\. ?[0-9]{1,2}\.")
_EXIF = re.compile(r"^([0-9]{4}):([0-9]{2}):")
_FILLERS = datetime(1, 1, 1), datetime(9996, 12, 31)
"""Defaults for the parts that a cell omits, so that `March 2024` gives its first and last day."""


def date_in(value: object) -> date | None:
    """Parse an option's value as an ISO 8601 date or datetime. Return None if it is neither."""
    if isinstance(value, str) and (found := _ISO.fullmatch(value)):
        with suppress(ValueError):
            return (
                _without_zone(datetime.fromisoformat(value))
                if found[1]
                else date.fromisoformat(value)
            )
    return None


def _without_zone(moment: datetime) -> datetime:
    return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment


@lru_cache(4096)
def readings(cell: str, day_first: bool | None) -> frozenset[datetime]:
    """Return every moment that a cell may mean: two for `02/03/2024`, and none if it is no date."""
    with suppress(ValueError):
        return frozenset([datetime.fromisoformat(cell)])
    orders = [False, True] if day_first is None else [day_first]
    orders = (
        [False]
        if _YEAR_FIRST.match(cell)
        else [True]
        if day_first is None and _WITH_DOTS.match(cell)
        else orders
    )
    with suppress(ValueError, OverflowError):
        text = _EXIF.sub(r"\1-\2-", cell[:100])
        return frozenset(
            parser.parse(
                text, default=filler, tzinfos=lambda name, offset: offset or 0, dayfirst=order
            )
            for order in orders
            for filler in _FILLERS
        )
    return frozenset()


def comparable(moment: datetime, other: date) -> date:
    """Return `moment` in a form that compares with `other`: only its day, if that has no time."""
    return _without_zone(moment) if isinstance(other, datetime) else moment.date()
