chunks:
  passage: {field: text, tokenizer: $model, max_tokens: 256, overlap: 0}
text_embeddings:
  text:
    model: $model  # A hub name or a local folder.
${prefixes}exports:
  passages:
$export    per: passage  # A row for each chunk.
    arrays: {vector: text/passage}
