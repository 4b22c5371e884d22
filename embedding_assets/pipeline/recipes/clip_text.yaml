# Stable Diffusion prompt embeddings for TMElyralab/MuseV, one HDF5 file for each video.
name: clip_text
source:
  kind: table
  path: webvid.csv
  key: videoid
  texts: {caption: name}
store: store
shard_size: 1000
text_embeddings:
  clip:
    model: CompVis/stable-diffusion-v1-4
    subfolder: text_encoder
    tokenizer_subfolder: tokenizer
    output: tokens
    padding: keep  # Cross-attention reads all 77 rows. `dtype: float16` halves the store.
exports:
  sample_h5:
    kind: sample_h5
    path: "embeddings/{page_dir}/{videoid}.h5py"
    arrays:
      CompVis_stable-diffusion-v1-4_CLIPEncoderLayer_last_hidden_state: clip/caption
    dtype: float16
    texts_dataset: tag
