"""The owner of a pipeline's loaded models."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from embedding_assets.compute.options import Compute
from embedding_assets.encoders.base import Encoder
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.store.store import Store

if TYPE_CHECKING:
    from embedding_assets.compute.inference import Inference


class Models:
    """A model is found when first needed, and stays loaded until `unload`."""

    def __init__(
        self, encoders: Mapping[str, Encoder], base: Path, store: Store, compute: Compute
    ) -> None:
        self._encoders, self.base, self._store, self.compute = encoders, base, store, compute
        self._checkpoints: dict[str, Checkpoint] = {}
        self._loaded: dict[object, Inference] = {}

    def checkpoint(self, name: str) -> Checkpoint:
        if name not in self._checkpoints:
            self._checkpoints[name] = self._encoders[name].resolve(self.base, self._store)
        return self._checkpoints[name]

    def fingerprint(self, name: str) -> str:
        return self._encoders[name].fingerprint(self.checkpoint(name))

    def load(self, name: str) -> "Inference":
        if name not in self._loaded:
            self._loaded[name] = self._encoders[name].load(self.checkpoint(name), self.compute)
        return self._loaded[name]

    def load_on_cpu(self, encoder: Encoder, checkpoint: Checkpoint) -> "Inference":
        """For queries, which are encoded by steps that do not hold the GPU pool."""
        if (key := ("cpu", encoder.fingerprint(checkpoint))) not in self._loaded:
            self._loaded[key] = encoder.load(checkpoint, self.compute.overridden(device="cpu"))
        return self._loaded[key]

    def unload(self) -> None:
        self._loaded.clear()
