"""HTML, Markdown, PDF and Word files as sources."""

import gzip
import zipfile

import pytest

from helpers import format_of, sentences, settings
from jax_mlm import InputError, build_index, train
from jax_mlm.data import ReadStats, Source, open_examples, open_source
from jax_mlm.data.readers import files
from jax_mlm.data.sources import base
from jax_mlm.utils import Silent

PARAGRAPHS = ["Cats & dogs", "The café is open. An owl hoots."]
HTML = """<html><head><title>T</title><style>p {color: red}</style></head><body><script>var x;</script>
<h1>Cats &amp; dogs</h1><!-- hidden --><p>The <b>caf</b>é is
  <a href="https://example.org">open</a>. An owl hoots.</p></body></html>"""
MARKDOWN = "# Cats & dogs\n\nThe **café** is\n[open](https://example.org). An owl hoots.\n"


def write_pdf(path, pages):
    from matplotlib import rc_context
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    with rc_context({"pdf.fonttype": 42}), PdfPages(path) as pdf:
        for text in pages:
            (figure := Figure()).text(0.1, 0.5, text)
            pdf.savefig(figure)


def write_word(path, paragraphs):
    body = "".join(f"<w:p><w:r><w:t>{text.replace('&', '&amp;')}</w:t></w:r></w:p>" for text in paragraphs)
    names = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", f"<w:document {names}><w:body>{body}</w:body></w:document>")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    (folder / "a.html").write_text(HTML)
    (folder / "b.HTM").write_bytes(HTML.replace("\n", "\r\n").encode("cp1252"))
    (folder / "c.html.gz").write_bytes(gzip.compress(HTML.encode("utf-16")))
    (folder / "d.xhtml").write_text(f'<?xml version="1.0" encoding="UTF-8"?>\n{HTML}')
    (folder / "e.md").write_text(MARKDOWN)
    write_pdf(folder / "f.pdf", PARAGRAPHS)
    write_word(folder / "g.docx", PARAGRAPHS)
    return folder


@pytest.fixture
def without_extra(monkeypatch):
    for module in (files, base):
        monkeypatch.setattr(module, "can_convert", lambda: False)


def texts(path, **options):
    parts = open_source(Source(str(path), **options), Silent()).parts
    return [text for part in parts for text in part.documents(ReadStats())]


def test_each_kind_of_file_gives_the_same_text(folder):
    assert texts(folder) == ["\n\n".join(PARAGRAPHS)] * 7
    assert all(texts(path) == PARAGRAPHS for path in folder.iterdir())
    assert texts(folder / "a.html", format="text", documents="file") == [HTML]


@pytest.mark.parametrize(
    ("name", "stored", "text"),
    [
        ("a.md", "A <title> and a List<String>.\n\nMore.", "A <title> and a List<String>.\n\nMore."),
        ("a.md", "```\ndef f():\n    return 1\n```", "def f():\n    return 1"),
        (
            "a.html",
            "<table><tr><td>Pros:<br>cheap</td><td>Cons:<br>frail</td></tr></table>",
            "Pros:\ncheap\n\nCons:\nfrail",
        ),
        ("a.html", "<span>Ze</span><span>bra</span>,", "Zebra,"),
        ("a.html", "<font>a<br>" * 400 + "END", "a\n" * 400 + "END"),
    ],
    ids=["tags in prose", "code", "cells", "spans", "unclosed tags"],
)
def test_no_text_is_lost_or_mixed_up(tmp_path, name, stored, text):
    (tmp_path / name).write_text(stored)
    assert texts(tmp_path / name, documents="file") == [text]


def test_documents_give_pairs_but_stay_out_of_labelled_data(folder, tmp_path):
    def examples(path, kind):
        parts = open_examples(Source(str(path)), format_of(kind), ("train",)).parts
        return [example for part in parts for example in part.read(ReadStats())]

    assert [sorted(x.texts) for x in examples(folder / "g.docx", "embed")] == [["An owl hoots.", "The café is open."]]
    write_pdf(tmp_path / "paper.pdf", PARAGRAPHS)
    (tmp_path / "a.csv").write_text("text,label\nA cat purrs.,pet\nAn owl hoots.,wild\n")
    assert len(examples(tmp_path, "classify")) == 2


def test_a_hit_in_a_document_has_no_markup_unless_it_is_markdown(folder, tmp_path):
    hits = build_index("bm25", folder, tmp_path / "index").search("cafés")
    assert sorted(hit.text for hit in hits) == [MARKDOWN.strip(), *["\n\n".join(PARAGRAPHS)] * 6]


@pytest.mark.parametrize("name", ["f.pdf", "g.docx"])
def test_a_damaged_file_is_named_or_skipped(folder, tmp_path, name):
    (tmp_path / name).write_bytes((folder / name).read_bytes()[:200])
    (tmp_path / "z.txt").write_text("Fine.")
    with pytest.raises(InputError, match=f"{name}.*damaged, locked"):
        texts(tmp_path)
    assert texts(tmp_path, skip_broken=True) == ["Fine."]


def test_a_scan_gets_a_warning(tmp_path):
    write_pdf(tmp_path / "scan.pdf", [""])
    [part] = open_source(Source(str(tmp_path)), Silent()).parts
    assert not list(part.documents(stats := ReadStats())) and "scan.pdf has no text" in stats.remarks()[0]


@pytest.mark.usefixtures("without_extra")
def test_without_the_extra_the_install_line_is_given(folder):
    assert "jax-mlm[documents]" in open_source(Source(str(folder)), Silent()).notes[-1]
    assert texts(folder, documents="file") == [MARKDOWN.strip()]
    with pytest.raises(InputError, match=r"jax-mlm\[documents\]"):
        texts(folder / "f.pdf")


def test_a_run_that_began_without_converting_resumes_on_the_same_text(tmp_path, monkeypatch):
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / "a.md").write_text("\n".join(f"**{text}**" for text in sentences(150)))
    write_pdf(corpus / "paper.pdf", PARAGRAPHS)
    own = {"train__steps": 2, "data__holdout": 0}
    with monkeypatch.context() as earlier:
        earlier.setattr(files, "can_convert", lambda: False)
        train(None, settings(corpus, tmp_path / "run", **own))
    before = (tmp_path / "run/run.json").read_text()
    train(None, settings(corpus, tmp_path / "run", **own))
    assert (tmp_path / "run/run.json").read_text() == before and "converted" not in before
    assert open_source(Source(str(corpus)), Silent()).converted
