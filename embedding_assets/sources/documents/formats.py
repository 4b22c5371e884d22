"""Gets the text out of one document: plain text, Markdown, HTML or PDF."""

import re
import threading
import warnings
from contextlib import closing
from typing import IO, Any

from embedding_assets.core.decoding import open_text
from embedding_assets.core.errors import SampleError
from embedding_assets.sources.base import ScanContext, text_too_long

_PLAIN = ".txt", ".text", ".md", ".markdown", ".mdx", ".rst"
_HTML = ".html", ".htm", ".xhtml"
SUFFIXES = *_PLAIN, *_HTML, ".pdf"
UNREAD = (
    ".doc",
    ".docx",
    ".epub",
    ".odp",
    ".odt",
    ".pages",
    ".ppt",
    ".pptx",
    ".rtf",
    ".xls",
    ".xlsx",
)
"""Document types that we cannot read, although a user may expect us to. A scan warns of them."""
_NOT_CONTENT = "script", "style", "template", "noscript", "nav", "svg", "head"
_ONE_PDF_AT_A_TIME = threading.Lock()
"""PDFium is not safe on several threads."""


def is_plain(name: str) -> bool:
    return name.lower().endswith(_PLAIN)


def text_of(file: IO[bytes], name: str, encoding: str | None, scan: ScanContext) -> str:
    """Return the document's text with `\\n` for every line end, or raise `SampleError`."""
    is_pdf = file.read(5) == b"%PDF-" or name.lower().endswith(".pdf")
    file.seek(0)
    if is_pdf:
        with _ONE_PDF_AT_A_TIME:
            text = _from_pdf(file, name, scan)
    elif name.lower().endswith(_HTML):
        text = _from_html(file, encoding, scan)
    elif is_plain(name):
        text = _decoded(file, encoding, scan)
    else:
        raise SampleError("bad_document", f"only {', '.join(SUFFIXES)} files can be read")
    if "\0" in text:
        raise SampleError("bad_text", "it holds NUL bytes, so it is not text; check its encoding")
    return re.sub(r"\r\n?", "\n", text)


def _decoded(file: IO[bytes], encoding: str | None, scan: ScanContext) -> str:
    try:
        text, is_guessed = open_text(file, encoding, newline=None)
        if is_guessed:
            scan.warn(
                "Some documents are not UTF-8, and were read as windows-1252. If that is wrong, "
                "set `source.encoding`."
            )
        return text.read(scan.limits.max_text_bytes + 2).removeprefix("\ufeff")
    except UnicodeError as error:
        raise SampleError("bad_text", f"{error}; set `source.encoding`") from None


def _from_html(file: IO[bytes], encoding: str | None, scan: ScanContext) -> str:
    """Convert a web page to Markdown, so that chunks can end at its headings."""
    import bs4
    from markdownify import MarkdownConverter

    if len(data := file.read(scan.limits.max_text_bytes + 1)) > scan.limits.max_text_bytes:
        raise SampleError(*text_too_long("the page", scan.limits).split(": ", 1))
    converter = MarkdownConverter(
        heading_style="atx",
        strip=["a", "img", "b", "strong", "i", "em"],
        escape_asterisks=False,
        escape_underscores=False,
    )
    try:
        with warnings.catch_warnings(action="ignore", category=bs4.UnusualUsageWarning):
            page = bs4.BeautifulSoup(data, "lxml", from_encoding=encoding)
        title = page.title.get_text(" ", strip=True) if page.title and not page.h1 else ""
        for element in [*page.find_all(_NOT_CONTENT), *page.find_all(role="navigation")]:
            element.extract()
        text = converter.convert_soup(page).strip()
    except (RecursionError, bs4.ParserRejectedMarkup):
        raise SampleError("bad_document", "its HTML is nested too deeply, or malformed") from None
    return f"# {title}\n\n{text}" if title and text else text


def _from_pdf(file: IO[bytes], name: str, scan: ScanContext) -> str:
    import pypdfium2 as pdfium

    pages, scanned, length = [], 0, 0
    try:
        with closing(pdfium.PdfDocument(file)) as document:
            for number in range(len(document)):
                with closing(document[number]) as page:
                    pages.append(text := _page_text(page))
                    pictures = page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])
                    scanned += not text and any(True for _ in pictures)
                if (length := length + len(text)) > scan.limits.max_text_bytes:
                    break  # The sample then fails as too long.
    except pdfium.PdfiumError as error:
        if re.search("password|security", str(error), re.IGNORECASE):
            raise SampleError("pdf_encrypted", "save a copy of it that needs no password") from None
        raise SampleError("pdf_damaged", "it is cut short, or is no PDF; get it again") from None
    if scanned and not length:
        raise SampleError("pdf_scanned", "its pages are pictures; add their text with an OCR tool")
    if scanned:
        scan.warn(f"{name}: {scanned} page(s) are pictures with no text, and are left out.")
    return "\n\n".join(filter(None, pages))


def _page_text(page: Any) -> str:
    """Return a PDF page's text, without the marks where PDFium joined a hyphenated word."""
    with closing(page.get_textpage()) as layer:
        return re.sub("[\0\x02\ufffe]", "", layer.get_text_bounded()).strip()
