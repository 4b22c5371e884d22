"""A tiny seeded model of any family that transformers ships, from its type's name."""

from tests.encoders.tiny import write_json
from tests.kit.models import WIDTH, letter_tokenizer

_SMALL = {
    name: value
    for names, value in {
        "hidden_size d_model dim n_embd emb_dim embedding_size pooler_hidden_size": WIDTH,
        "intermediate_size d_ff ffn_dim hidden_dim d_inner encoder_ffn_dim decoder_ffn_dim": 48,
        "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers": 2,
        "num_attention_heads num_heads n_head n_heads num_key_value_heads": 2,
        "encoder_attention_heads decoder_attention_heads": 2,
        "head_dim d_kv d_head projection_dim": 16,
        "max_position_embeddings n_positions": 64,
        "vocab_size": 99,
        "pad_token_id": 0,
        "bos_token_id cls_token_id": 2,
        "eos_token_id sep_token_id": 98,
        "image_size": 32,
        "patch_size": 8,
        "initializer_range": 0.2,
    }.items()
    for name in names.split()
}


def _small(config):
    saved = config.to_dict()
    return {n: value for n, value in _SMALL.items() if n in saved and not hasattr(saved[n], "pop")}


def save_model(folder, family, **settings):
    """Returns the model, as it is after loading it from `folder`."""
    import torch
    from transformers import AutoConfig, AutoModel

    usual = AutoConfig.for_model(family)
    towers = [name for name in ("text_config", "vision_config") if hasattr(usual, name)]
    small = _small(usual) | {name: _small(getattr(usual, name)) for name in towers}
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model(family, **small | settings)).save_pretrained(folder)
    return AutoModel.from_pretrained(folder).eval().requires_grad_(False)


def save_tokenizer(folder, **options):
    """A token for each character, whichever tokenizer the family would bring."""
    tokenizer = letter_tokenizer(48, **options)
    tokenizer.save_pretrained(folder)
    return tokenizer


def add_sentence_modules(folder, pooling="mean", **settings):
    """`settings` are those of config_sentence_transformers.json."""
    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    write_json(
        folder / "modules.json",
        [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(modules.items())
        ],
    )
    write_json(
        folder / "1_Pooling/config.json", {"embedding_dimension": WIDTH, "pooling_mode": pooling}
    )
    write_json(folder / "config_sentence_transformers.json", settings)
