# Text and latent caches for fine-tuning SDXL with kohya-ss/sd-scripts, beside each image.
# Trainer flags: --cache_latents --cache_latents_to_disk --cache_text_encoder_outputs
#   --cache_text_encoder_outputs_to_disk --network_train_unet_only
#   --resolution 1024 --enable_bucket --min_bucket_reso 256 --max_bucket_reso 1024
#   --bucket_reso_steps 64 --caption_extension .txt
name: sdxl
source:
  kind: folder
  path: images
  caption_extensions: [.txt, .caption]
  caption_lines: first
  caption_from_folder: true
store: store
shard_size: 1000
text_embeddings:  # Each `model` is a hub name or a diffusers folder.
  clip_l:
    model: stabilityai/stable-diffusion-xl-base-1.0
    subfolder: text_encoder
    output: tokens
    layer: -2
    padding: keep  # The trainer reads the pad rows.
    attention_mask: false
    max_length: 77
    # max_token_length: 225  # Set it on both CLIPs, and as the trainer's --max_token_length.
    # weights: checkpoint.safetensors  # Takes the weights from a file that you hold.
    empty_text: encode
  clip_g:
    model: stabilityai/stable-diffusion-xl-base-1.0
    subfolder: text_encoder_2
    # The trainer's tokenizer: CLIP-L's, padding with 0. `tokenizer_2` reads `!` as padding.
    tokenizer_subfolder: tokenizer
    pad_token_id: 0
    output: tokens
    layer: -2
    padding: keep  # The trainer reads the pad rows.
    attention_mask: false
    max_length: 77
    # max_token_length: 225  # Set it on both CLIPs, and as the trainer's --max_token_length.
    # weights: checkpoint.safetensors  # Takes the weights from a file that you hold.
    pooled: true  # The vector too, from the same pass.
    projection: true
    empty_text: encode
image_embeddings:
  vae:
    kind: vae
    model: stabilityai/stable-diffusion-xl-base-1.0  # Or one file, such as a checkpoint.
    subfolder: vae
    # `resolution` may also be [width, height].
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
    clip_l: clip_l/caption
    clip_g: clip_g/caption
    latents: vae/image
    suffix: sdxl
    sample: true  # `false` exports the mean.
    # existing: replace  # Replaces caches that the trainer wrote itself.
