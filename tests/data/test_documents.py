"""HTML, Markdown, PDF and Word files as sources."""

import gzip

import pytest

from document_files import SCAN, page, run, write_pdf, write_word
from helpers import format_of, sentences, settings
from jax_mlm import InputError, build_index, train
from jax_mlm.data import ReadStats, Source, open_examples, open_source
from jax_mlm.data.readers import documents, files
from jax_mlm.data.sources import base
from jax_mlm.utils import Silent

PARAGRAPHS = ["Cats & dogs", "The café is open. An owl hoots."]
PAGES = list(map(page, PARAGRAPHS))
HTML = """<html><head><title>Cats</title><style>p {color: red}</style></head><body><script>var x;</script>
<h1>Cats &amp; dogs</h1><!-- hidden --><p>The <b>caf</b>é is
  <a href="https://example.org">open</a>. An owl hoots.</p></body></html>"""
MARKDOWN = "# Cats & dogs\n\nThe **café** is\n[open](https://example.org). An owl hoots.\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    (folder / "a.html").write_text(HTML)
    (folder / "b.HTM").write_bytes(HTML.replace("\n", "\r\n").encode("cp1252"))
    (folder / "c.html.gz").write_bytes(gzip.compress(HTML.encode("utf-16")))
    (folder / "d.xhtml").write_text(f'<?xml version="1.0" encoding="UTF-8"?>\n{HTML}')
    (folder / "e.md").write_text(MARKDOWN)
    write_pdf(folder / "f.pdf", PAGES)
    write_word(folder / "g.docx", map(run, PARAGRAPHS))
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
            "Pros:\ncheap\nCons:\nfrail",
        ),
        ("a.html", "<span>Ze</span><span>bra</span>,", "Zebra,"),
        ("a.html", "<font>a<br>" * 1200 + "END", "a\n" * 1200 + "END"),
        ("a.html", "<dl><dt>timeout</dt><dd>Seconds</dd></dl>", "timeout\nSeconds"),
        ("a.html", "<details><summary>More</summary>inside</details><section>a</section>b", "More\ninside\na\nb"),
        ("a.html", "<title>The title</title><p>The body", "The title\n\nThe body"),
        ("a.html", "<ruby>東<rt>とう</rt>京<rp>(</rp><rt>きょう</rt><rp>)</rp></ruby>タワー", "東京タワー"),
        ("a.xhtml", '<html><head><title/><script src="a.js"/></head><body>The body</body></html>', "The body"),
    ],
    ids=["tags in prose", "code", "cells", "spans", "unclosed tags", "terms", "blocks", "title", "readings", "xhtml"],
)
def test_no_text_is_lost_or_mixed_up(tmp_path, name, stored, text):
    (tmp_path / name).write_text(stored)
    assert texts(tmp_path / name, documents="file") == [text]


def test_documents_give_pairs_but_stay_out_of_labelled_data(folder, tmp_path):
    def examples(path, kind):
        parts = open_examples(Source(str(path)), format_of(kind), ("train",)).parts
        return [example for part in parts for example in part.read(ReadStats())]

    assert [sorted(example.texts) for example in examples(folder / "g.docx", "embed")] == [
        ["An owl hoots.", "The café is open."]
    ]
    write_pdf(tmp_path / "paper.pdf", PAGES)
    (tmp_path / "a.csv").write_text("text,label\nA cat purrs.,pet\nAn owl hoots.,wild\n")
    assert len(examples(tmp_path, "classify")) == 2


def test_a_hit_in_a_document_has_no_markup_unless_it_is_markdown(folder, tmp_path):
    hits = build_index("bm25", folder, tmp_path / "index").search("cafés")
    assert sorted(hit.text for hit in hits) == [MARKDOWN.strip(), *["\n\n".join(PARAGRAPHS)] * 6]


@pytest.mark.parametrize("name", ["f.pdf", "g.docx"])
def test_a_damaged_file_is_named_and_does_not_stop_its_folder(folder, tmp_path, name):
    (tmp_path / name).write_bytes((folder / name).read_bytes()[:200])
    with pytest.raises(InputError, match=f"{name}.*damaged, locked"):
        texts(tmp_path / name)
    (tmp_path / "z.txt").write_text("Fine.")
    assert texts(tmp_path) == ["Fine."]
    assert f"left out {tmp_path / name}" in warnings(tmp_path)


def warnings(path):
    [part] = open_source(Source(str(path)), Silent()).parts
    stats = ReadStats()
    list(part.documents(stats))
    return "\n".join(note for note in stats.remarks() if note.startswith("Warning"))


@pytest.mark.parametrize("encoding", ["windows-1250", "iso-8859-2"])
def test_a_page_is_read_in_the_encoding_that_it_declares(tmp_path, encoding):
    markup = f'<html><head><meta name="about" content="{"x" * 99}"><meta charset="{encoding}"></head><p>V Třebíči, šest'
    (tmp_path / "a.html").write_bytes(markup.encode(encoding))
    assert texts(tmp_path) == ["V Třebíči, šest"]
    assert not warnings(tmp_path)


def test_a_page_that_declares_latin_1_is_read_as_browsers_read_it(tmp_path):
    (tmp_path / "a.html").write_bytes("<meta charset=iso-8859-1><p>Un café à 2 €".encode("cp1252"))
    assert texts(tmp_path) == ["Un café à 2 €"]


@pytest.mark.parametrize(
    ("pages", "filled_in", "text"),
    [
        ([page("Name:")], "Ada Lovelace", "Name:\nAda Lovelace"),
        ([page("CGFED CBA", font="Arabic")], None, "سلام عليكم"),
        ([page("The COVID-", "19 inter-", "national Anglo-", "Saxon")], None, "The COVID-19 international Anglo-Saxon"),
    ],
    ids=["a filled form", "lam and alef", "hyphens"],
)
def test_a_pdf_gives_what_its_reader_sees(tmp_path, pages, filled_in, text):
    write_pdf(tmp_path / "a.pdf", pages, filled_in)
    assert texts(tmp_path) == [text]
    assert not warnings(tmp_path)


def test_scanned_pages_get_a_warning(tmp_path):
    write_pdf(tmp_path / "scan.pdf", [page("A cover"), *[SCAN] * 9])
    assert texts(tmp_path) == ["A cover"]
    assert "scan.pdf: 9 of its 10 page(s), from page 2," in warnings(tmp_path)


@pytest.mark.parametrize(
    "runs",
    [
        "<m:oMath><m:r><m:t>Ada</m:t></m:r></m:oMath>",
        f'<w:fldSimple w:instr="AUTHOR">{run("Ada")}</w:fldSimple>',
        f"<w:r><w:ruby><w:rt>{run('ay-da')}</w:rt><w:rubyBase>{run('Ada')}</w:rubyBase></w:ruby></w:r>",
    ],
    ids=["an equation", "a field", "a phonetic guide"],
)
def test_what_is_not_read_of_a_word_file_gets_a_warning(tmp_path, runs):
    write_word(tmp_path / "a.docx", [run("By ") + runs])
    assert texts(tmp_path) == ["By Ada"] or "a.docx: some of its text may be missing" in warnings(tmp_path)


def test_a_slow_file_is_stopped_and_the_next_one_is_read(tmp_path, monkeypatch):
    write_word(tmp_path / "a.docx", [run("a")] * 200_000)
    (tmp_path / "b.md").write_text("Fine.")
    monkeypatch.setattr(documents, "CONVERSION_SECONDS", (1, 0, 1))
    [part] = open_source(Source(str(tmp_path)), Silent()).parts
    stats = ReadStats()
    assert list(part.documents(stats)) == ["Fine."]
    assert "a.docx: converting it is past the limit of 1 seconds" in stats.remarks()[0]


@pytest.mark.usefixtures("without_extra")
def test_without_the_extra_the_install_line_is_given(folder):
    assert "jax-mlm[documents]" in open_source(Source(str(folder)), Silent()).notes[-1]
    assert texts(folder, documents="file") == [MARKDOWN.strip()]
    with pytest.raises(InputError, match=r"jax-mlm\[documents\]"):
        texts(folder / "f.pdf")


def test_a_run_that_began_without_converting_resumes_on_the_same_text(tmp_path, monkeypatch):
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    (corpus / "a.md").write_text("\n".join(f"**{text}**" for text in sentences(150)))
    write_pdf(corpus / "paper.pdf", PAGES)
    short = {"train__steps": 2, "data__holdout": 0}
    with monkeypatch.context() as earlier:
        earlier.setattr(files, "can_convert", lambda: False)
        train(None, settings(corpus, tmp_path / "run", **short))
    before = (tmp_path / "run/run.json").read_text()
    train(None, settings(corpus, tmp_path / "run", **short))
    assert (tmp_path / "run/run.json").read_text() == before
    assert '"converted": false' in before
    assert open_source(Source(str(corpus)), Silent()).converted
