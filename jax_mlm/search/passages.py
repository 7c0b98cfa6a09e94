"""Reads a source's documents, and splits them into passages that a model can read whole."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from jax_mlm.data import Beir, File, ReadStats, Source, open_files
from jax_mlm.data.readers.beir import ANY_SPLIT
from jax_mlm.data.readers.files import document_kind, format_of, read_texts
from jax_mlm.data.readers.streams import UnreadableFileError
from jax_mlm.models import Pooling, Pretrained
from jax_mlm.utils import InputError, Monitor, require

PASSAGE_TOKENS = 256  # One vector holds little of a longer passage, even if the model can read it.
PASSAGE_CHARACTERS = 1000  # For an index without a model.
_KEY_FILE = re.compile(r"\s*(-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File)")
_KEY_BLOCK = re.compile(r"-----BEGIN ([A-Z ]*PRIVATE KEY[A-Z ]*)-----(?:(?!-----).)*-----END \1-----", re.DOTALL)


@dataclass(frozen=True)
class IndexedSource(Source):
    skips_readmes, skips_ignored, joins_fields = False, True, True


class Passage(NamedTuple):
    """The characters from `start` to `end` of a file's text, or of its `record` if the file holds many."""

    source: str
    record: str | None
    start: int
    end: int
    text: str


class Document(NamedTuple):
    source: str
    record: str | None
    text: str
    markdown: bool = False


class Documents:
    """A source that has been listed. A file is one document, unless it is a table or `documents` says otherwise."""

    def __init__(self, source: IndexedSource) -> None:
        self.name, self.beir = source.path, Beir.find(source.path, source, ANY_SPLIT)
        self.opened = None
        if not self.beir:
            self.opened = open_files(source, lambda sizes: partial(_documents_in, len(sizes) > 1), lenient=True)
        self.files = self.opened.files if self.opened else self.beir.files[2:] if self.beir else []

    def read(self, monitor: Monitor) -> Iterator[Document]:
        stats = self.beir.stats if self.beir else ReadStats()
        if self.beir:
            yield from (Document(str(self.files[0]), key, text) for key, text in self.beir.documents())
        for part in self.opened.parts if self.opened else ():
            yield from part.read(stats)
        for note in (*(self.opened.notes if self.opened else ()), *stats.remarks()):
            monitor.note(f"{self.name}: {note}")


def _documents_in(among_others: bool, file: File) -> Iterator[Document]:
    """A folder of documents often holds a stray file. No fault of one file stops the others."""
    try:
        form = format_of(file)
        if among_others and form not in ("text", "document"):
            file = replace(file, options=replace(file.options, skip_broken=True))
        for document in _read(file, form):
            yield _without_keys(document, file)
    except InputError as error:
        raise UnreadableFileError(str(error)) from error


def _without_keys(document: Document, file: File) -> Document:
    """Spaces take the place of each private key, so that the offsets stay right."""
    text, count = _KEY_BLOCK.subn(lambda key: " " * len(key[0]), document.text)
    if count:
        file.warn(f"left out a private key in {file.printable_path}")
    return document._replace(text=text)


def _read(file: File, form: str) -> Iterator[Document]:
    """Plain text and Markdown stay as they are, so that a passage's offsets are those in the file."""
    name, whole = file.printable_path, file.options.documents in (None, "file")
    if form == "text" and _KEY_FILE.match("".join(file.first_lines()[:1])):
        file.unreadable("it is a private key")
    if form == "text" and whole:
        yield Document(name, None, file.text(), document_kind(file.path) == "Markdown")
        return
    for number, text in enumerate(read_texts(file, "file"), 1):
        yield Document(name, None if form == "document" and whole else str(number), text)


def passages_of(documents: Iterable[Document], model: Pretrained | None) -> Iterator[Passage]:
    """Each passage is as long as fits, and ends at a section, a paragraph or a sentence if it can."""
    from semantic_text_splitter import MarkdownSplitter, TextSplitter

    plain, markdown = (_splitter(cls, model) for cls in (TextSplitter, MarkdownSplitter))
    for document in documents:
        for start, text in (markdown if document.markdown else plain).chunk_indices(document.text):
            yield Passage(document.source, document.record, start, start + len(text), text)


def _splitter(cls: Any, model: Pretrained | None) -> Any:
    if model is None:
        return cls(PASSAGE_CHARACTERS)
    pooling, vocabulary = model.pooling or Pooling(), model.tokenizer.vocabulary
    added = len(vocabulary.prefix) + len(vocabulary.suffix) + len(model.tokenizer.encode([pooling.document_prefix])[0])
    room = min(pooling.document_length or model.max_length, PASSAGE_TOKENS) - added
    require(room > 0, f"the prefix of {model.name} leaves no room for a document")
    return cls.from_huggingface_tokenizer_str(model.tokenizer.backend.to_str(), room)
