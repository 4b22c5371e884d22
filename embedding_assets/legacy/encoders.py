"""Corrections for the items that earlier releases encoded wrongly.

The first release recorded no library versions, which is how its items are recognized.
"""

import re
from collections.abc import Callable, Iterator

import ftfy

from embedding_assets.core.corrections import Correction, OldItem
from embedding_assets.encoders.base import Encoder
from embedding_assets.encoders.captioner import TransformersCaptioner
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.options import ModelOptions, TextOptions
from embedding_assets.encoders.text import TextEncoder
from embedding_assets.encoders.traits import Traits, traits_of
from embedding_assets.encoders.vae import VaeEncoder
from embedding_assets.encoders.vision import VisionEncoder

_DISTURBED_BY_ANY_PADDING = (
    *("canine", "convbert", "fnet", "funnel", "mobilebert", "nystromformer", "yoso"),
    *("siglip", "siglip2", "siglip_text_model", "siglip2_text_model"),
)
_UNMOVED_BY_LEFT_PADDING = ("bloom", "camembert", "mpnet", "roberta", "t5", "xlm-roberta", "xlnet")
"""Model types whose positions are relative, or are counted over the real tokens."""
_WITHOUT_TF32 = re.compile(r"^(cpu|mps)$|Tesla|GTX|GeForce RTX 20[678]0|Quadro|TITAN|\bT4|AMD")


def _correction(
    name: str, why: str, wrong: Callable[[OldItem], bool] = lambda _: True
) -> Correction:
    return Correction(
        name, why, lambda item: not item.failure and "versions" not in item.info and wrong(item)
    )


def corrections_of(encoder: Encoder, checkpoint: Checkpoint) -> list[Correction]:
    """Return the corrections that can apply to a model, from its settings files, without torch."""
    if isinstance(encoder, TextEncoder):
        traits = traits_of(encoder, checkpoint)
        return [*_of_texts(encoder, traits), *_of_text_settings(encoder, traits)]
    if isinstance(encoder, TransformersCaptioner):
        return [_of_captions(encoder, checkpoint)]
    if not isinstance(encoder, VisionEncoder | VaeEncoder):
        return []
    own = _of_latents(encoder) if isinstance(encoder, VaeEncoder) else ()
    return [*_of_images(encoder, traits_of(encoder, checkpoint)), *own]


def _of_texts(options: TextOptions, traits: Traits) -> Iterator[Correction]:
    ran_own_modules = traits.is_sentence_model and options.wants_own_vector
    prefix = traits.prefix(options)
    # sentence-transformers lower-cases where its own settings ask for it, but not for SigLIP 2.
    if traits.needs_lower_case and (not ran_own_modules or traits.model_type.startswith("siglip")):
        yield _correction(
            "lower_case",
            "with a text that was not lower-cased",
            lambda item: (text := prefix + item.read()) != text.lower(),
        )
    if not ran_own_modules:
        if options.prefix is None and traits.default_prompt:
            yield _correction("default_prompt", "encoded without the model's default prompt")
        return
    if traits.rotary and options.precision != "float32":
        yield _correction(
            "rotary_buffers",
            "encoded with rotary frequencies in half precision",
            lambda item: item.info["precision"] != "float32",
        )
    if traits.model_type in _DISTURBED_BY_ANY_PADDING or (
        traits.pads_left and not traits.rotary and traits.model_type not in _UNMOVED_BY_LEFT_PADDING
    ):
        yield _correction("batch_padding", "with a vector that depended on its batch's padding")


def _of_text_settings(options: TextOptions, traits: Traits) -> Iterator[Correction]:
    def is_mended(item: OldItem) -> bool:
        return bool(ftfy.fix_text(item.read()) != item.read())

    yield Correction(
        f"fix_text_{options.fix_text}".lower(),
        "with a text that `fix_text` changes",
        is_mended,
        lambda info: info.get("fix_text", False) != options.fix_text,
    )
    if traits.is_sentence_model and options.wants_own_vector:
        yield Correction(
            "whole_snapshot",
            "encoded while the download cache lacked the model's modules.json",
            lambda item: True,
            lambda info: "versions" in info and "sentence_transformers" not in info["versions"],
        )


def _of_captions(options: ModelOptions, checkpoint: Checkpoint) -> Correction:
    def is_wrong(item: OldItem) -> bool:
        settings, device = options.subfolder or "", item.info["device"]
        cache = device != "cpu" and checkpoint.read_json(settings, "generation_config.json").get(
            "cache_implementation"
        )
        has_reasoning = re.search(b"</?think>", item.arrays()["text"].tobytes())
        return device == "mps" or cache in ("static", "hybrid") or bool(has_reasoning)

    why = "with a caption that holds the model's reasoning or the prompt's last token"
    return Correction("answer_alone", why, is_wrong, lambda info: "answer_alone" not in info)


def _of_latents(options: ModelOptions) -> Iterator[Correction]:
    if options.precision == "float16":
        yield Correction(
            "force_upcast",
            "that failed in float16",
            lambda item: item.failure.startswith("not_finite"),
        )


def _of_images(options: ModelOptions, traits: Traits) -> Iterator[Correction]:
    if traits.model_type == "vit_mae":
        yield _correction("mae_patches", "encoded from shuffled, randomly masked patches")
    if options.precision == "float32":  # `auto` gives bfloat16 on every GPU that has TF32.
        yield _correction(
            "tf32",
            "encoded with TF32 convolutions, not float32",
            lambda item: not _WITHOUT_TF32.search(item.info["device"]),
        )
