"""Reads from a checkpoint's settings files how the model must be run, without importing torch."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.libraries import require
from embedding_assets.encoders.options import ModelOptions, TextOptions

_TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json"),
    *("vocab.txt", "vocab.json", "spiece.model"),
)


class Traits(NamedTuple):
    """The facts from a model's settings files that affect how the model is run."""

    model_type: str
    is_sentence_model: bool = False
    """Whether the model has sentence-transformers modules of its own to run."""
    rotary: bool = False
    pads_left: bool = False
    """Whether the tokenizer pads on the left. Reliable only for a sentence model that is not
    rotary."""
    needs_lower_case: bool = False
    """Whether the model was trained on lower-case text, although its tokenizer keeps capitals."""
    default_prompt: str = ""
    query_prompt: str = ""

    def prefix(self, options: TextOptions) -> str:
        """Return the prefix for stored texts: the `prefix` option, or the model's default
        prompt."""
        return self.default_prompt if options.prefix is None else options.prefix


def traits_of(options: ModelOptions, checkpoint: Checkpoint, *, keep: bool = False) -> Traits:
    """Return a model's traits. With `keep`, save them in the store, so that later runs need neither
    the hub nor its download cache."""
    question = (
        Traits._fields,
        isinstance(options, TextOptions),
        options.folders(),
        *[checkpoint.names] * checkpoint.was_completed,
    )
    known = checkpoint.fact(question, (lambda: list(_read(options, checkpoint))) if keep else None)
    return Traits(*known) if known else _read(options, checkpoint)


def other_library(options: ModelOptions, checkpoint: Checkpoint) -> str | None:
    """Return `timm` or `open_clip` if the model needs that library, and otherwise None. Raise if
    the library is not installed."""
    config = checkpoint.read_json(checkpoint.backbone(options.subfolder), "config.json")
    library = "timm" if "pretrained_cfg" in config else None
    if library := "open_clip" if checkpoint.is_open_clip else library:
        require(library, options.model)
    return library


def tokenizer_folder(options: TextOptions, checkpoint: Checkpoint) -> str | None:
    usual = checkpoint.backbone(options.subfolder), *options.folders(), ""
    folders = [options.tokenizer_subfolder] if options.tokenizer_subfolder else usual
    return next((f for f in folders if any(checkpoint.has(f, n) for n in _TOKENIZER_FILES)), None)


def _read(options: ModelOptions, checkpoint: Checkpoint) -> Traits:
    top, backbone = options.subfolder or "", checkpoint.backbone(options.subfolder)
    config = checkpoint.read_json(backbone, "config.json")
    model_type = config.get("model_type", "")
    if not isinstance(options, TextOptions):
        return Traits(model_type)
    folder = tokenizer_folder(options, checkpoint) or ""
    tokenizer = checkpoint.read_json(folder, "tokenizer_config.json")
    modules = checkpoint.read_json(top, "modules.json")
    is_sentence_model = bool(modules) and not modules[0]["type"].endswith("CLIPModel")
    rotary = bool(re.search(r'["_](rope|rotary)["_]|"llama"', json.dumps(config)))
    side = tokenizer.get("padding_side")
    if side is None and is_sentence_model and not rotary:
        side = (checkpoint.read_json(folder, "tokenizer.json").get("padding") or {}).get(
            "direction"
        )
    asked = checkpoint.read_json(backbone, "sentence_bert_config.json").get("do_lower_case")
    sentence = checkpoint.read_json(top, "config_sentence_transformers.json") if modules else {}
    prompts = sentence.get("prompts") or {}
    return Traits(
        model_type,
        is_sentence_model,
        rotary,
        pads_left=str(side).lower() == "left",
        needs_lower_case=_is_cased_siglip(model_type, tokenizer)
        or bool(asked and not tokenizer.get("do_lower_case")),
        default_prompt=prompts.get(sentence.get("default_prompt_name")) or "",
        query_prompt=prompts.get("query") or "",
    )


def overflows_float16(vae_config: Mapping[str, Any]) -> bool:
    """Return whether a VAE must run in float32 instead of float16.

    `force_upcast` is on by default in diffusers, whose pipelines heed it only for VAEs with four
    latent channels.
    """
    return bool(vae_config.get("force_upcast", True)) and vae_config.get("latent_channels", 4) == 4


def _is_cased_siglip(model_type: str, tokenizer: dict[str, Any]) -> bool:
    """Return whether this is a SigLIP 2 model whose tokenizer wrongly keeps capitals.

    SigLIP 2 at a fixed resolution is saved as `siglip`, with Gemma's tokenizer, which ignores
    `do_lower_case`. transformers substitutes the right tokenizer only for the type `siglip2`.
    """
    name = tokenizer.get("tokenizer_class") or "Siglip"
    return (
        model_type in ("siglip", "siglip_text_model", "siglip2_text_model")
        and not name.startswith("Siglip")
        and bool(tokenizer.get("do_lower_case", name.startswith("Gemma")))
    )
