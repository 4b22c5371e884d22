"""The options of a schedule and of a sensor."""

import re
import zoneinfo

from pydantic import PositiveInt, field_validator

from embedding_assets.core.options import (
    Options,
    invalid,
)


class Automation(Options):
    """The options that a schedule and a sensor share."""

    attempts: PositiveInt = 3
    """How often a shard is tried while its source and the pipeline file stay the same. The last try
    runs the shard alone."""
    max_runs: PositiveInt = 10
    """The most runs that one tick requests."""
    scan_seconds: PositiveInt = 30
    """A tick whose scan takes longer than this launches `refresh` instead."""


class Schedule(Automation):
    """Brings the pipeline up to date at set times, while a Dagster daemon runs."""

    cron: str
    """When to run, as a cron line such as `"0 3 * * *"`."""
    timezone: str = "UTC"
    """The time zone of `cron`, such as `Europe/Paris`."""

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str) -> str:
        try:
            zoneinfo.ZoneInfo(name)
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
            raise invalid(f"unknown time zone {name!r}. Use a name such as Europe/Paris.") from None
        return name

    @field_validator("cron")
    @classmethod
    def _check_cron(cls, cron: str) -> str:
        if not re.fullmatch(r"@\w+|\S+( +\S+){4}", cron):
            raise invalid(f"{cron!r} is not a cron line. It has five fields, as in '0 3 * * *'.")
        return cron


class Sensor(Automation):
    """Watches the source while a Dagster daemon runs, and builds what has changed."""

    every_seconds: PositiveInt = 300
    """The time between two looks at the source."""
