"""Real architectures with random weights, saved to folders. `tiny` keeps only their structure."""

from pathlib import Path

import torch
import transformers

from benchmarks.data import WORDS

_TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def _save(folder: Path, kind: type, config: object, *others: object, dtype=torch.float32) -> str:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        kind(config).to(dtype).save_pretrained(folder)
    for other in others:
        other.save_pretrained(folder)
    return str(folder)


def _processor(side: int) -> object:
    square = {"height": side, "width": side}
    return transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=square)


def dino(folder: Path, side: int, *, tiny: bool, patch: int = 14) -> str:
    """DINOv2-large with registers."""
    shape = (
        _TINY if tiny else {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
    )
    config = transformers.Dinov2WithRegistersConfig(
        image_size=side if tiny else 518, patch_size=patch, layerscale_value=0.1, **shape
    )
    return _save(folder, transformers.Dinov2WithRegistersModel, config, _processor(side))


def vit_b32(folder: Path, *, tiny: bool) -> str:
    """CLIP's ViT-B/32 image tower."""
    config = transformers.CLIPVisionConfig(**(_TINY | {"intermediate_size": 64} if tiny else {}))
    return _save(folder, transformers.CLIPVisionModelWithProjection, config, _processor(224))


def _tokenizer() -> transformers.PreTrainedTokenizerFast:
    """It has a token for each word."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(
        models.WordLevel({word: n for n, word in enumerate(["<pad>", *WORDS])}, "<pad>")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", model_input_names=names
    )


def gemma(folder: Path, *, tiny: bool) -> str:
    """Gemma-2-2B."""
    small = _TINY | {
        "intermediate_size": 64,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "vocab_size": 256,
    }
    config = transformers.Gemma2Config(use_cache=False, **(small if tiny else {}))
    return _save(folder, transformers.Gemma2Model, config, _tokenizer(), dtype=torch.bfloat16)


def bert(folder: Path, *, tiny: bool) -> str:
    """BERT-base."""
    config = transformers.BertConfig(**(_TINY if tiny else {}))
    return _save(folder, transformers.BertModel, config, _tokenizer())


def llava(folder: Path, *, tiny: bool) -> str:
    """CLIP's ViT-B/16 before a Llama of SmolLM2-360M's shape. It writes until it is cut off."""
    tokenizer = _tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    shape = {"hidden_size": 960, "num_hidden_layers": 32, "num_attention_heads": 15}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(patch_size=16, **(_TINY if tiny else {})),
        text_config=transformers.LlamaConfig(
            vocab_size=len(tokenizer),
            intermediate_size=2560,
            pad_token_id=0,
            eos_token_id=0,
            **(_TINY if tiny else shape),
        ),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    processor = transformers.LlavaProcessor(
        _processor(224),
        tokenizer,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="<image> {{ messages[0]['content'][1]['text'] }}",
    )
    return _save(folder, transformers.LlavaForConditionalGeneration, config, processor)


def vae(folder: Path, *, tiny: bool) -> str:
    """SDXL's VAE."""
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[32] * 4 if tiny else [128, 256, 512, 512],
        layers_per_block=1 if tiny else 2,
    ).save_pretrained(folder)
    return str(folder)
