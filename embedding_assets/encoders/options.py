"""The options that both an encoder and its loaded model read."""

from typing import Literal, Self, TypeAlias

from pydantic import JsonValue, NonNegativeInt, PositiveInt, field_validator, model_validator

from embedding_assets.core.dtypes import Dtype
from embedding_assets.core.options import OneOrMore, Options, PathText, invalid

Architecture: TypeAlias = Literal["2d", "3d", "flux2"]
"""The kinds of autoencoder."""


class ModelOptions(Options):
    kind: str
    model: str
    revision: str | None = None
    subfolder: PathText | None = None
    fields: OneOrMore[str] | None = None
    """Unset, every field of the encoder's modality."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    dtype: Dtype = "float32"
    trust_remote_code: bool = False
    only: Literal["all", "kept"] = "all"
    """`kept` runs it after the filters, on what they kept."""

    def folders(self) -> list[str]:
        """The folders of the repository that this encoder reads."""
        return [self.subfolder or ""]


class Output(ModelOptions):
    """What to take from a transformer."""

    output: Literal["pooled", "tokens"] = "pooled"
    pooling: Literal["model", "cls", "mean", "last"] = "model"
    """`model` is the model's own vector. The others are for a model that has none."""
    layer: int = -1
    normalize: bool = False
    library: Literal["auto", "open_clip"] = "auto"
    """`auto` takes OpenCLIP's files only from a repository that has no others."""

    @model_validator(mode="after")
    def _check_output(self) -> Self:
        if self.output == "tokens" and self.pooling != "model":
            raise invalid("applies only with `output: pooled`.", "pooling")
        if self.wants_own_vector and self.layer != -1:
            raise invalid("applies only with `output: tokens`, or with `pooling`.", "layer")
        return self

    @property
    def wants_own_vector(self) -> bool:
        return self.output == "pooled" and self.pooling == "model"


class TextOptions(Output):
    max_length: PositiveInt | None = None
    prefix: str | None = None
    """Unset, a sentence-transformers model's default prompt, or else nothing."""
    query_prefix: str | None = None
    """For a search query, in place of `prefix`. No stored value depends on it."""
    padding: Literal["trim", "keep"] = "trim"
    attention_mask: bool | None = None
    """Unset, a mask is passed if the tokenizer makes one; but not to a diffusion pipeline's CLIP
    text encoder, unless its config sets `use_attention_mask`."""
    tokenizer_subfolder: PathText | None = None
    empty_text: Literal["skip", "encode"] = "skip"
    pad_token_id: NonNegativeInt | None = None
    """Unset, the tokenizer's."""
    pooled: bool = False
    """With `output: tokens`, also store the model's own vector, from the same pass."""
    projection: bool | None = None
    """Whether a CLIP's own vector, its last state at the first end token, is projected. Unset, it
    is if the checkpoint has a projection."""
    fix_text: bool = False
    """Pass each text through `ftfy.fix_text`. It is on for the CLIPs of a `kohya_cache` export."""
    clean: OneOrMore[Literal["html", "whitespace"]] | None = None
    """Further cleaning, after `fix_text`. `html` replaces character references such as `&amp;`,
    twice over. `whitespace` turns each run of white space into one space, and trims the ends."""
    template: str | None = None
    """Words to put around each text, with `{text}` where the text goes."""
    chat_template: dict[str, JsonValue] | None = None
    """Put each text into the model's chat template, as one message of the user. The mapping holds
    the template's variables, such as `{enable_thinking: false}`, and may be empty."""
    drop_rows: NonNegativeInt = 0
    """With `output: tokens`, leave out this many rows at the start, such as a template's."""
    layers: OneOrMore[int] | None = None
    """With `output: tokens`, store the states of these layers side by side, in place of `layer`."""
    max_token_length: Literal[150, 225] | None = None
    """For CLIP, read this many tokens in windows of 75, as sd-scripts does with its flag of the
    same name. The states of the windows are joined, and the vector is the first window's."""
    weights: PathText | None = None
    """A single .safetensors or .pth file to take the weights from, or the first file of a split
    one. `model` then gives only the config and the tokenizer."""

    @field_validator("chat_template", mode="before")
    @classmethod
    def _take_a_switch(cls, value: object) -> object:
        return {} if value is True else None if value is False else value

    @model_validator(mode="after")
    def _check_wrapping(self) -> Self:
        if self.template is not None and self.template.count("{text}") != 1:
            raise invalid("it must hold `{text}` once, where the text goes.", "template")
        for option in ("drop_rows", "layers"):
            if getattr(self, option) and self.output != "tokens":
                raise invalid("applies only with `output: tokens`.", option)
        if self.layers and (self.layer != -1 or self.pooled):
            raise invalid("cannot be used together with `layer` or `pooled`.", "layers")
        if self.max_token_length and (self.padding != "keep" or self.attention_mask):
            problem = "it needs `output: tokens` and `padding: keep`, and no attention mask."
            raise invalid(problem, "max_token_length")
        return self

    @model_validator(mode="after")
    def _check_padding(self) -> Self:
        if self.padding == "keep" and self.output != "tokens":
            raise invalid("applies only with `output: tokens`.", "padding")
        if self.pooled and self.output != "tokens":
            raise invalid("applies only with `output: tokens`.", "pooled")
        if self.projection is not None and not (self.pooled or self.wants_own_vector):
            raise invalid(
                "applies only to the model's own vector. Set `pooled: true`.", "projection"
            )
        return self

    def folders(self) -> list[str]:
        """The model's folder, and then where diffusers keeps its tokenizer."""
        folder = self.subfolder or ""
        return [folder, self.tokenizer_subfolder or folder.replace("text_encoder", "tokenizer")]
