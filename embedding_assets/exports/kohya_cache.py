"""The text and latent caches of kohya-ss/sd-scripts, beside each image."""

import posixpath
import re
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from typing import BinaryIO, Self

import numpy as np
from pydantic import model_validator

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import Name, invalid
from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.core.sample import Array, Arrays, Sample
from embedding_assets.exports.base import Existing, Export, Output, Scope
from embedding_assets.store.reader import KeptSample


class KohyaCache(Export):
    summary = "Text and latent caches for kohya-ss/sd-scripts, beside each kept image."
    file_format = "numpy"

    text: ArrayRef | None = None
    """A column of token states."""
    latents: ArrayRef | None = None
    """A column of a `vae` encoder."""
    suffix: Name
    """The trainer's name for the architecture, which ends each file's name."""
    sample: bool = True
    """Draw the latents from the VAE's distribution, seeded by the image; false gives the mean."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.text is None and self.latents is None:
            raise invalid("name a column under `text`, `latents` or both.")
        return self

    @property
    def folder(self) -> None:
        return None

    @property
    def identity(self) -> tuple[object, ...]:
        return self.kind, self.suffix

    def references(self) -> list[Reference]:
        text = self.text and Reference(("text",), self.text, "text", ("hidden_state",))
        latents = self.latents and Reference(("latents",), self.latents, "image", ("mean", "std"))
        return [reference for reference in (text, latents) if reference]

    def _image_field(self, sample: Sample) -> str:
        return self.latents.field if self.latents else next(iter(sample.images))

    def claim(self, sample: Sample) -> str | None:
        """The image's path without its extension, with which both caches' names begin."""
        image = sample.images[self._image_field(sample)]
        if image.member:
            raise PipelineError(
                "kohya_cache writes beside each image, so it needs images that are files of their "
                "own. Use a folder or table source."
            )
        return None if image.problem else posixpath.splitext(posixpath.normpath(image.path))[0]

    def review(self, claims: Mapping[str, str]) -> list[str]:
        misleading = [
            (key, claims[numbered[1]])
            for stem, key in claims.items()
            if (numbered := re.fullmatch(r"(.+)_([0-9]{0,5}|[0-9]{4,5}x[0-9]*)", stem))
            and numbered[1] in claims
        ]
        warnings = []
        if self.suffix in ("flux", "sd3", "sdxl"):
            warnings.append(
                f"kohya_cache writes Lumina's array names and scaling, which the {self.suffix} "
                "trainer does not read rightly. Let that trainer write its own caches."
            )
        if not misleading or self.latents is None:
            return warnings
        return [
            *warnings,
            f"The trainer matches cache names by prefix, so {misleading[0][0]} can be given the "
            f"size of {misleading[0][1]}. Rename one of them ({len(misleading)} such pair(s)).",
        ]

    def outputs(self, scope: Scope) -> Iterator[Output]:
        pattern = re.compile(rf"(.*)_[0-9]{{4,}}x[0-9]{{4,}}_{re.escape(self.suffix)}\.npz")

        def latent_files(stem: str) -> list[str]:
            """A folder is listed once a run, as only a stem's own shard writes its files."""
            if (folder := posixpath.dirname(stem)) not in scope.memo:
                by_stem: dict[str, list[str]] = {}
                for name in (scope.folder / folder).names():
                    if found := pattern.fullmatch(posixpath.join(folder, name)):
                        by_stem.setdefault(found[1], []).append(found[0])
                scope.memo[folder] = by_stem
            return list(scope.memo[folder].get(stem, ()))

        for kept in scope.kept():
            stem = str(self.claim(kept.sample))
            if self.text is not None:
                ref = self.text
                content = digest_of(self.code_version, kept.checksums(ref)[0], _padding(kept, ref))
                yield Output(
                    f"{stem}_{self.suffix}_te.npz", content, partial(_write_text, kept, ref)
                )
            if self.latents is not None:
                output = self._latents(kept, self.latents, stem)
                others = (path for path in latent_files(stem) if path != output.path)
                yield output._replace(rivals=[p for p in others if (scope.folder / p).exists()])

    def _latents(self, kept: KeptSample, ref: ArrayRef, stem: str) -> Output:
        arrays, info = kept.arrays(ref), kept.info(ref)
        width, height = arrays["original_size"]
        image = kept.sample.images[ref.field].digest
        basis = digest_of(self.code_version, image, info["commit"], info["basis"], self.sample)
        content = digest_of(basis, kept.checksums(ref))
        path = f"{stem}_{width:04d}x{height:04d}_{self.suffix}.npz"
        return Output(path, content, partial(self._write_latents, kept, ref, basis), basis=basis)

    def _write_latents(
        self, kept: KeptSample, ref: ArrayRef, basis: str, file: BinaryIO, old: Existing | None
    ) -> None:
        stored, info = kept.arrays(ref), kept.info(ref)
        # RandomState's stream is frozen, so the same image gives the same noise in any NumPy.
        noise = np.random.RandomState(list(bytes.fromhex(kept.sample.images[ref.field].digest)))

        def latents(view: str) -> Array:
            values = stored[f"mean{view}"].astype(np.float64)
            if self.sample:
                values += stored[f"std{view}"] * noise.standard_normal(values.shape)
            return np.asarray(info["scaling_factor"] * (values - info["shift_factor"]), np.float32)

        arrays = {"latents": latents(""), **{n: stored[n] for n in ("original_size", "crop_ltrb")}}
        if "mean_flipped" in stored:
            arrays["latents_flipped"] = latents("_flipped")
        if "alpha" in stored:
            arrays["alpha_mask"] = stored["alpha"].astype(np.float32) / 255
        ending = "_{}x{}".format(*(side // 8 for side in stored["bucket"][::-1]))
        same_image = old is not None and old.entry is not None and old.entry.basis == basis
        others = _other_resolutions(old, ending) if old and same_image else {}
        _save(file, others | {name + ending: array for name, array in arrays.items()})


def _other_resolutions(old: Existing, ending: str) -> Arrays:
    try:
        with old.path.open() as file, np.load(file, allow_pickle=False) as before:
            return {name: before[name] for name in before.files if not name.endswith(ending)}
    except (zipfile.BadZipFile, EOFError, ValueError):
        return {}


def _padding(kept: KeptSample, ref: ArrayRef) -> tuple[int, int]:
    """The padded length, a multiple of 8, and the id to pad with."""
    info = kept.info(ref)
    return -(-info["max_length"] // 8) * 8, info["pad_token_id"]


def _write_text(kept: KeptSample, ref: ArrayRef, file: BinaryIO, _: Existing | None) -> None:
    """Rows past those stored are zeros; the trainer masks them."""
    stored, (length, pad_id) = kept.arrays(ref), _padding(kept, ref)
    missing = length - len(stored["input_ids"])
    arrays = {
        "hidden_state": np.pad(stored["hidden_state"].astype(np.float32), ((0, missing), (0, 0))),
        "attention_mask": np.pad(stored["attention_mask"], (0, missing)),
        "input_ids": np.pad(stored["input_ids"], (0, missing), constant_values=pad_id),
    }
    _save(file, arrays)


def _save(file: BinaryIO, arrays: Arrays) -> None:
    """An uncompressed .npz with no time in it, so that equal arrays give equal bytes."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
