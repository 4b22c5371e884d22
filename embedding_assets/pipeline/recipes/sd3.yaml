# Text and latent caches for fine-tuning SD3 and SD3.5 with kohya-ss/sd-scripts, beside each image.
# Trainer flags: --cache_latents --cache_latents_to_disk --cache_text_encoder_outputs
#   --cache_text_encoder_outputs_to_disk --network_train_unet_only --t5xxl_max_token_length 256
#   --resolution 1024 --enable_bucket --min_bucket_reso 256 --max_bucket_reso 1024
#   --bucket_reso_steps 64 --caption_extension .txt
name: sd3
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
    model: stabilityai/stable-diffusion-3.5-medium
    subfolder: text_encoder
    # weights: clip_l.safetensors  # Takes the weights from a file that you hold.
    output: tokens
    layer: -2
    padding: keep  # The trainer reads the pad rows.
    attention_mask: false
    max_length: 77
    pooled: true  # The vector too, from the same pass.
    projection: true
    empty_text: encode
  clip_g:
    model: stabilityai/stable-diffusion-3.5-medium
    subfolder: text_encoder_2
    # weights: clip_g.safetensors
    # The trainer's tokenizer: CLIP-L's, padding with 0. `tokenizer_2` reads `!` as padding.
    tokenizer_subfolder: tokenizer
    pad_token_id: 0
    output: tokens
    layer: -2
    padding: keep  # The trainer reads the pad rows.
    attention_mask: false
    max_length: 77
    pooled: true  # The vector too, from the same pass.
    projection: true
    empty_text: encode
  t5:
    model: stabilityai/stable-diffusion-3.5-medium
    subfolder: text_encoder_3
    # weights: t5xxl_fp16.safetensors
    output: tokens
    max_length: 256
    padding: keep  # The trainer reads the pad rows.
    attention_mask: false
    empty_text: encode
image_embeddings:
  vae:
    kind: vae
    model: stabilityai/stable-diffusion-3.5-medium  # Or one file, such as a checkpoint.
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
    t5: t5/caption
    latents: vae/image
    suffix: sd3
    apply_lg_attn_mask: false  # As the trainer's flag, and `attention_mask` of both CLIPs.
    apply_t5_attn_mask: false  # As the trainer's flag, and `attention_mask` of t5.
    sample: true  # `false` exports the mean.
    # existing: replace  # Replaces caches that the trainer wrote itself.
