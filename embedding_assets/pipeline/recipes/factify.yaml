# Text and image token states for sakdag/multimodal-misinformation-detection.
# Trainer flags: --pre_embed --train_data train.csv
name: factify
source:
  kind: table
  path: train.csv
  key: id
  images:
    claim_image: "{id}_claim.jpg"  # Or "{claim_image}"
    document_image: "{id}_evidence.jpg"  # Or "{evidence_image}"
  texts: {claim: claim, document: evidence}
  values:
    labels:
      column: category
      map:
        Support_Multimodal: [0, 0, 0, 0]
        Support_Text: [0, 1, 1, 1]
        Insufficient_Multimodal: [1, 1, 1, 0]
        Refute: [2, 2, 2, 2]
      default: [1, 1, 1, 1]
store: store
shard_size: 1000
text_embeddings:
  text:
    model: microsoft/deberta-v3-xsmall
    output: tokens
    max_length: 512
    # The consumer has no mask and averages all 512 rows. For one that has, `trim` is far faster
    # and smaller.
    padding: keep
    empty_text: encode
    precision: float32  # `auto` uses bfloat16 on a GPU.
image_embeddings:
  image:
    model: microsoft/swinv2-base-patch4-window8-256
    output: tokens
    precision: float32
    transform:
      resize: 256
      crop: 256
      crop_rounding: half_even
      interpolation: bilinear
      mean: 0.5
      std: [0.229, 0.224, 0.225]
      exif: ignore  # `apply` turns rotated photos upright.
      alpha: drop  # `white` blends transparency on white.
exports:
  embeddings_h5:
    kind: embeddings_h5
    path: train_embeddings.h5
    arrays:
      claim_text_embeds: text/claim
      doc_text_embeds: text/document
      claim_image_embeds: image/claim_image
      doc_image_embeds: image/document_image
    columns: {labels: int64}
