# Text and latent caches for fine-tuning FLUX.1 with kohya-ss/sd-scripts, beside each image.
# Trainer flags: --cache_latents --cache_latents_to_disk --cache_text_encoder_outputs
#   --cache_text_encoder_outputs_to_disk --network_train_unet_only --t5xxl_max_token_length 512
#   --resolution 1024 --enable_bucket --min_bucket_reso 256 --max_bucket_reso 1024
#   --bucket_reso_steps 64 --caption_extension .txt
name: flux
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
    model: black-forest-labs/FLUX.1-dev
    subfolder: text_encoder
    # weights: clip_l.safetensors  # Takes the weights from a file that you hold.
    projection: false
    max_length: 77
    empty_text: encode
  t5:
    model: black-forest-labs/FLUX.1-dev
    subfolder: text_encoder_2
    # weights: t5xxl_fp16.safetensors
    output: tokens
    max_length: 512  # 256 for schnell.
    padding: keep  # The trainer reads the pad rows.
    attention_mask: false
    empty_text: encode
image_embeddings:
  vae:
    kind: vae
    model: black-forest-labs/FLUX.1-dev  # Or one file, such as ae.safetensors.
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
    t5: t5/caption
    latents: vae/image
    suffix: flux
    apply_t5_attn_mask: false  # As the trainer's flag, and `attention_mask` of t5.
    sample: true  # `false` exports the mean.
    # existing: replace  # Replaces caches that the trainer wrote itself.
