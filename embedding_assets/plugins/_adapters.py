"""Adapters that give a user's plugin classes the internal interfaces that the stages call."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, Literal, Self

from pydantic import BaseModel, PrivateAttr

from embedding_assets import plugins
from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import PipelineError, unknown
from embedding_assets.core.options import LocationText, Options, PathText
from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.core.sample import WEB, ImageRef
from embedding_assets.encoders.base import Encoder, ImageEncoder
from embedding_assets.encoders.captioner import Captioner
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.video import CHOSEN, VideoEncoder
from embedding_assets.encoders.whole_image import WholeImage
from embedding_assets.exports.base import (
    Existing,
    Export,
    Output,
    Scope,
    array_references,
)
from embedding_assets.filters.base import Decider, FilterContext
from embedding_assets.filters.scoring import ThresholdFilter
from embedding_assets.images.preparation import Preparation
from embedding_assets.plugins._instance import Instance, instantiate
from embedding_assets.sources import listing
from embedding_assets.sources.base import Found, ScanContext, Source
from embedding_assets.sources.captions import Captions
from embedding_assets.sources.held_images import HeldImages
from embedding_assets.sources.image_files import ImageFiles
from embedding_assets.store.decisions import Decision
from embedding_assets.store.reader import KeptSample, ShardReader
from embedding_assets.store.store import Store

if TYPE_CHECKING:
    from embedding_assets.compute.device import Device
    from embedding_assets.compute.inference import Model


class Adapter(Options):
    """The base of the adapters, each of which makes a user's plugin act as a built-in kind."""

    parent: ClassVar[type[BaseModel]]
    """The public class that the user's must extend."""
    withheld: ClassVar[tuple[str, ...]] = ()
    """Options of the built-in kinds that mean nothing here, and are free for the user's class."""

    stores_its_results: ClassVar[bool] = False
    """If so, a version can be read though the user's class has gone."""
    _found: Instance[Any] | Exception = PrivateAttr()

    @property
    def has_lost_its_code(self) -> bool:
        return isinstance(self._found, Exception)

    @property
    def _instance(self) -> Instance[Any]:
        if isinstance(self._found, Exception):
            raise PipelineError(
                f"This needs the code that the version was made with: {self._found}"
            )
        return self._found

    @classmethod
    def around(cls, data: Mapping[str, Any], base: Path, is_past: bool = False) -> Self:
        """Instantiate the plugin that the entry `data` names, and return an adapter for it.

        With `is_past`, a plugin that cannot be loaded is tolerated if its results are stored.
        """
        shared = [name for name in cls.model_fields if name not in cls.withheld]
        found: Instance[Any] | Exception
        try:
            found = instantiate(cls.parent, data, shared, base)
        except ValueError as error:
            if not (is_past and cls.stores_its_results):
                raise
            found = error
        given = {key: data[key] for key in data if key in shared}
        adapter = cls.model_validate(cls._completed(given))
        adapter._found = found
        return adapter

    @classmethod
    def _completed(cls, options: dict[str, Any]) -> dict[str, Any]:
        return options

    def settings(self, *without: str) -> dict[str, Any]:
        code = {} if isinstance(self._found, Exception) else {"code": self._found.code}
        return super().settings(*without) | code


class PluginSource(Adapter, Source):
    """Runs a user's source at every scan. Its rows are hashed, so its code need not be."""

    parent = plugins.Source
    names_addresses = True

    path: PathText

    @property
    def text_columns(self) -> Mapping[str, tuple[str, ...]]:
        return {field: (field,) for field in self._instance.plugin.text_fields}

    @property
    def media_fields(self) -> tuple[str, ...]:
        return tuple(self._instance.plugin.image_fields)

    def samples(self, scan: ScanContext) -> Iterator[Found]:
        path, root = scan.locate(self.path), self.root(scan.locate)
        if not path.exists():
            raise listing.missing_source(path)
        files, captions = ImageFiles(root, scan.limits, scan.warn), Captions()
        held = HeldImages(scan)

        def ref(image: str | Path | bytes) -> ImageRef:
            if isinstance(image, bytes | bytearray | memoryview):
                return held.ref(bytes(image))
            if scan.downloads and WEB.match(str(image)):
                return ImageRef(str(image))
            return files.ref(_relative(Path(image), Path(root)))

        for number, row in enumerate(self._instance.plugin.rows(Path(path)), start=1):
            origin = f"row {number} of {self.kind}"
            self._check(row, origin)
            texts = {
                field: captions.candidates({field: _listed(value)}, field, origin)
                for field, value in row.texts.items()
            }
            images = {f: ref(image) for f, image in row.images.items() if image not in (None, "")}
            yield Found(
                self.sample(row.key, texts, images, dict(row.metadata), scan.limits), origin
            )
        held.commit()
        for warning in captions.warnings():
            scan.warn(warning)

    def _check(self, row: object, origin: str) -> None:
        if not (isinstance(row, plugins.Row) and isinstance(row.key, str) and row.key):
            raise PipelineError(
                f"{origin} is {row!r:.200}. Yield an embedding_assets.plugins.Row whose key is a "
                "string that is not empty."
            )
        if any(isinstance(value, Mapping) for value in row.texts.values()):
            raise PipelineError(
                f"{origin} has an object as a text. Give a string, or a list of them."
            )
        for what, given, valid in (
            ("text", row.texts, self.text_columns),
            ("image", row.images, self.media_fields),
        ):
            for field in given.keys() - set(valid):
                raise PipelineError(
                    f"{origin}: {unknown(f'{what} field', field, valid)} Add it to `{what}_fields`."
                )


def _listed(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def _relative(file: Path, root: Path) -> str:
    return (file.relative_to(root) if file.is_relative_to(root) else file).as_posix()


class _Code(Checkpoint):
    """A checkpoint for a plugin, which has no model files. Its identity is the plugin's digest."""

    def folder(self, *, weights: bool = True) -> Path:
        assert self.local is not None
        return self.local


class _PluginModel(Adapter, Encoder):
    """The base of the adapters for a user's encoders and captioners."""

    slow_imports = ()
    stores_its_results = True
    withheld = "model", "revision", "subfolder", "precision", "trust_remote_code"

    @classmethod
    def _completed(cls, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"model": options["kind"]}

    def resolve(self, base: Path, store: Store | None) -> Checkpoint:
        if self.model != self.kind:
            raise PipelineError(f"`model` cannot replace {self.kind}. Change its own options.")
        return _Code(self.kind, self._instance.digest(), (), base, store)

    def _load_checked(self, checkpoint: Checkpoint, device: "Device") -> "Model":
        """Load the model without wrapping errors, so that the user's code keeps its traceback."""
        return self._load(checkpoint, device.choose(str(device.target), "float32"))


class _PluginEncoder(_PluginModel):
    """The base of the adapters for a user's text, image and video encoders."""

    @property
    def array_names(self) -> tuple[str, ...]:
        if isinstance(self._found, Exception):  # A version is read, and its code has gone.
            return ("embedding",)
        return tuple(self._found.plugin.array_names)

    def elements(self, checkpoint: Checkpoint, characters: int) -> int:
        return 768  # Only running it would tell.

    def _load(self, checkpoint: Checkpoint, device: "Device") -> "Model":
        from embedding_assets.plugins._model import PluginModel

        model = PluginModel(self.kind, self._instance.plugin, device)
        model.encode_probe()
        return model


class PluginTextEncoder(_PluginEncoder):
    """Runs a user's `plugins.TextEncoder` as a text encoder."""

    parent = plugins.TextEncoder
    modality = "text"

    empty_text: Literal["skip", "encode"] = "skip"


class PluginImageEncoder(_PluginEncoder, ImageEncoder):
    """Runs a user's `plugins.ImageEncoder` on whole images."""

    parent = plugins.ImageEncoder

    def preparation(self, checkpoint: Checkpoint, *, may_import: bool = True) -> Preparation:
        return WholeImage()


class PluginVideoEncoder(_PluginEncoder, VideoEncoder):
    """A user's image encoder, which gets the frames of videos."""

    parent = plugins.ImageEncoder
    modality = "video"

    output: Literal["pooled", "frames"] = "pooled"
    """`pooled` is the mean of the frames' unit vectors, and `frames` is each frame's vector."""

    @property
    def array_names(self) -> tuple[str, ...]:
        if (own := super().array_names) != ("embedding",):
            return *own, *CHOSEN
        return own if self.output == "pooled" else ("frames", *CHOSEN)

    def preparation(self, checkpoint: Checkpoint, *, may_import: bool = True) -> Preparation:
        return WholeImage()


class PluginCaptioner(_PluginModel, Captioner):
    """Runs a user's `plugins.Captioner` as a captioner."""

    parent = plugins.Captioner

    # Pydantic would take these from the first base, as options.
    fields: ClassVar[None] = None  # type: ignore[misc]
    dtype: ClassVar[str] = "uint8"  # type: ignore[misc]
    only: ClassVar[str] = "all"  # type: ignore[misc]

    def _load(self, checkpoint: Checkpoint, device: "Device") -> "Model":
        from embedding_assets.plugins._model import PluginCaptionModel

        return PluginCaptionModel(self.kind, self._instance.plugin, device)


def _public(kept: KeptSample, arrays: Mapping[str, ArrayRef]) -> plugins.Sample:
    return plugins.Sample(
        key=kept.key,
        texts={field: kept.captions(field) for field in kept.sample.texts},
        metadata=kept.sample.row,
        scores=kept.decision.best_scores(),
        arrays={name: kept.array(ref) for name, ref in arrays.items()},
        read_image=lambda field: kept.shard.read_image(kept.sample.images[field]),
    )


class PluginFilter(Adapter, ThresholdFilter):
    """Scores samples with a user's `plugins.Filter`, and applies the threshold."""

    parent = plugins.Filter
    stores_its_results = True

    arrays: dict[str, ArrayRef] = {}
    keep: Literal["above", "below"] = "above"

    @property
    def label(self) -> str:
        words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", self.kind.partition(":")[2])
        return self.name or words.lower()

    @property
    def keeps_above(self) -> bool:
        return self.keep == "above"

    def references(self) -> list[Reference]:
        return array_references(self.arrays)

    def outside_inputs(self, context: FilterContext) -> object:
        return self._instance.digest()

    def decider(self, shard: ShardReader, context: FilterContext) -> Decider:
        def decide(decision: Decision) -> None:
            sample = _public(KeptSample(shard, shard.samples[decision.key], decision), self.arrays)
            given = self._instance.plugin.score(sample)
            try:
                score = float(given)
            except (TypeError, ValueError):
                raise PipelineError(
                    f"{self.kind} scored {sample.key!r} as {given!r:.200}. Return one number."
                ) from None
            if not self.fail_if_not_finite(score, decision):
                decision.scores[f"{self.label}/"] = [score]
                if not self.passes(score):
                    decision.reject("filtered", self.label)

        return decide


class PluginExport(Adapter, Export):
    """Writes a file for each shard with a user's `plugins.Export`."""

    parent = plugins.Export
    summary = "A file for each shard, written by a class of your own."
    file_format = "python"

    path: LocationText
    arrays: dict[str, ArrayRef] = {}

    @classmethod
    def _completed(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Set the kind to `plugin`. The kind names the ledgers, which must survive a class
        rename."""
        return options | {"kind": "plugin"}

    def settings(self, *without: str) -> dict[str, Any]:
        return super().settings(*without) | {"plugin": self._instance.digest()}

    def outputs(self, scope: Scope) -> Iterator[Output]:
        if samples := scope.kept():
            refs = self.arrays.values()
            rows = [
                digest_of(kept.sample.content(), kept.decision, [kept.checksums(r) for r in refs])
                for kept in samples
            ]
            name = scope.shard + self._instance.plugin.suffix
            write, order = partial(self._write, samples), samples[0].order()
            yield Output(
                name, self.content(rows), write, len(samples), digest_of(order, self.orders())
            )

    def _write(self, samples: list[KeptSample], file: BinaryIO, _: Existing | None) -> None:
        self._instance.plugin.write((_public(kept, self.arrays) for kept in samples), file)
