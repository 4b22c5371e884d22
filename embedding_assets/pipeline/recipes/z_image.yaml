# Text and latent caches for fine-tuning Z-Image with kohya-ss/musubi-tuner.
# Trainer command: accelerate launch --mixed_precision bf16
#   src/musubi_tuner/zimage_train_network.py --dit DIT_FILE
#   --network_module networks.lora_zimage --timestep_sampling shift --discrete_flow_shift 2.0
#   --dataset_config DATASET_CONFIG --sdpa --mixed_precision bf16 --gradient_checkpointing
#   --output_dir output --output_name lora
name: z_image
source:
  kind: folder
  path: images
  # trigger_word: ohwx  # It goes before every caption that lacks it.
store: store
shard_size: 1000
text_embeddings:
  text:
    model: Tongyi-MAI/Z-Image
    subfolder: text_encoder
    # weights: qwen_3_4b.safetensors  # A file that you hold saves that download.
    output: tokens
    chat_template: {enable_thinking: true}
    layer: -2
    max_length: 512
    dtype: bfloat16
    empty_text: encode
image_embeddings:
  vae:
    kind: vae
    architecture: 2d
    model: Tongyi-MAI/Z-Image  # Or one file, such as ae.safetensors.
    subfolder: vae
    buckets: {resolution: [1024, 1024]}  # Keep it equal to the trainer's dataset config.
    precision: float32
    transform:
      exif: ignore  # As the trainer does. `apply` turns rotated photos upright.
      alpha: drop  # `white` blends transparency on white.
exports:
  musubi_cache:
    kind: musubi_cache
    path: cache
    text: text/caption
    latents: vae/image
    suffix: zi
    architecture: z_image
    text_tensor: varlen_llm_embed
    # existing: replace  # Deletes caches in that folder that this pipeline did not write.
