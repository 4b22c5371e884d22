name: plugin
source: {kind: "own_kinds:Album", path: album.json}
store: stores/plugin
text_embeddings:
  letters: {kind: "own_kinds:Letters", alphabet: alphabet.txt}
image_embeddings:
  colours: {kind: "own_kinds:Colours", side: 2}
filters:
  - {kind: "own_kinds:Brightness", arrays: {colours: colours/image}, threshold: 0.45}
exports:
  lines: {kind: "own_kinds:Lines", path: out/lines, arrays: {letters: letters/caption}}
