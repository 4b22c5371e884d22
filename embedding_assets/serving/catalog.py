"""Finds a pipeline's models and their fingerprints, without loading any."""

from pathlib import Path
from typing import NamedTuple

from embedding_assets.encoders.base import Encoder, ImageEncoder
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.precomputed import Precomputed
from embedding_assets.encoders.text import TextEncoder
from embedding_assets.images.preparation import Preparation
from embedding_assets.pipeline.pipeline import Pipeline
from embedding_assets.store.store import Store


class ModelId(NamedTuple):
    """Names a model to a server, which finds it in its own catalog."""

    name: str
    fingerprint: str
    """The fingerprint that the server must find too, or the model's files have changed
    meanwhile."""
    scratch: Path | None
    """The job's scratch folder, which lets the server write what it finds out to the store."""


class Catalog:
    """Finds and caches each model's checkpoint, fingerprint and image preparation.

    A model is looked up when it is first asked for, and then stays as it was found.
    """

    def __init__(self, pipeline: Pipeline, store: Store) -> None:
        self.spec, self.base, self.store = pipeline.spec, pipeline.base, store
        self._checkpoints: dict[str, Checkpoint] = {}
        self._fingerprints: dict[str, str] = {}
        self._preparations: dict[str, Preparation] = {}

    def checkpoint(self, name: str) -> Checkpoint:
        if name not in self._checkpoints:
            found = self.spec.models[name].resolve(self.base, self.store)
            self._checkpoints.setdefault(name, found)
        return self._checkpoints[name]

    def fingerprint(self, name: str) -> str:
        if name not in self._fingerprints:
            self._fingerprints[name] = self.spec.models[name].fingerprint(self.checkpoint(name))
        return self._fingerprints[name]

    def id_of(self, name: str) -> ModelId:
        scratch = self.store.scratch if self.store.writable else None
        return ModelId(name, self.fingerprint(name), scratch)

    def text_encoder(self, name: str) -> Encoder:
        """Return the named encoder if it takes texts, or else an encoder for its model's text
        tower."""
        if isinstance(encoder := self.spec.models[name], Precomputed):
            return encoder.for_queries("text")
        if encoder.modality == "text":
            return encoder
        shared = {"model", "revision", "subfolder", "trust_remote_code", "library"}
        return TextEncoder(kind="transformers", **encoder.model_dump(include=shared))

    def own_preparation(self, name: str, *, may_import: bool) -> Preparation | None:
        """Return the preparation that an image encoder asks for.

        Returns None only if finding it would import torch and `may_import` is false.
        """
        if name not in self._preparations:
            encoder = self.spec.models[name]
            assert isinstance(encoder, ImageEncoder)
            if made := encoder.preparation(self.checkpoint(name), may_import=may_import):
                self._preparations[name] = made
        return self._preparations.get(name)
