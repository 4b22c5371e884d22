# Text and latent caches for fine-tuning Wan 2.1 or 2.2 (14B) with kohya-ss/musubi-tuner.
# Trainer command: accelerate launch --mixed_precision bf16
#   src/musubi_tuner/wan_train_network.py --task t2v-14B --dit DIT_FILE
#   --network_module networks.lora_wan --timestep_sampling shift --discrete_flow_shift 3.0
#   --dataset_config DATASET_CONFIG --sdpa --mixed_precision bf16 --gradient_checkpointing
#   --output_dir output --output_name lora
name: wan
source:
  kind: folder
  path: videos
  media: video  # A still image is a video of one frame.
  # trigger_word: ohwx  # It goes before every caption that lacks it.
store: store
shard_size: 100
text_embeddings:
  text:
    model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers  # Every Wan has the same text encoder and VAE.
    subfolder: text_encoder
    # weights: models_t5_umt5-xxl-enc-bf16.pth  # A file that you hold saves that download.
    output: tokens
    max_length: 512
    fix_text: true
    clean: [html, whitespace]
    dtype: bfloat16
    empty_text: encode
# For several clips of each video, add this and write `vae/clip` under `latents` below:
# clips:
#   clip: {windows: {frames: [81], take: chunk}}  # Or head, slide or uniform.
video_embeddings:
  vae:
    kind: vae
    architecture: 3d
    model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers  # Or one file, such as wan_2.1_vae.safetensors.
    subfolder: vae
    frames: {fps: 16, max: 129}
    buckets: {resolution: [960, 544]}  # Keep it equal to the trainer's dataset config.
    dtype: bfloat16
    transform:
      exif: ignore  # As the trainer does. `apply` turns rotated photos upright.
      alpha: drop  # `white` blends transparency on white.
exports:
  musubi_cache:
    kind: musubi_cache
    path: cache
    text: text/caption
    latents: vae/video
    suffix: wan
    architecture: wan
    text_tensor: varlen_t5
    # existing: replace  # Deletes caches in that folder that this pipeline did not write.
