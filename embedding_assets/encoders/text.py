"""Text through a transformers or sentence-transformers model."""

from typing import TYPE_CHECKING

from embedding_assets.encoders.base import Encoder, tower_settings, width_of
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.options import TextOptions

if TYPE_CHECKING:
    from embedding_assets.compute.device import Device
    from embedding_assets.compute.inference import Model


class TextEncoder(Encoder, TextOptions):
    modality = "text"

    @property
    def array_names(self) -> tuple[str, ...]:
        if self.output == "pooled":
            return ("embedding",)
        return "hidden_state", "input_ids", "attention_mask"

    def elements(self, checkpoint: Checkpoint, characters: int) -> int:
        settings = tower_settings(checkpoint, self.subfolder, "text")
        if self.output == "pooled":
            return width_of(settings)
        longest = self.max_length or int(settings.get("max_position_embeddings", 512))
        tokens = (characters + len(self.prefix or "")) // 4 + 2
        return width_of(settings) * (longest if self.padding == "keep" else min(tokens, longest))

    def _load(self, checkpoint: Checkpoint, device: "Device") -> "Model":
        modules = checkpoint.read_json(self.subfolder or "", "modules.json")
        if modules and self.wants_own_vector and not modules[0]["type"].endswith("CLIPModel"):
            from embedding_assets.encoders.models.sentence import SentenceModel

            return SentenceModel(self, checkpoint, device)
        from embedding_assets.encoders.models.text import TextModel

        return TextModel(self, checkpoint, device)
