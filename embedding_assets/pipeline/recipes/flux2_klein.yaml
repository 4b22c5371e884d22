# Text and latent caches for fine-tuning FLUX.2 klein 4B with kohya-ss/musubi-tuner.
# Trainer command: accelerate launch --mixed_precision bf16
#   src/musubi_tuner/flux_2_train_network.py --model_version klein-base-4b --dit DIT_FILE
#   --network_module networks.lora_flux_2 --timestep_sampling flux2_shift
#   --dataset_config DATASET_CONFIG --sdpa --mixed_precision bf16 --gradient_checkpointing
#   --output_dir output --output_name lora
name: flux2_klein
source:
  kind: folder
  path: images
  # trigger_word: ohwx  # It goes before every caption that lacks it.
store: store
shard_size: 1000
text_embeddings:
  text:
    model: black-forest-labs/FLUX.2-klein-4B  # For 9B, also change the export's two names.
    subfolder: text_encoder
    # weights: qwen_3_4b.safetensors  # A file that you hold saves that download.
    output: tokens
    chat_template: {enable_thinking: false}
    layers: [9, 18, 27]
    max_length: 512
    padding: keep  # The trainer reads the pad rows.
    attention_mask: true
    dtype: bfloat16
    empty_text: encode
image_embeddings:
  vae:
    kind: vae
    architecture: flux2
    model: black-forest-labs/FLUX.2-klein-4B  # Or one file, such as ae.safetensors.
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
    suffix: f2k4b  # f2k9b for 9B.
    architecture: flux_2_klein_4b  # flux_2_klein_9b for 9B.
    text_tensor: ctx_vec
    latents_tensor: latents_{height}x{width}
    # existing: replace  # Deletes caches in that folder that this pipeline did not write.
