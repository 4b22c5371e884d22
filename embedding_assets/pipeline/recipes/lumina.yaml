# Text and latent caches for fine-tuning Lumina with kohya-ss/sd-scripts, beside each image.
# Trainer flags: --cache_latents --cache_latents_to_disk --cache_text_encoder_outputs
#   --cache_text_encoder_outputs_to_disk --network_train_unet_only --resolution 1024
#   --enable_bucket --min_bucket_reso 256 --max_bucket_reso 1024 --bucket_reso_steps 64
#   --caption_extension .txt
name: lumina
source:
  kind: folder
  path: images
  caption_extensions: [.txt, .caption]
  caption_lines: first
  caption_from_folder: true
store: store
shard_size: 1000
text_embeddings:
  gemma:
    model: google/gemma-2-2b
    # weights: gemma_2_2b_fp16.safetensors  # Takes the weights from a file that you hold.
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
    buckets: {resolution: 1024, min: 256, max: 1024, step: 64, upscale: true}
    flip: false
    alpha_mask: false
    random_crop: false  # The trainer refuses its own --random_crop with cached latents.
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
