"""Where and how fast the work runs. None of it is part of a fingerprint."""

import os
import re
from typing import Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import Options, invalid


class Compute(Options):
    device: str = "auto"
    """One device, or several GPUs joined by commas. `auto` is every visible GPU, or the CPU."""
    batch_size: PositiveInt | None = None
    """Items per batch. Unset, batches are filled to a number of tokens that suits the device."""
    workers: PositiveInt | None = None
    """Worker processes, which read and decode; unset, one per core. On Ray, actors; unset, one
    for each GPU, or for each node where there is none."""
    nvjpeg: bool = False
    """On CUDA, decode JPEGs on the GPU for encoders with `precision: auto`."""
    engine: Literal["local", "ray"] = "local"
    address: str | None = None
    """Of a Ray cluster. Unset, Ray is started on this host."""
    gpus_per_worker: float | None = Field(None, ge=0, le=1)
    cpus_per_worker: PositiveInt | None = None
    cache_gb: PositiveFloat = 20
    """Local disk that a run may use, on each host, for files from object storage."""
    shards_per_run: PositiveInt = 100
    """The most shards that one Dagster run covers."""

    @field_validator("device", mode="before")
    @classmethod
    def _check_device(cls, device: object) -> str:
        listed = device if isinstance(device, list) else str(device).split(",")
        names = [re.sub(r"^(?=\d+$)", "cuda:", str(name).strip()) for name in listed]
        if not re.fullmatch(r"auto|cpu|mps|cuda|cuda:\d+(,cuda:\d+)*", ",".join(names)):
            raise invalid(
                f"unknown device {device!r}. Valid choices: auto, cpu, cuda, cuda:N, mps, or a "
                "list of GPUs such as [cuda:0, cuda:2]."
            )
        return ",".join(dict.fromkeys(names))

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.engine == "ray" and "," in self.device:
            raise invalid("Ray chooses each worker's GPU. Set it to `auto` or `cuda`.", "device")
        return self

    def overridden(self, **choices: object) -> "Compute":
        """These options, but for the `choices` that are not None."""
        given = {name: value for name, value in choices.items() if value is not None}
        try:
            return Compute.model_validate(self.settings() | given)
        except ValidationError as error:
            first = error.errors()[0]
            raise PipelineError(f"{(*first['loc'], 'device')[0]}: {first['msg']}") from None

    @property
    def threads(self) -> int:
        if self.workers is not None:
            return self.workers
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1
