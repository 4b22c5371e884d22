"""The owner of a pipeline's loaded models."""

import gc
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from embedding_assets.compute.model_thread import ModelThread
from embedding_assets.compute.options import Compute
from embedding_assets.encoders.base import Encoder, ImageEncoder
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.images.preparation import Preparation
from embedding_assets.store.store import Store

if TYPE_CHECKING:
    from embedding_assets.compute.inference import Inference


class Models:
    """A model is found when first needed, and stays loaded until `unload`.

    All that imports the model libraries is done on `thread`, as their lazy imports do not bear two.
    """

    def __init__(
        self, encoders: Mapping[str, Encoder], base: Path, store: Store, compute: Compute
    ) -> None:
        self._encoders, self.base, self.store, self.compute = encoders, base, store, compute
        self.thread = ModelThread()
        self._checkpoints: dict[str, Checkpoint] = {}
        self._fingerprints: dict[str, str] = {}
        self._preparations: dict[str, Preparation] = {}
        self._loaded: dict[object, Inference] = {}
        self.failures: dict[object, Exception] = {}
        """Why a model did not load. Until this is cleared, no other shard tries again."""

    def checkpoint(self, name: str) -> Checkpoint:
        if name not in self._checkpoints:
            self._checkpoints.setdefault(name, self._encoders[name].resolve(self.base, self.store))
        return self._checkpoints[name]

    def fingerprint(self, name: str) -> str:
        if name not in self._fingerprints:
            self._fingerprints[name] = self._encoders[name].fingerprint(self.checkpoint(name))
        return self._fingerprints[name]

    def preparation(self, name: str, *, may_import: bool = True) -> Preparation | None:
        """Of an image encoder. None only without `may_import`."""
        if name not in self._preparations:
            encoder = self._encoders[name]
            assert isinstance(encoder, ImageEncoder)
            ask = partial(encoder.preparation, self.checkpoint(name))
            if made := ask(may_import=False) or (self.thread.call(ask) if may_import else None):
                self._preparations[name] = made
        return self._preparations.get(name)

    def load(self, name: str, meanwhile: Callable[[], None] = lambda: None) -> "Inference":
        load = partial(self._encoders[name].load, self.checkpoint(name), self.compute)
        return self._once(name, load, meanwhile)

    def load_on_cpu(self, encoder: Encoder, checkpoint: Checkpoint) -> "Inference":
        """For queries, which are encoded by steps that do not hold the GPU pool."""
        load = partial(encoder.load, checkpoint, self.compute.overridden(device="cpu"))
        return self._once(("cpu", encoder.fingerprint(checkpoint)), load, lambda: None)

    def _once(
        self, key: object, load: Callable[[], "Inference"], meanwhile: Callable[[], None]
    ) -> "Inference":
        def unless_loaded() -> "Inference":
            if key in self.failures:
                raise self.failures[key]
            if key not in self._loaded:
                try:
                    self._loaded[key] = load()
                except Exception as error:
                    traceback.clear_frames(error.__traceback__)  # They hold its weights.
                    self.failures[key] = error
                    raise
            return self._loaded[key]

        return self._loaded.get(key) or self.thread.call(unless_loaded, meanwhile)

    def is_running(self) -> bool:
        return any(inference.is_running() for inference in list(self._loaded.values()))

    def unload(self, name: str) -> None:
        """Give its memory back to the device, also for other processes to use."""
        inference = self._loaded.pop(name, None)
        if inference is not None and inference.model.device.target.type != "cpu":
            del inference
            gc.collect()
            sys.modules["torch"].accelerator.empty_cache()

    def close(self) -> None:
        self.thread.close()
        for name in self._encoders:
            self.unload(name)
        self._loaded.clear()
