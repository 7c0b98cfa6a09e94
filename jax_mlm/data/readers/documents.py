"""The text of HTML, Markdown, PDF and Word files. The libraries come with the extra `documents`."""

import importlib.util
import io
import re
import zipfile
from collections.abc import Callable
from functools import cache
from typing import Any

from jax_mlm.data.readers.streams import File
from jax_mlm.utils import MAX_EXPANSION, MAX_RECORD, InputError, one_line

KINDS = {"html": "HTML", "htm": "HTML", "xhtml": "HTML", "pdf": "PDF", "docx": "Word"}
KINDS |= {"md": "Markdown", "markdown": "Markdown"}
INSTALL = "HTML, PDF and Word files need the extra `documents`: pip install 'jax-mlm[documents]'"


@cache
def can_convert() -> bool:
    return all(map(importlib.util.find_spec, ("inscriptis", "markdown_it", "pypdfium2", "mammoth")))


def converted_text(file: File, kind: str) -> str:
    """The text without its markup, with a blank line between paragraphs or, in a PDF, between pages."""
    file.unit = "document"
    try:
        text = _CONVERTERS[kind](file)
    except InputError:
        raise
    except Exception as error:  # Each library has its own kinds of error.
        if getattr(error, "errno", None):
            raise
        file.broken(1, f"it is damaged, locked, or not {kind} ({one_line(error)})")
        return ""
    file.check_size(1, len(text))
    empty = f"Warning: {file.path.name} has no text{'. Is it a scan?' if kind == 'PDF' else ''}"
    file.note(f"{kind}, converted to text" if text.strip() else empty)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in text.splitlines())).strip()


def _from_html(markup: str) -> str:
    """inscriptis would lay a table out in columns, which mixes its cells' lines. Here each cell is a block."""
    import lxml.html
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.html_engine import Inscriptis
    from inscriptis.model.config import ParserConfig
    from inscriptis.model.html_element import HtmlElement
    from inscriptis.model.tag import CustomHtmlTagHandlerMapping

    css = CSS_PROFILES["strict"]
    no_tables: Any = dict.fromkeys(("table", "tr", "td", "th"))
    blocks = css | {"tr": css["p"], "td": css["div"], "th": css["div"]}
    blocks |= dict.fromkeys(("code", "span"), HtmlElement(whitespace=None))  # They inherit <pre>'s line breaks.
    config = ParserConfig(blocks, custom_html_tag_handler_mapping=CustomHtmlTagHandlerMapping(no_tables, no_tables))
    # Without huge_tree, a page with many unclosed tags would be cut off.
    tree = lxml.etree.fromstring(markup.encode(), lxml.html.HTMLParser(encoding="utf-8", huge_tree=True))
    return "" if tree is None else Inscriptis(tree, config).get_text()


def _from_markdown(markup: str) -> str:
    """HTML within a paragraph stays text, because prose often has a List<String> or mentions a <script>."""
    from markdown_it import MarkdownIt

    return _from_html(MarkdownIt().enable(["table", "strikethrough"]).disable("html_inline").render(markup))


def _from_pdf(file: File) -> str:
    import pypdfium2

    with pypdfium2.PdfDocument(_bytes_of(file)) as pdf:
        text = "\n\n".join(page.get_textpage().get_text_range() for page in pdf)
    return text.replace("\ufffe", "")  # PDFium puts this where a hyphen split a word at the end of a line.


def _from_word(file: File) -> str:
    import mammoth

    stored = _bytes_of(file)
    if sum(x.file_size for x in zipfile.ZipFile(stored).infolist() if x.filename.endswith(".xml")) > MAX_RECORD:
        file.refuse(f"its XML expands past the limit of {MAX_RECORD:,} bytes")
    # HTML keeps the footnotes and line breaks, which mammoth's own plain text loses.
    return _from_html(mammoth.convert_to_html(stored, convert_image=lambda image: []).value)


def _bytes_of(file: File) -> io.BytesIO:
    with file.open() as (stream, stored):
        data, file.stats.bytes_read = stream.read(MAX_EXPANSION + 1), file.stats.bytes_read + stored.size
    if len(data) > MAX_EXPANSION:
        file.refuse(f"it is past the limit of {MAX_EXPANSION:,} bytes")
    return io.BytesIO(data)


_CONVERTERS: dict[str, Callable[[File], str]] = {
    "HTML": lambda file: _from_html(file.text()),
    "Markdown": lambda file: _from_markdown(file.text()),
    "PDF": _from_pdf,
    "Word": _from_word,
}
