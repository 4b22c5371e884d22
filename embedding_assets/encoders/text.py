"""Text through a transformers, sentence-transformers or OpenCLIP model."""

from typing import TYPE_CHECKING

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.core.hub import is_known_absent
from embedding_assets.encoders.base import Encoder, tower_settings, width_of
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.options import TextOptions
from embedding_assets.encoders.traits import other_library, traits_of

if TYPE_CHECKING:
    from embedding_assets.compute.device import Device
    from embedding_assets.compute.inference import Model

_QUERY_PREFIXES = {"passage: ": "query: ", "search_document: ": "search_query: "}
"""Of E5 and Nomic, whose files do not name their prompts."""


class TextEncoder(Encoder, TextOptions):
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
        longest = self.max_length or int(settings.get("max_position_embeddings", 512))
        tokens = (characters + len(self.prefix or "")) // 4 + 2
        return width_of(settings) * (longest if self.padding == "keep" else min(tokens, longest))

    def has_known_size(self, checkpoint: Checkpoint) -> bool:
        settings = tower_settings(checkpoint, self.subfolder, "text")
        return self.padding == "keep" and self.max_length is not None and "hidden_size" in settings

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
        """Without its own files, a sentence-transformers model runs as another model would."""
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
