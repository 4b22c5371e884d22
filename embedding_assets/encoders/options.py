"""The options that both an encoder and its loaded model read."""

from typing import Literal, Self, TypeAlias

from pydantic import JsonValue, NonNegativeInt, PositiveInt, field_validator, model_validator

from embedding_assets.core.dtypes import Dtype
from embedding_assets.core.options import OneOrMore, Options, PathText, invalid

Architecture: TypeAlias = Literal["2d", "3d", "flux2"]
"""The kinds of autoencoder."""


class ModelOptions(Options):
    """The options that say which model to load and how to run it."""

    kind: str
    """Which kind of encoder this is."""
    model: str
    """The model's name on the Hugging Face hub, or a local folder."""
    revision: str | None = None
    """A branch, tag or commit of the model. By default, the store pins the commit that it finds at
    first use."""
    subfolder: PathText | None = None
    """The folder inside the model's repository, such as `text_encoder` or `vae`."""
    fields: OneOrMore[str] | None = None
    """The fields to encode. By default they are all fields of the encoder's type. A field of
    chunks, of clips or of generated captions takes the place of the field that it comes from."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of the computation. `auto` is bfloat16 on a GPU that has it, and otherwise
    float32. `float32` never uses TF32 or a caller's autocast."""
    dtype: Dtype = "float32"
    """The type in which the numbers are stored. Python reads `bfloat16` as float32."""
    trust_remote_code: bool = False
    """Allow the model's repository to run its own Python code."""
    only: Literal["all", "kept"] = "all"
    """With `kept`, the encoder runs after all filters, and only on the samples that they kept. No
    filter can then read its output."""

    def folders(self) -> list[str]:
        """Return the folders of the model's repository that this encoder reads."""
        return [self.subfolder or ""]


class Output(ModelOptions):
    """The options that say what to take from a transformer."""

    output: Literal["pooled", "tokens"] = "pooled"
    """`pooled` stores the model's own vector: its joint-space vector, the result of its
    sentence-transformers modules, or `pooler_output`. `tokens` stores the hidden states."""
    pooling: Literal["model", "cls", "mean", "last"] = "model"
    """How to make a vector from the hidden states, for a model that has no vector of its own.
    `model` takes the model's own."""
    layer: int = -1
    """The layer whose states are used, with `output: tokens` or `pooling`. -1 is
    `last_hidden_state`, and -2 is `hidden_states[-2]`. Later layers are not run."""
    normalize: bool = False
    """Scale each vector to unit length."""
    library: Literal["auto", "open_clip"] = "auto"
    """Which library's files to load from a repository that has several. `auto` takes OpenCLIP's
    only if there are no others."""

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
    """The options that say how a text reaches its model."""

    max_length: PositiveInt | None = None
    """Longer texts are truncated to this many tokens. By default it is the model's own limit."""
    prefix: str | None = None
    """Words to put before each text. By default they are a sentence-transformers model's default
    prompt, if it has one."""
    query_prefix: str | None = None
    """Words to put before a search query, in place of `prefix`. The default is the model's `query`
    prompt. Without one, `passage: ` gives `query: `, `search_document: ` gives `search_query: `,
    and any other `prefix` is used as it is. Changing it computes nothing."""
    padding: Literal["trim", "keep"] = "trim"
    """With `output: tokens`, `trim` stores only the real tokens. `keep` stores all `max_length`
    rows as a padded pass gives them, for a trainer that reads them without a mask."""
    attention_mask: bool | None = None
    """Whether the model is given an attention mask. By default it is if the tokenizer makes one. A
    diffusion pipeline's CLIP gets one only if its config sets `use_attention_mask`."""
    tokenizer_subfolder: PathText | None = None
    """The folder of the tokenizer. By default it is `subfolder`, or `tokenizer` if that is
    `text_encoder`."""
    empty_text: Literal["skip", "encode"] = "skip"
    """`skip` filters a sample with no text as `no_text`. `encode` encodes the empty text."""
    pad_token_id: NonNegativeInt | None = None
    """The token to pad with. By default it is the tokenizer's."""
    pooled: bool = False
    """With `output: tokens`, also store the model's own vector as the array `pooled`."""
    projection: bool | None = None
    """Whether a CLIP's vector, which is its last state at the first end token, is projected. By
    default it is if the model was saved with a projection."""
    fix_text: bool = False
    """Clean each text with `ftfy.fix_text`, which straightens curly quotes and decodes `&amp;`. A
    `kohya_cache` export turns this on for its CLIPs, as that trainer does."""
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
        """Return the model's folder and the tokenizer's, which diffusers keeps apart."""
        folder = self.subfolder or ""
        return [folder, self.tokenizer_subfolder or folder.replace("text_encoder", "tokenizer")]
