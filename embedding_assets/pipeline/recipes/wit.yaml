# Keep the Wikipedia captions that match their image.
name: wit
source:
  kind: webdataset
  path: wit
  texts:
    caption:
      - page_title
      - section_title
      - hierarchical_section_title
      - caption
      - caption_attribution_description
      - caption_alt_text_description
      - context_page_description
      - context_section_description
store: store
text_embeddings:
  clip_text:
    model: sentence-transformers/clip-ViT-B-32-multilingual-v1
image_embeddings:
  clip_image:
    model: openai/clip-vit-base-patch32
    transform:
      exif: ignore  # `apply` turns rotated photos upright.
      alpha: drop  # `white` blends transparency on white.
filters:
  - kind: caption_similarity
    image: clip_image/image
    text: clip_text/caption
    threshold: 0.26  # For CLIP. With SigLIP as both models, use 0.04.
exports:
  filtered_shards:
    kind: webdataset
    path: filtered
    image_extension: jpg
    scores: true
    # repack: 10000  # Fills tars to this many samples, where one for each source tar is sparse.
