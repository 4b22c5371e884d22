"""The text encoder, for transformers, sentence-transformers and OpenCLIP models."""

from pathlib import Path
from typing import TYPE_CHECKING

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.core.hub import is_known_absent
from embedding_assets.encoders.base import Encoder, tower_settings, width_of
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.options import TextOptions
from embedding_assets.encoders.traits import other_library, tokenizer_folder, traits_of
from embedding_assets.encoders.weight_files import with_weights
from embedding_assets.store.store import Store

if TYPE_CHECKING:
    from embedding_assets.compute.device import Device
    from embedding_assets.compute.inference import Model

_QUERY_PREFIXES = {"passage: ": "query: ", "search_document: ": "search_query: "}
"""The query prefix for each document prefix of E5 and Nomic, whose files name no prompts."""


class TextEncoder(Encoder, TextOptions):
    """Encodes texts with a model of transformers, sentence-transformers or OpenCLIP."""

    modality = "text"

    @property
    def array_names(self) -> tuple[str, ...]:
        if self.output == "pooled":
            return ("embedding",)
        return "hidden_state", *["pooled"] * self.pooled, "input_ids", "attention_mask"

    def elements(self, checkpoint: Checkpoint, characters: int) -> int:
        settings = tower_settings(checkpoint, self.subfolder, "text")
        if self.output == "pooled":
            return width_of(settings)
        longest = (
            self.max_token_length
            or self.max_length
            or int(settings.get("max_position_embeddings", 512))
        )
        tokens = (characters + len(self.prefix or "")) // 4 + 2
        return (
            width_of(settings)
            * len(self.layers or [0])
            * (longest if self.padding == "keep" else min(tokens, longest))
        )

    def has_known_size(self, checkpoint: Checkpoint) -> bool:
        settings = tower_settings(checkpoint, self.subfolder, "text")
        return self.padding == "keep" and self.max_length is not None and "hidden_size" in settings

    def resolve(self, base: Path, store: Store | None) -> Checkpoint:
        checkpoint = super().resolve(base, store)
        if self._is_customised:
            traits = traits_of(self, checkpoint)
            if checkpoint.is_open_clip or (traits.is_sentence_model and self.wants_own_vector):
                raise PipelineError(
                    f"{self.model!r} runs through its own library, so `weights`, `clean`, "
                    "`template`, `chat_template`, `drop_rows`, `layers` and `max_token_length` do "
                    "not apply. Remove them; `prefix` puts words before each text."
                )
            if self.max_token_length and "clip" not in traits.model_type:
                raise PipelineError(
                    f"`max_token_length` is for CLIP, and {self.model!r} is a {traits.model_type} "
                    "model. Set `max_length` instead."
                )
        if self.chat_template is not None and not self._has_a_chat_template(checkpoint):
            raise PipelineError(
                f"The tokenizer of {self.model!r} has no chat template. Check `model:` and "
                "`tokenizer_subfolder:`, or write the words out under `template`."
            )
        return with_weights(checkpoint, self.weights, base) if self.weights else checkpoint

    @property
    def _is_customised(self) -> bool:
        own = self.weights, self.clean, self.template, self.drop_rows, self.layers
        return any(own) or bool(self.max_token_length) or self.chat_template is not None

    def _has_a_chat_template(self, checkpoint: Checkpoint) -> bool:
        def look() -> bool:
            folder = tokenizer_folder(self, checkpoint) or ""
            saved = checkpoint.read_json(folder, "tokenizer_config.json")
            return checkpoint.has(folder, "chat_template.jinja") or bool(saved.get("chat_template"))

        return bool(checkpoint.fact(("chat template", self.folders()), look))

    def search_prefix(self, checkpoint: Checkpoint) -> str | None:
        if self.query_prefix is not None:
            return self.query_prefix
        traits = traits_of(self, checkpoint)
        return traits.query_prompt or _QUERY_PREFIXES.get(traits.prefix(self))

    def _load(self, checkpoint: Checkpoint, device: "Device") -> "Model":
        if other_library(self, checkpoint) == "open_clip":
            from embedding_assets.encoders.models.open_clip import OpenClipTextModel

            return OpenClipTextModel(self, checkpoint, device)
        self._refuse_a_partial_snapshot(checkpoint)
        is_sentence_model = traits_of(self, checkpoint).is_sentence_model
        if is_sentence_model and (self.pooled or self.projection is not None or self.fix_text):
            raise PipelineError(
                f"The vector of {self.model!r} comes from its sentence-transformers modules, so "
                "`pooled`, `projection` and `fix_text` do not apply. Remove them, and for both "
                "states and a vector list the model twice."
            )
        if self.wants_own_vector and is_sentence_model:
            from embedding_assets.encoders.models.sentence import SentenceModel

            return SentenceModel(self, checkpoint, device)
        from embedding_assets.encoders.models.text import TextModel

        return TextModel(self, checkpoint, device)

    def _refuse_a_partial_snapshot(self, checkpoint: Checkpoint) -> None:
        """Raise if the offline download cache may lack the model's sentence-transformers files.
        Without those files, the model would load as a plain transformer and give other vectors."""
        if (
            not checkpoint.is_partial
            or self.subfolder
            or "text_config" in checkpoint.read_json("", "config.json")
        ):
            return
        needed = [
            "modules.json",
            *["sentence_bert_config.json"] * checkpoint.has("", "modules.json"),
        ]
        for name in needed:
            if not checkpoint.has("", name) and not is_known_absent(
                checkpoint.name, checkpoint.identity, name
            ):
                raise EmbeddingAssetsError(
                    f"The hub cannot be reached, and the download cache may hold only a part of "
                    f"{self.model!r}: it does not show whether the model has a {name}. Run once "
                    f"with the network, or fetch all of it with `hf download {checkpoint.name}`."
                )
