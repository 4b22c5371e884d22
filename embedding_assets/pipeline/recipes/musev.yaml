# All that TMElyralab/MuseV trains on: an HDF5 file for each video, and the CSV file that lists them.
# Trainer flags: set `csv_path` in configs/train/train_webvid.yaml to the path of musev.csv.
name: musev
source:
  kind: table
  path: webvid.csv
  key: videoid
  videos: {video: "videos/{videoid}.mp4"}
  texts: {caption: name}
store: store
shard_size: 100
text_embeddings:
  clip:
    model: CompVis/stable-diffusion-v1-4
    subfolder: text_encoder
    tokenizer_subfolder: tokenizer
    output: tokens
    padding: keep  # Cross-attention reads all 77 rows.
    dtype: float16
video_embeddings:  # To train at another size, change every 512 and 320 below.
  vae:
    kind: vae
    model: CompVis/stable-diffusion-v1-4
    subfolder: vae
    output: moments
    frames: {every: 2, crop_to: [512, 320]}
    buckets: {resolution: [512, 320], enable: false}
    dtype: float16
  ip_adapter:
    model: h94/IP-Adapter
    subfolder: models/image_encoder
    output: frames
    frames: {every: 2, crop_to: [512, 320]}
    transform:  # CLIP's usual one. This folder has no processor of its own.
      resize: 224
      crop: 224
      interpolation: bicubic
      mean: [0.48145466, 0.4578275, 0.40821073]
      std: [0.26862954, 0.26130258, 0.27577711]
    dtype: float16
exports:
  sample_h5:
    kind: sample_h5
    path: "embeddings/{page_dir}/{videoid}.h5py"
    blank: pagedir_none
    arrays:
      CompVis_stable-diffusion-v1-4_CLIPEncoderLayer_last_hidden_state: clip/caption
    datasets:
      CompVis_stable-diffusion-v1-4_vae_w=512_h=320_encoder_quant_emb: vae/video
      CompVis_stable-diffusion-v1-4_vae_w=512_h=320_sample_indexs: vae/video:frame_numbers
      CLIPVisionModelWithProjection_ip_adapter_w=512_h=320_image_embeds: ip_adapter/video
    dtype: float16
    texts_dataset: tag
  csv:
    kind: csv
    path: musev.csv
    columns:
      prompt: {text: caption}
      emb_path: {file_of: sample_h5}
      frames_num: {length_of: vae/video}
