"""A model server holds the models of one device, and runs batches on it.

It knows nothing of shards. Its methods are called on many threads, from this process or from
workers. All that imports a model library runs on its one model thread, because those libraries'
lazy imports break if two threads run them at once.
"""

import gc
import sys
import time
import traceback
from collections.abc import Generator, Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from embedding_assets.compute.batching import Encoded
from embedding_assets.compute.failures import Failure
from embedding_assets.compute.options import Compute
from embedding_assets.core.errors import EmbeddingAssetsError, SampleError
from embedding_assets.core.threads import CallingThread
from embedding_assets.images.plain_jpeg import PlainJpeg
from embedding_assets.media.image import ImageMedia
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.serving.catalog import Catalog, ModelId

if TYPE_CHECKING:
    from embedding_assets.compute.inference import Batch, Inference


class Loaded(NamedTuple):
    """Describes a loaded model to the clients of its server."""

    info: dict[str, Any]
    """The facts that are recorded in each segment of the model's outputs."""
    devices: list[str]
    """All devices that the run may use, in the order of the servers' numbers."""
    full_batch: int
    """About how many images fill a batch."""
    decodes_jpeg: bool
    probe: list[float]
    """Some of the values that the model gave for a fixed input."""


class ModelServer:
    """Loads models onto one device, and runs the requests that workers send."""

    def __init__(self, catalog: Catalog, compute: Compute, number: int) -> None:
        """Make a server for the device at index `number` among those of `compute.device`."""
        self._catalog, self._compute, self._number = catalog, compute, number
        self._thread = CallingThread()
        self._loaded: dict[str, Inference] = {}
        self._for_queries: dict[str, Inference] = {}

    @classmethod
    def of(cls, pipeline: Pipeline, compute: Compute, number: int) -> "ModelServer":
        """Make a server in a process of its own."""
        return cls(Catalog(pipeline, pipeline.store()), compute, number)

    def import_libraries(self) -> None:
        """Import what loading the models will need. This touches no device."""
        slow = [name for model in self._catalog.spec.models.values() for name in model.slow_imports]
        for name in ("embedding_assets.compute.inference", *slow):
            self._thread.call(partial(import_module, name))

    def _find(self, model: ModelId) -> str:
        if model.scratch is not None:
            self._catalog.store.join(model.scratch)
        if self._catalog.fingerprint(model.name) != model.fingerprint:
            raise EmbeddingAssetsError(
                f"The files or the code of {model.name!r} changed during the run. Run again."
            )
        return model.name

    def find_preparation(self, model: ModelId) -> None:
        """Work out how an image encoder resizes, and keep the answer in the store."""
        self._thread.call(
            partial(self._catalog.own_preparation, self._find(model), may_import=True)
        )

    def load(self, model: ModelId) -> Loaded:
        return self._thread.call(partial(self._load, self._find(model)))

    def _load(self, name: str) -> Loaded:
        from embedding_assets.compute.device import Device, device_names

        encoder, devices = self._catalog.spec.models[name], device_names(self._compute.device)
        compute = self._compute.overridden(device=devices[self._number])
        if name not in self._loaded:
            try:
                with Device.choose(compute.device, "float32").selected():
                    inference = encoder.load(self._catalog.checkpoint(name), compute)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They hold its weights.
                raise
            inference.on_model_thread, self._loaded[name] = self._thread.call, inference
        model, limit = self._loaded[name].model, self._loaded[name].limit
        tokens = 1 if encoder.modality == "text" else model.probes()[0].tokens
        decodes_jpeg = compute.nvjpeg and model.device.decodes_jpeg
        return Loaded(
            model.info, devices, limit.full_batch(tokens), decodes_jpeg, model.probe_values
        )

    def encode(
        self, model: ModelId, inputs: list[Any], names: Sequence[str], since: float
    ) -> Generator[Encoded, None, None]:
        """Run a loaded model on texts, or on images, and yield each batch's results.

        `names` and `since` are as for `Inference.run`.
        """
        inference, start = self._loaded[model.name], time.perf_counter()
        inputs, decoder = self._decoded(inference, inputs)
        prepared, failures = self._prepared(inference, inputs)
        yield Encoded([], [], [], failures, {"decode": time.perf_counter() - start})
        for batch in inference.run(prepared, names, since):
            yield batch._replace(decoder=decoder)

    def _prepared(self, inference: "Inference", inputs: list[Any]) -> tuple["Batch", list[Failure]]:
        if isinstance(inputs[0], str):
            return inference.prepare_texts(inputs), []
        prepared, failures = [], []
        for position, image in enumerate(inputs):
            try:
                if isinstance(image, str):
                    raise SampleError(*image.split(": ", 1))
                prepared.append((position, inference.model.prepare([image])[0]))
            except SampleError as error:
                failures.append(Failure(position, error))
        return prepared, failures

    def _decoded(self, inference: "Inference", images: list[Any]) -> tuple[list[Any], str]:
        """Decode the JPEGs that were left to the GPU. If it refuses them, the CPU does it.

        Returns the images, and `Encoded.decoder`.
        """
        if not (jpegs := [image for image in images if isinstance(image, PlainJpeg)]):
            return images, ""
        from embedding_assets.compute.nvjpeg import decode_on_gpu

        found: Any = self._thread.call(partial(decode_on_gpu, jpegs, inference.model.device))
        on_cpu = (next(ImageMedia().prepare(j.original, self._catalog.spec.limits)) for j in jpegs)
        pixels = iter(found or on_cpu)
        decoded = [next(pixels) if isinstance(image, PlainJpeg) else image for image in images]
        return decoded, "nvjpeg" if found else "refused"

    def encode_query(self, model: ModelId, text: str, prefix: str | None) -> list[float]:
        """Return a text's vector. It runs on the CPU, as its callers hold no GPU slot."""
        encoder = self._catalog.text_encoder(name := self._find(model))

        def encode() -> list[float]:
            if name not in self._for_queries:
                on_cpu = self._compute.overridden(device="cpu")
                self._for_queries[name] = encoder.load(self._catalog.checkpoint(name), on_cpu)
            loaded: Any = self._for_queries[name]
            return list(
                loaded.encode(loaded.model.prepare([text], prefix))[0]["embedding"].tolist()
            )

        return self._thread.call(encode)

    def unload(self, name: str) -> None:
        """Give a model's memory back to the device, also for other processes to use."""
        inference = self._loaded.pop(name, None)
        if inference is not None and inference.model.device.target.type != "cpu":
            del inference
            gc.collect()
            sys.modules["torch"].accelerator.empty_cache()

    def close(self) -> None:
        self._thread.close()
        for name in list(self._loaded):
            self.unload(name)
