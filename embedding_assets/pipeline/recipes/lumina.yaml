# Text and latent caches for fine-tuning Lumina with kohya-ss/sd-scripts, beside each image.
name: lumina
source:
  kind: folder
  path: images
  caption_lines: first
  caption_from_folder: true
store: store
shard_size: 1000
text_embeddings:
  gemma:
    model: google/gemma-2-2b
    output: tokens
    layer: -2
    max_length: 256
    empty_text: encode
    # With a system prompt, which must be the trainer's:
    # prefix: "You are an assistant that draws what it is told. <Prompt Start> "
image_embeddings:
  vae:
    kind: vae
    model: Alpha-VLLM/Lumina-Image-2.0
    subfolder: vae
    buckets: {resolution: 1024, min: 256, max: 2048, step: 64, upscale: true}
    flip: false
    alpha_mask: false
    random_crop: false
    transform:
      exif: ignore  # As the trainer does. `apply` turns rotated photos upright.
      alpha: drop  # `white` blends transparency on white.
exports:
  kohya_cache:
    kind: kohya_cache
    text: gemma/caption
    latents: vae/image
    suffix: lumina
    sample: true  # `false` exports the mean.
    # existing: replace  # Replaces caches that the trainer wrote itself.
