text_embeddings:
  $encoder:
    model: $model  # A hub name or a local folder.
${prefixes}exports:
  vectors:
    kind: parquet
    path: vectors
    arrays: {embedding: $encoder/$text}
