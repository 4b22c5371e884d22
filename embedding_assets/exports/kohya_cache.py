"""The `kohya_cache` export: the text and latent caches of kohya-ss/sd-scripts, beside each
image."""

import posixpath
import re
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, BinaryIO, Self

import numpy as np
from pydantic import model_validator

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import Name, invalid
from embedding_assets.core.references import ArrayRef, Reference
from embedding_assets.core.sample import Array, Arrays, Sample
from embedding_assets.exports.base import Existing, Export, Output, Scope, checked_path_length
from embedding_assets.exports.kohya_formats import FORMATS, SCALING_OF_A_BARE_VAE, Format
from embedding_assets.exports.npz import save_npz
from embedding_assets.store.locations import Location
from embedding_assets.store.reader import KeptSample

_TEXT_OPTIONS = "text", "clip_l", "clip_g", "t5"
_MASK_FLAGS = "apply_lg_attn_mask", "apply_t5_attn_mask"


class KohyaCache(Export):
    """Writes the text and latent caches of kohya-ss/sd-scripts beside each image.

    A recipe sets these options.
    """

    summary = "Text and latent caches for kohya-ss/sd-scripts, beside each kept image."
    file_format = "numpy"

    text: ArrayRef | None = None
    """The output of the text encoder, for a trainer that has only one, such as Lumina's."""
    clip_l: ArrayRef | None = None
    """The output of CLIP-L, for SDXL, FLUX and SD3."""
    clip_g: ArrayRef | None = None
    """The output of CLIP-G, for SDXL and SD3."""
    t5: ArrayRef | None = None
    """The output of T5, for FLUX and SD3."""
    apply_lg_attn_mask: bool = False
    """Set it if the trainer has `--apply_lg_attn_mask`. Both CLIPs then need `attention_mask:
    true`."""
    apply_t5_attn_mask: bool = False
    """Set it if the trainer has `--apply_t5_attn_mask`. T5 then needs `attention_mask: true`."""
    latents: ArrayRef | None = None
    """The output of a `vae` encoder."""
    suffix: Name
    """The trainer's name for the architecture. `sdxl`, `flux` and `sd3` give those formats, and any
    other name gives Lumina's."""
    sample: bool = True
    """Draw the latents from the VAE's distribution, with noise that is seeded by the image. With
    `false`, the mean is written."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        wanted = list(self._format.texts) if self._format else ["text"]
        listed, flags = ", ".join(f"`{o}`" for o in wanted), self._flags()
        for option in (*_TEXT_OPTIONS, *_MASK_FLAGS):
            if getattr(self, option) and option not in (*wanted, *flags):
                recipe = f"`embedding-assets init SOURCE --recipe {self.suffix}` writes them."
                raise invalid(
                    f"the trainer of `suffix: {self.suffix}` does not read this. Its text cache "
                    f"is made from {listed}. "
                    + (recipe if self._format else f"Or set `suffix` to {', '.join(FORMATS)}."),
                    option,
                )
        if (named := self._text_columns()) and (absent := [o for o in wanted if o not in named]):
            raise invalid(f"`{absent[0]}` is required, as the text cache is made from {listed}.")
        if not named and self.latents is None:
            raise invalid(f"name an encoder's output under {listed}, `latents` or both.")
        return self

    @property
    def _format(self) -> Format | None:
        return FORMATS.get(self.suffix)

    @property
    def _scales_latents(self) -> bool:
        return self._format is None or self._format.scales_latents

    def _text_columns(self) -> dict[str, ArrayRef]:
        return {option: ref for option in _TEXT_OPTIONS if (ref := getattr(self, option))}

    def _flags(self) -> dict[str, bool]:
        flags = self._format.mask_flags if self._format else []
        return {flag: getattr(self, flag) for flag in flags}

    def settings(self, *without: str) -> dict[str, Any]:
        """Return the options for a digest, with a marker if the latents are not scaled.

        The marker makes the files of earlier releases stale, because those scaled all latents.
        """
        return super().settings(*without) | ({} if self._scales_latents else {"scaled": False})

    @property
    def identity(self) -> tuple[object, ...]:
        return self.kind, self.suffix

    def references(self) -> list[Reference]:
        text = self.text and Reference(("text",), self.text, "text", ("hidden_state",))
        latents = self.latents and Reference(("latents",), self.latents, "image", ("mean", "std"))
        references = [reference for reference in (text, latents) if reference]
        for option, ref in self._text_columns().items() if self._format else ():
            arrays, settings, flag = FORMATS[self.suffix].texts[option]
            references.append(Reference((option,), ref, "text", arrays, settings))
            if "hidden_state" in arrays:
                masked = {"attention_mask": flag is not None and getattr(self, flag)}
                where = (flag or option,)
                remedy = f"Or change `{flag}`, here and in the trainer." if flag else ""
                references.append(Reference(where, ref, "text", (), masked, remedy))
        return references

    def _image_field(self, sample: Sample) -> str:
        return self.latents.field if self.latents else next(iter(sample.images))

    def claim(self, sample: Sample) -> str | None:
        """Return the image's path without its extension, which starts both caches' names."""
        image = sample.images[self._image_field(sample)]
        if image.member:
            raise PipelineError(
                "kohya_cache writes beside each image, so it needs images that are files of their "
                "own. Use a folder or table source."
            )
        stem = posixpath.splitext(posixpath.normpath(image.path))[0]
        return (
            None
            if image.problem
            else checked_path_length(stem, len(f"_0000x0000_{self.suffix}.npz"))
        )

    def review(self, claims: Mapping[str, str]) -> list[str]:
        misleading = [
            (key, claims[numbered[1]])
            for stem, key in claims.items()
            if (numbered := re.fullmatch(r"(.+)_([0-9]{0,5}|[0-9]{4,5}x[0-9]*)", stem))
            and numbered[1] in claims
        ]
        if not misleading or self.latents is None:
            return []
        return [
            f"The trainer matches cache names by prefix, so {misleading[0][0]} can be given the "
            f"size of {misleading[0][1]}. Rename one of them ({len(misleading)} such pair(s)).",
        ]

    @property
    def _latent_file(self) -> re.Pattern[str]:
        """The pattern of a latent cache's file name. Group 1 is the image's stem."""
        return re.compile(rf"(.*)_[0-9]{{4,}}x[0-9]{{4,}}_{re.escape(self.suffix)}\.npz")

    def is_shadowed(self, path: Location) -> bool:
        if not (self._format and (ending := self._format.older_file)):
            return False
        found = self._latent_file.fullmatch(path.name)
        return found is not None and (path.parent / (found[1] + ending)).exists()

    def outputs(self, scope: Scope) -> Iterator[Output]:
        def latent_files(stem: str) -> list[str]:
            """Return a stem's existing latent files.

            A folder is listed only once a run, because only a stem's own shard writes its files.
            """
            if (folder := posixpath.dirname(stem)) not in scope.memo:
                by_stem: dict[str, list[str]] = {}
                for name in (scope.folder / folder).names():
                    if found := self._latent_file.fullmatch(posixpath.join(folder, name)):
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
            elif self._format and self._text_columns():
                yield self._texts(kept, self._format, stem)
            if self.latents is not None:
                output = self._latents(kept, self.latents, stem)
                others = [path for path in latent_files(stem) if path != output.path]
                if self._format and self._format.older_file:
                    others.append(stem + self._format.older_file)
                yield output._replace(rivals=[p for p in others if (scope.folder / p).exists()])

    def _texts(self, kept: KeptSample, trainer: Format, stem: str) -> Output:
        columns, flags = self._text_columns(), self._flags()

        def write(file: BinaryIO, _: Existing | None) -> None:
            arrays = trainer.text_arrays({name: kept.arrays(ref) for name, ref in columns.items()})
            wide = {n: a.astype(np.float32) for n, a in arrays.items() if a.dtype == np.float16}
            save_npz(file, arrays | wide | {name: np.array(on) for name, on in flags.items()})

        checksums = {option: kept.checksums(ref)[0] for option, ref in columns.items()}
        return Output(
            stem + trainer.text_file, digest_of(self.code_version, checksums, flags), write
        )

    def _latents(self, kept: KeptSample, ref: ArrayRef, stem: str) -> Output:
        arrays, info = kept.arrays(ref), kept.info(ref)
        if "autoencoder" in info:
            raise PipelineError(
                f"{ref} comes from a {info['autoencoder']} autoencoder, and sd-scripts needs an "
                "AutoencoderKL. Check that encoder's `model`, or use the export `musubi_cache`."
            )
        width, height = arrays["original_size"]
        image = kept.sample.images[ref.field].digest
        basis = digest_of(self.code_version, image, info["commit"], info["basis"], self.sample)
        basis = basis if self._scales_latents else digest_of(basis, "unscaled")
        content = digest_of(basis, kept.checksums(ref))
        path = f"{stem}_{width:04d}x{height:04d}_{self.suffix}.npz"
        return Output(path, content, partial(self._write_latents, kept, ref, basis), basis=basis)

    def _write_latents(
        self, kept: KeptSample, ref: ArrayRef, basis: str, file: BinaryIO, old: Existing | None
    ) -> None:
        stored, info = kept.arrays(ref), kept.info(ref)
        # RandomState's stream is frozen, so the same image gives the same noise in any NumPy.
        noise = np.random.RandomState(list(bytes.fromhex(kept.sample.images[ref.field].digest)))
        scale, shift = (info["scaling_factor"], info["shift_factor"])
        if not self._scales_latents:
            scale, shift = 1.0, 0.0
        elif scale is None:
            scale, shift = SCALING_OF_A_BARE_VAE

        def latents(view: str) -> Array:
            values = stored[f"mean{view}"].astype(np.float64)
            if self.sample:
                values += stored[f"std{view}"] * noise.standard_normal(values.shape)
            return np.asarray(scale * (values - shift), np.float32)

        arrays = {"latents": latents(""), **{n: stored[n] for n in ("original_size", "crop_ltrb")}}
        if "mean_flipped" in stored:
            arrays["latents_flipped"] = latents("_flipped")
        if "alpha" in stored:
            arrays["alpha_mask"] = stored["alpha"].astype(np.float32) / 255
        if self._format and not self._format.names_resolution:
            save_npz(file, arrays)
            return
        ending = "_{}x{}".format(*(side // 8 for side in stored["bucket"][::-1]))
        same_image = old is not None and old.entry is not None and old.entry.basis == basis
        others = _other_resolutions(old, ending) if old and same_image else {}
        save_npz(file, others | {name + ending: array for name, array in arrays.items()})


def _other_resolutions(old: Existing, ending: str) -> Arrays:
    try:
        with old.path.open() as file, np.load(file, allow_pickle=False) as before:
            return {name: before[name] for name in before.files if not name.endswith(ending)}
    except (zipfile.BadZipFile, EOFError, ValueError):
        return {}


def _padding(kept: KeptSample, ref: ArrayRef) -> tuple[int, int]:
    """Return the padded length, which is a multiple of 8, and the padding token's id."""
    info = kept.info(ref)
    return -(-info["max_length"] // 8) * 8, info["pad_token_id"]


def _write_text(kept: KeptSample, ref: ArrayRef, file: BinaryIO, _: Existing | None) -> None:
    """Write a text cache in Lumina's format. Padding rows are zeros, which the trainer masks."""
    stored, (length, pad_id) = kept.arrays(ref), _padding(kept, ref)
    missing = length - len(stored["input_ids"])
    arrays = {
        "hidden_state": np.pad(stored["hidden_state"].astype(np.float32), ((0, missing), (0, 0))),
        "attention_mask": np.pad(stored["attention_mask"], (0, missing)),
        "input_ids": np.pad(stored["input_ids"], (0, missing), constant_values=pad_id),
    }
    save_npz(file, arrays)
