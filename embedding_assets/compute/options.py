"""The `compute:` options, which say where and how fast work runs. No fingerprint includes them."""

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
    """Says where and how fast the work runs.

    Changing these options never computes anything again.
    """

    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N`, `mps`, or a list of GPUs such as `[cuda:0, cuda:2]`. `auto` is every
    visible GPU, or else the CPU."""
    batch_size: PositiveInt | None = None
    """The number of items in a batch. By default, a batch is filled to a number of tokens that
    suits the device, up to 128 images, 1,024 texts or 256 MB of output. A batch that does not fit
    the GPU is halved."""
    workers: PositiveInt | None = None
    """The number of worker processes, which read, decode, filter and export. By default there is
    one for each core. With 1 worker and one device, a run starts no other process. On Ray this is
    the number of actors, by default one for each GPU, or for each node if there is no GPU."""
    nvjpeg: bool = False
    """Decode and resize JPEGs on the GPU, for encoders with `precision: auto` whose pixels are not
    cached. It needs CUDA and the `nvjpeg` extra."""
    engine: Literal["local", "ray"] = "local"
    """`local` runs on this host, and `ray` on a Ray cluster."""
    address: str | None = None
    """The address of a Ray cluster, or `auto`. By default, Ray is started on this host."""
    gpus_per_worker: float | None = Field(None, ge=0, le=1)
    """On Ray, the share of a GPU that each actor gets. The default is 1 if the cluster has GPUs.
    With 0, actors see no GPU."""
    cpus_per_worker: PositiveInt | None = None
    """On Ray, the cores that each actor gets. The default is an equal share of a node."""
    cache_gb: PositiveFloat = 20
    """The local disk space that a run may use on each host for files from object storage."""
    shards_per_run: PositiveInt = 100
    """The most shards in one Dagster run that a schedule or a sensor requests."""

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
        """Return a copy of these options with the `choices` that are not None applied."""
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
