name: texts
source: {kind: table, path: texts.csv, key: id, texts: {text: text}}
store: stores/texts
text_embeddings:
  length: {kind: "own_models:Length"}
exports:
  vectors: {kind: parquet, path: out/texts, arrays: {length: length/text}}
