"""Tiny seeded models of real architectures, saved to folders and loaded the ordinary way."""

import string

from filelock import FileLock

WIDTH = 32
_SHAPE = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}


class Models:
    """`models.bert` is the folder of what `bert` below saves. Each is made once for all workers."""

    def __init__(self, root):
        self._root = root

    def __getattr__(self, name):
        return self.made_by(globals()[name])

    def made_by(self, save):
        """The folder that `save(folder)` fills, with torch seeded."""
        folder = self._root / save.__name__
        with FileLock(self._root / f"{save.__name__}.lock"):
            if not folder.exists():
                import torch

                torch.manual_seed(0)
                save(folder.with_suffix(".draft"))
                folder.with_suffix(".draft").rename(folder)
        return str(folder)


def letter_tokenizer(max_length, **options):
    """A token for each character, between a start and an end token. The pad id is 0."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokens = ["<pad>", "<unk>", "<s>", *string.printable[:95], "</s>"]
    tokenizer = Tokenizer(models.WordLevel({t: i for i, t in enumerate(tokens)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", len(tokens) - 1)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_max_length=max_length,
        pad_token="<pad>",
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        **{"model_input_names": ["input_ids", "attention_mask"], **options},
    )


def bert(folder):
    from transformers import BertConfig, BertModel

    tokenizer = letter_tokenizer(64)
    config = BertConfig(
        vocab_size=len(tokenizer),
        intermediate_size=64,
        max_position_embeddings=64,
        initializer_range=0.2,
        **_SHAPE,
    )
    BertModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def dino(folder):
    from transformers import BitImageProcessorPil, Dinov2Config, Dinov2Model

    config = Dinov2Config(image_size=28, patch_size=14, initializer_range=0.2, **_SHAPE)
    Dinov2Model(config).save_pretrained(folder)
    BitImageProcessorPil(
        size={"shortest_edge": 32}, crop_size={"height": 28, "width": 28}
    ).save_pretrained(folder)


def clip(folder):
    from transformers import CLIPConfig, CLIPImageProcessorPil, CLIPModel

    tokenizer = letter_tokenizer(77)
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": tokenizer.eos_token_id}
    config = CLIPConfig(
        text_config={"vocab_size": len(tokenizer), "intermediate_size": 64, **ids, **_SHAPE},
        vision_config={"image_size": 32, "patch_size": 8, "intermediate_size": 64, **_SHAPE},
        projection_dim=16,
    )
    CLIPModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    CLIPImageProcessorPil(
        size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}
    ).save_pretrained(folder)
