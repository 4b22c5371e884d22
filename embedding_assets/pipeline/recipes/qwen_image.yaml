# Text and latent caches for fine-tuning Qwen-Image with kohya-ss/musubi-tuner.
# Trainer command: accelerate launch --mixed_precision bf16
#   src/musubi_tuner/qwen_image_train_network.py --dit DIT_FILE
#   --network_module networks.lora_qwen_image --timestep_sampling shift --discrete_flow_shift 2.2
#   --dataset_config DATASET_CONFIG --sdpa --mixed_precision bf16 --gradient_checkpointing
#   --output_dir output --output_name lora
name: qwen_image
source:
  kind: folder
  path: images
  # trigger_word: ohwx  # It goes before every caption that lacks it.
store: store
shard_size: 1000
text_embeddings:
  text:
    model: Qwen/Qwen-Image
    subfolder: text_encoder
    # weights: qwen_2.5_vl_7b.safetensors  # A file that you hold saves that download.
    output: tokens
    template: "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture,
      quantity, text, spatial relationships of the objects and background:<|im_end|>\n\
      <|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    drop_rows: 34  # The template's tokens before the caption.
    max_length: 1058
    dtype: bfloat16
    empty_text: encode
image_embeddings:
  vae:
    kind: vae
    architecture: 3d
    model: Qwen/Qwen-Image  # Or one file, such as qwen_image_vae.safetensors.
    subfolder: vae
    buckets: {resolution: [1024, 1024]}  # Keep it equal to the trainer's dataset config.
    dtype: bfloat16
    transform:
      exif: ignore  # As the trainer does. `apply` turns rotated photos upright.
      alpha: drop  # `white` blends transparency on white.
exports:
  musubi_cache:
    kind: musubi_cache
    path: cache
    text: text/caption
    latents: vae/image
    suffix: qi
    architecture: qwen_image
    text_tensor: varlen_vl_embed
    # existing: replace  # Deletes caches in that folder that this pipeline did not write.
