text_embeddings:
  minilm:
    model: sentence-transformers/all-MiniLM-L6-v2  # A hub name or a local folder.
exports:
  vectors:
    kind: parquet
    path: vectors
    arrays: {embedding: minilm/$text}
