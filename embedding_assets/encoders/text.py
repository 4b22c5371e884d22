"""Text through a transformers or sentence-transformers model."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import PositiveInt, model_validator

from embedding_assets.core.options import PathText, invalid
from embedding_assets.encoders.base import Encoder, Output, tower_settings, width_of
from embedding_assets.encoders.checkpoints import Checkpoint

if TYPE_CHECKING:
    from embedding_assets.compute.device import Device
    from embedding_assets.compute.inference import Model


class TextEncoder(Encoder, Output):
    modality = "text"

    max_length: PositiveInt | None = None
    prefix: str | None = None
    """Unset, a sentence-transformers model's default prompt, or else nothing."""
    padding: Literal["trim", "keep"] = "trim"
    attention_mask: bool | None = None
    """Unset, a mask is passed if the tokenizer makes one; but not to a diffusion pipeline's CLIP
    text encoder, unless its config sets `use_attention_mask`."""
    tokenizer_subfolder: PathText | None = None
    empty_text: Literal["skip", "encode"] = "skip"

    @model_validator(mode="after")
    def _check_padding(self) -> Self:
        if self.padding == "keep" and self.output != "tokens":
            raise invalid("applies only with `output: tokens`.", "padding")
        return self

    @property
    def array_names(self) -> tuple[str, ...]:
        if self.output == "pooled":
            return ("embedding",)
        return "hidden_state", "input_ids", "attention_mask"

    def folders(self) -> list[str]:
        """The model's folder, and then where diffusers keeps its tokenizer."""
        folder = self.subfolder or ""
        return [folder, self.tokenizer_subfolder or folder.replace("text_encoder", "tokenizer")]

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
