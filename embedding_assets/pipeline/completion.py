"""Fills in the options of one section of a pipeline file that follow from another section."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from embedding_assets.encoders.text import TextEncoder
from embedding_assets.exports.kohya_cache import KohyaCache
from embedding_assets.exports.sample_list import CsvExport
from embedding_assets.filters.top_fraction import TopFraction
from embedding_assets.pipeline.spec import Spec


def complete(spec: Spec, base: Path) -> None:
    """Fill in the options that follow from other sections, changing `spec` in place.

    `base` is the folder of the pipeline file.
    """
    for name, field in spec.generated_fields.items():
        if field.origin.modality == "video":
            spec.generated_texts[name] = spec.generated_texts[name].for_videos()
    spec.source.leave_blank(
        {c.fallback_for for c in spec.generated_texts.values() if c.fallback_for}
    )
    labels = [entry.label for entry in spec.filters]
    for entry in spec.filters_in_order:
        entry.locate_files(base)
        if isinstance(entry, TopFraction) and entry.score not in labels:
            entry.take_score_from_the_source()
    if spec.splits and spec.splits.by in spec.cluster_names:
        spec.splits.follow_clusters()
    for export in spec.exports.values():
        if isinstance(export, KohyaCache):
            _clean_texts_as_sd_scripts_does(spec, export)
        elif isinstance(export, CsvExport):
            export.bind(base, spec.exports)
    for cached in ("columns", "stored_columns"):
        vars(spec).pop(cached, None)


def _clean_texts_as_sd_scripts_does(spec: Spec, export: KohyaCache) -> None:
    """Default the CLIP encoders to `fix_text`, as sd-scripts runs `ftfy.fix_text` on captions."""
    for ref in filter(None, (export.clip_l, export.clip_g)):
        encoder = spec.text_embeddings.get(name := ref.column.encoder)
        if isinstance(encoder, TextEncoder) and "fix_text" not in encoder.model_fields_set:
            spec.text_embeddings[name] = encoder.model_copy(update={"fix_text": True})


def with_the_buckets_of_musubi(data: Any) -> Any:
    """Return a pipeline file's data, with `rule: musubi` on the VAE of each `musubi_cache`.

    musubi-tuner recomputes each file's bucket, so no other rule would work. Malformed data is left
    unchanged, for validation to report.
    """
    with suppress(AttributeError, KeyError, TypeError):
        for export in data["exports"].values():
            name = str(export.get("latents")).partition("/")[0]
            for section in ("image_embeddings", "video_embeddings"):
                encoder = (data.get(section) or {}).get(name, {})
                if (export["kind"], encoder.get("kind")) == ("musubi_cache", "vae"):
                    buckets = encoder.get("buckets", {}) | {"rule": "musubi"}
                    data = data | {section: data[section] | {name: encoder | {"buckets": buckets}}}
    return data
