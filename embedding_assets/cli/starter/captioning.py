"""Adds a captioner to a drafted pipeline file, to generate the captions that are missing."""

import re

from embedding_assets.core.sample import Sample

_USUAL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SECTION = """\
generated_texts:
  auto:  # The field `auto` is a sample's own caption, or else a generated one.
    model: {model}
    prompt: Describe this {what} in one sentence.
    max_new_tokens: 75
    fallback_for: caption
"""
_EXPORT = """\
  caption_files:  # Edit one of these files, and it is your own caption from then on.
    kind: caption_files
    text: auto
    extension: {extension}
"""


def with_captioner(text: str, model: str) -> str:
    """Return a folder source's pipeline text with a captioner added.

    `model` must already be formatted as YAML. A trainer's recipe also gets a `caption_files`
    export.
    """
    text = re.sub(r"(?m)^((?!  path:).*: [\w-]+)/caption\b", r"\1/auto", text)
    text = re.sub(r"(?m)^  caption_from_folder: true\n", "", text)
    section = _SECTION.format(model=model, what="video" if "\n  media: video" in text else "image")
    text = re.sub(r"(?m)^(?=text_embeddings:)", lambda _: section, text)
    if flag := re.search(r"--caption_extension \.(\w+)", text):
        text = text.replace("\nexports:\n", "\nexports:\n" + _EXPORT.format(extension=flag[1]))
    return text


def captioner_hints(samples: list[Sample]) -> list[str]:
    """Return a hint to use `--captioner` if some of a folder's first samples have no caption."""
    if not (blank := sum(not any(sample.texts.values()) for sample in samples)):
        return []
    return [
        f"{blank} of the first {len(samples)} samples have no caption. To generate those, run "
        f"`init` again with `--captioner {_USUAL_MODEL} --force`."
    ]
