"""The default text models of `init`, and the prefixes that models' own files do not name."""

import re

FOR_DOCUMENTS = "intfloat/e5-small-v2"
FOR_TEXTS = "sentence-transformers/all-MiniLM-L6-v2"
_TO_SEARCH = "Represent this sentence for searching relevant passages: "
_PREFIXES = {
    r"(.*[-_])?e5-(small|base|large)(-v2|-unsupervised)?": ("passage: ", "query: "),
    r"nomic-embed-text.*|modernbert-embed-.*": ("search_document: ", "search_query: "),
    r"bge-(small|base|large)-en.*|mxbai-embed-large-v1": ("", _TO_SEARCH),
    r"snowflake-arctic-embed-(xs|s|m|l|m-long|m-v1\.5)": ("", _TO_SEARCH),
}


def prefixes_of(model: str) -> dict[str, str]:
    """Return `prefix` and `query_prefix`, for a hub name or a folder named after one."""
    name = model.rstrip("/").rpartition("/")[2].lower()
    found = next((own for known, own in _PREFIXES.items() if re.fullmatch(known, name)), ("", ""))
    return {o: text for o, text in zip(("prefix", "query_prefix"), found, strict=True) if text}
