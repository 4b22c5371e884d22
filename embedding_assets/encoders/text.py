"""Text through a transformers, sentence-transformers or OpenCLIP model."""

from typing import TYPE_CHECKING

from embedding_assets.core.errors import PipelineError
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

    def search_prefix(self, checkpoint: Checkpoint) -> str | None:
        if self.query_prefix is not None:
            return self.query_prefix
        traits = traits_of(self, checkpoint)
        return traits.query_prompt or _QUERY_PREFIXES.get(traits.prefix(self))

    def _load(self, checkpoint: Checkpoint, device: "Device") -> "Model":
        if other_library(self, checkpoint) == "open_clip":
            from embedding_assets.encoders.models.open_clip import OpenClipTextModel

            return OpenClipTextModel(self, checkpoint, device)
        is_sentence_model = traits_of(self, checkpoint).is_sentence_model
        if is_sentence_model and (self.pooled or self.projection is not None):
            raise PipelineError(
                f"The vector of {self.model!r} comes from its sentence-transformers modules, so "
                "`pooled` and `projection` do not apply. Remove them, and for both states and a "
                "vector list the model twice."
            )
        if self.wants_own_vector and is_sentence_model:
            from embedding_assets.encoders.models.sentence import SentenceModel

            return SentenceModel(self, checkpoint, device)
        from embedding_assets.encoders.models.text import TextModel

        return TextModel(self, checkpoint, device)
