"""The program that converts HTML, Markdown, PDF and Word files to text. `documents.py` starts it.

It is a process of its own, so that a file which needs too much time or memory ends only this process. It imports
nothing of jax_mlm. For each pickled (kind, bytes, encoding, seconds) on its input, it writes (text, warnings), or an
error's message.
"""

import io
import pickle
import re
import resource
import signal
import sys
from contextlib import suppress
from itertools import groupby
from typing import Any

Converted = tuple[str, list[str]]  # The text, and what the user should know about it.

SCANNED_CHARACTERS = 20  # A scanned page may still have a stamp or a number as text.
# The phonetic guide above a Japanese or Chinese word, and the value of a field, which may be a password.
_SKIPPED = ["rt", "rp", "input"]
# Resiliparse takes these for parts of a line.
_OTHER_BLOCKS = "summary, caption, legend, dialog, menu, search, td, th, label, option, noscript"
_EMPTY_XML_ELEMENT = re.compile(r"<(title|script|style|textarea|iframe)\b[^<>]*/>")  # HTML would leave it open.
_LINE_END_HYPHEN = "\ufffe"  # PDFium's mark.
_ARABIC = re.compile("[\u0621-\u064a]{2}")


def from_html(data: bytes, encoding: str | None) -> Converted:
    import chardet

    if encoding is None:  # chardet finds the encoding that the page declares.
        era = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO  # Pages still declare ISO 8859.
        detected = chardet.detect(data, encoding_era=era, max_bytes=len(data) + 1, prefer_superset=True)
        encoding = detected["encoding"] or "utf-8"
    markup = data.decode(encoding, "replace").removeprefix("\ufeff")
    warnings = []
    if "\ufffd" in markup:
        advice = "If it has another encoding, name it with data.encoding or --encoding"
        warnings.append(f"some of its characters are not valid {encoding}. {advice}")
    return _html_text(markup), warnings


def _html_text(markup: str) -> str:
    from resiliparse.extract.html2text import extract_plain_text
    from resiliparse.parse.html import HTMLTree

    try:
        tree: Any = HTMLTree.parse(_EMPTY_XML_ELEMENT.sub("", markup))
    except Exception as error:  # Any text is HTML to this parser, so only memory can fail it.
        raise MemoryError from error
    for block in tree.document.query_selector_all(_OTHER_BLOCKS):
        block.append_child(tree.create_element("br"))
    body = extract_plain_text(
        tree, list_bullets=False, alt_texts=False, form_fields=True, noscript=True, skip_elements=_SKIPPED
    )
    body = body.replace("\n\t\t", "\n")  # Each cell of a table has its own line, and needs no indent.
    title = " ".join((tree.title or "").split())
    return body if body.lstrip().startswith(title) else f"{title}\n\n{body}"


def from_markdown(data: bytes, encoding: str | None) -> Converted:
    """HTML within a paragraph stays text, because prose often has a List<String> or mentions a <script>."""
    from markdown_it import MarkdownIt

    parser = MarkdownIt().enable(["table", "strikethrough"]).disable("html_inline")
    return _html_text(parser.render(data.decode())), []


def from_word(data: bytes, encoding: str | None) -> Converted:
    """It goes through HTML, which keeps the footnotes and line breaks that mammoth's own plain text loses."""
    import mammoth

    result = mammoth.convert_to_html(io.BytesIO(data), convert_image=lambda image: [])
    # An unknown style changes only how the text looks.
    messages = [entry.message for entry in result.messages if "style" not in entry.message]
    warnings = [f"some of its text may be missing ({'; '.join(messages)})"] if messages else []
    return _html_text(result.value), warnings


def from_pdf(data: bytes, encoding: str | None) -> Converted:
    import pypdfium2

    texts = []
    scanned = []  # The numbers of the pages that are only pictures.
    with pypdfium2.PdfDocument(data) as pdf:
        pdf.init_forms()
        for number in range(len(pdf)):
            page = pdf[number]
            if pdf.formenv:  # Flattening draws what was filled in onto the page, which must then be loaded again.
                pypdfium2.raw.FPDFPage_Flatten(page, pypdfium2.raw.FLAT_NORMALDISPLAY)
                page.close()
                page = pdf[number]
            texts.append(_page_text(page.get_textpage()))
            pictures = page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])
            if len(texts[-1].strip()) < SCANNED_CHARACTERS and any(pictures):
                scanned.append(number + 1)
            page.close()
    warnings = []
    if scanned:
        count = f"{len(scanned):,} of its {len(texts):,} page(s), from page {scanned[0]},"
        warnings.append(f"{count} are pictures with no text. If they are scans, run OCR on the file")
    return re.sub(f"(.){_LINE_END_HYPHEN}(?=(.))", _joined, "\n\n".join(texts)), warnings


def _page_text(page: Any) -> str:
    """PDFium reverses the letters of an Arabic ligature, such as lam and alef. They are those that share one box."""
    text = page.get_text_range()
    if not _ARABIC.search(text) or len(text) != page.count_chars():
        return text
    glyphs = groupby(range(len(text)), page.get_charbox)
    spelt = ("".join(text[place] for place in places) for _, places in glyphs)
    return "".join(letters[::-1] if _ARABIC.match(letters) else letters for letters in spelt)


def _joined(match: re.Match) -> str:
    """A hyphen at a line's end splits a word only between small letters. In COVID-19, it belongs to the word."""
    before, after = match.groups()
    return before if before.islower() and after.islower() else f"{before}-"


CONVERTERS = {"HTML": from_html, "Markdown": from_markdown, "PDF": from_pdf, "Word": from_word}


def serve(most_bytes: int) -> None:
    with suppress(ValueError):  # The process has a lower limit already, or the system sets none.
        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    requests: Any = sys.stdin.buffer
    replies = sys.stdout.buffer
    sys.stdout = sys.stderr  # What a library prints must not get among the replies.
    while requests.peek(1):
        kind, data, encoding, seconds = pickle.load(requests)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # It ends the process after so much time on a processor.
        reply: Converted | str
        try:
            reply = CONVERTERS[kind](data, encoding)
        except MemoryError:
            raise
        except Exception as error:  # Each library has its own kinds of error.
            reply = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
