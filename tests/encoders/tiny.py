"""Tiny seeded models, each laid out as the hub repository that it stands for."""

import io
import json
import string

import pytest

from tests.kit.models import WIDTH, letter_tokenizer

SHAPE = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 2}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def need_the_latents_extra():
    pytest.importorskip("cv2")
    pytest.importorskip("diffusers")


def deberta(folder):
    """As microsoft/deberta-v3-xsmall: a .bin of a masked model, and only a SentencePiece file."""
    import sentencepiece
    import torch
    from transformers import DebertaV2Config, DebertaV2Model

    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([string.printable[:94], "the claim and the evidence, café"] * 5),
        model_writer=pieces,
        vocab_size=120,
        hard_vocab_limit=False,
        minloglevel=2,
        user_defined_symbols=["[MASK]"],
        pad_id=0,
        bos_id=1,
        eos_id=2,
        unk_id=3,
        pad_piece="[PAD]",
        bos_piece="[CLS]",
        eos_piece="[SEP]",
        unk_piece="[UNK]",
    )
    config = DebertaV2Config(
        vocab_size=128,
        num_hidden_layers=2,
        relative_attention=True,
        position_biased_input=False,
        position_buckets=256,
        pos_att_type="p2c|c2p",
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        initializer_range=0.2,
        **SHAPE,
    )
    config.save_pretrained(folder)
    weights = {f"deberta.{name}": w for name, w in DebertaV2Model(config).state_dict().items()}
    torch.save(weights | {"lm_predictions.bias": torch.zeros(128)}, folder / "pytorch_model.bin")
    (folder / "spm.model").write_bytes(pieces.getvalue())
    write_json(folder / "tokenizer_config.json", {"do_lower_case": False, "vocab_type": "spm"})


def swin(folder):
    """As microsoft/swinv2-base-patch4-window8-256: a classifier that gives 64 tokens."""
    from transformers import Swinv2Config, Swinv2ForImageClassification, ViTImageProcessorPil

    config = Swinv2Config(
        image_size=256,
        window_size=8,
        embed_dim=4,
        depths=[1, 1, 2, 1],
        num_heads=[1, 1, 2, 2],
        initializer_range=0.2,
    )
    Swinv2ForImageClassification(config).save_pretrained(folder)
    ViTImageProcessorPil(size={"height": 256, "width": 256}).save_pretrained(folder)


def dino_with_registers(folder):
    from transformers import (
        BitImageProcessorPil,
        Dinov2WithRegistersConfig,
        Dinov2WithRegistersModel,
    )

    config = Dinov2WithRegistersConfig(
        image_size=518,
        patch_size=14,
        hidden_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
    )
    Dinov2WithRegistersModel(config).save_pretrained(folder)
    BitImageProcessorPil(size={"shortest_edge": 256}).save_pretrained(folder)


def stable_diffusion(folder):
    """As CompVis/stable-diffusion-v1-4: `text_encoder/` with its old names, and `tokenizer/`."""
    from safetensors.torch import save_file
    from transformers import CLIPTextConfig, CLIPTextModel

    letters = string.printable[:94]
    start, end = "<|startoftext|>", "<|endoftext|>"
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "ca", start, end]
    write_json(folder / "tokenizer/vocab.json", {token: i for i, token in enumerate(tokens)})
    (folder / "tokenizer/merges.txt").write_text("#version: 0.2\nc a\n")
    special = {"bos_token": start, "eos_token": end, "pad_token": end, "unk_token": end}
    write_json(
        folder / "tokenizer/tokenizer_config.json",
        {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77, **special},
    )
    config = CLIPTextConfig(
        vocab_size=len(tokens),
        num_hidden_layers=2,
        architectures=["CLIPTextModel"],
        bos_token_id=0,
        pad_token_id=1,
        eos_token_id=2,
        **SHAPE,
    )
    config.save_pretrained(folder / "text_encoder")
    weights = {
        f"text_model.{name.removeprefix('text_model.')}": weight
        for name, weight in CLIPTextModel(config).state_dict().items()
    }
    save_file(weights, folder / "text_encoder/model.safetensors", {"format": "pt"})
    write_json(folder / "model_index.json", {"_class_name": "StableDiffusionPipeline"})


def multilingual(folder):
    """As clip-ViT-B-32-multilingual-v1: DistilBERT, mean pooling, and a dense layer to 16."""
    import torch
    from safetensors.torch import save_file
    from transformers import DistilBertConfig, DistilBertModel

    tokenizer = letter_tokenizer(64)
    config = DistilBertConfig(
        vocab_size=len(tokenizer),
        dim=WIDTH,
        hidden_dim=64,
        n_layers=2,
        n_heads=2,
        max_position_embeddings=64,
        initializer_range=0.2,
    )
    DistilBertModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    write_json(
        folder / "modules.json",
        [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(modules.items())
        ],
    )
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 48, "do_lower_case": False})
    write_json(
        folder / "1_Pooling/config.json",
        {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True},
    )
    dense = {"in_features": WIDTH, "out_features": 16, "bias": False}
    write_json(
        folder / "2_Dense/config.json",
        dense | {"activation_function": "torch.nn.modules.linear.Identity"},
    )
    save_file({"linear.weight": torch.randn(16, WIDTH)}, folder / "2_Dense/model.safetensors")


def gemma(folder):
    """As google/gemma-2-2b: a causal model whose tokenizer pads on the left. Saved in bfloat16."""
    import torch
    from transformers import Gemma2Config, Gemma2ForCausalLM

    tokenizer = letter_tokenizer(10**30, padding_side="left")
    config = Gemma2Config(
        vocab_size=len(tokenizer),
        num_hidden_layers=4,
        num_key_value_heads=1,
        head_dim=16,
        initializer_range=0.2,
        **SHAPE,
    )
    Gemma2ForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def lumina(folder):
    """As Alpha-VLLM/Lumina-Image-2.0: an AutoencoderKL with a shift, in `vae/`."""
    need_the_latents_extra()
    from diffusers import AutoencoderKL

    AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(4, 4, 8, 8),
        norm_num_groups=2,
        latent_channels=16,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
    ).save_pretrained(folder / "vae")
    write_json(folder / "model_index.json", {"_class_name": "Lumina2Pipeline"})


def siglip(folder):
    from transformers import SiglipConfig, SiglipImageProcessorPil, SiglipModel

    tokenizer = letter_tokenizer(32, model_input_names=["input_ids"])
    text = {"vocab_size": len(tokenizer), "max_position_embeddings": 32, "pad_token_id": 0}
    ids = {"bos_token_id": 2, "eos_token_id": tokenizer.eos_token_id}
    config = SiglipConfig(
        text_config={"num_hidden_layers": 2, **text, **ids, **SHAPE},
        vision_config={"num_hidden_layers": 2, "image_size": 32, "patch_size": 8, **SHAPE},
    )
    SiglipModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    SiglipImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)


def timm_vit(folder, architecture="test_vit", **preprocessing):
    """As timm saves a model for the hub, with its classifier."""
    timm = pytest.importorskip("timm")
    from timm.models._hub import save_for_hf

    model = timm.create_model(architecture, pretrained_cfg_overlay=preprocessing)
    save_for_hf(model, folder, safe_serialization=True)


def open_clip(folder, **preprocessing):
    """As the repositories that have OpenCLIP's files alone."""
    library = pytest.importorskip("open_clip")
    from safetensors.torch import save_file

    config = {
        "embed_dim": 12,
        "vision_cfg": {
            "image_size": 32,
            "layers": 2,
            "width": 16,
            "head_width": 8,
            "patch_size": 8,
        },
        "text_cfg": {"context_length": 16, "width": 16, "heads": 2, "layers": 2},
    }
    preprocessing = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25], **preprocessing}
    write_json(
        folder / "open_clip_config.json", {"model_cfg": config, "preprocess_cfg": preprocessing}
    )
    save_file(library.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
