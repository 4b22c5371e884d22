name: folder
source: {kind: folder, path: pictures, caption_lines: first}
store: stores/folder
schedule: {cron: "0 3 * * *"}
sensor: true
text_embeddings:
  text: {model: models/bert, output: tokens, max_length: 16, empty_text: encode}
image_embeddings:
  vae:
    kind: vae
    model: models/vae
    buckets: {resolution: 32, min: 16, max: 48, step: 8}
    flip: true
    alpha_mask: true
exports:
  kohya_cache: {kind: kohya_cache, text: text/caption, latents: vae/image, suffix: lumina}
