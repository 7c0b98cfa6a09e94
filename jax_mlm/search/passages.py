"""Reads a source's documents, and splits them into passages that a model can read whole."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from jax_mlm.data import Beir, File, OpenSource, ReadStats, Source, open_files
from jax_mlm.data.readers.beir import ANY_SPLIT
from jax_mlm.data.readers.files import document_kind, format_of, read_texts
from jax_mlm.data.readers.streams import UnreadableFileError
from jax_mlm.models import Pooling, Pretrained
from jax_mlm.utils import InputError, Monitor, require, require_extra

PASSAGE_TOKENS = 256  # One vector holds little of a longer passage, even if the model can read it.
PASSAGE_CHARACTERS = 1000  # For an index without a model.
_KEY_FILE = re.compile(r"\s*(-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File)")
_KEY_BLOCK = re.compile(r"-----BEGIN ([A-Z ]*PRIVATE KEY[A-Z ]*)-----(?:(?!-----).)*-----END \1-----", re.DOTALL)


@dataclass(frozen=True)
class IndexedSource(Source):
    """A source that is read for an index, and not for training."""

    skips_readmes = False
    skips_ignored = True
    joins_fields = True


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
        self._name = source.path
        self._reader = Beir.find(source.path, source, ANY_SPLIT) or _open_documents(source)
        if isinstance(self._reader, Beir):
            self.files = self._reader.files[2:]  # The first two hold the judgements and the queries.
        else:
            self.files = self._reader.files

    def read(self, monitor: Monitor) -> Iterator[Document]:
        """Gives the documents, and then notes what was left out."""
        if isinstance(self._reader, Beir):
            for key, text in self._reader.documents():
                yield Document(str(self.files[0]), key, text)
            notes = list(self._reader.stats.remarks())
        else:
            stats = ReadStats()
            for part in self._reader.parts:
                yield from part.read(stats)
            notes = [*self._reader.notes, *stats.remarks()]
        for note in notes:
            monitor.note(f"{self._name}: {note}")


def _open_documents(source: IndexedSource) -> OpenSource:
    return open_files(source, lambda sizes: partial(_documents_in, among_others=len(sizes) > 1), lenient=True)


def _documents_in(file: File, among_others: bool) -> Iterator[Document]:
    """A folder of documents often holds a stray file. No fault of one file stops the others."""
    try:
        file_format = format_of(file)
        if among_others and file_format not in ("text", "document"):
            file = replace(file, options=replace(file.options, skip_broken=True))
        for document in _read(file, file_format):
            yield _without_keys(document, file)
    except InputError as error:
        raise UnreadableFileError(str(error)) from error


def _without_keys(document: Document, file: File) -> Document:
    """Spaces take the place of each private key, so that the offsets stay right."""
    text, count = _KEY_BLOCK.subn(lambda key: " " * len(key[0]), document.text)
    if count:
        file.warn(f"left out a private key in {file.printable_path}")
    return document._replace(text=text)


def _read(file: File, file_format: str) -> Iterator[Document]:
    """Plain text and Markdown stay as they are, so that a passage's offsets are those in the file."""
    name = file.printable_path
    is_one_document = file_format in ("text", "document") and file.options.documents in (None, "file")
    if file_format == "text":
        first_line = "".join(file.first_lines()[:1])
        if _KEY_FILE.match(first_line):
            file.unreadable("it is a private key")
        if is_one_document:
            yield Document(name, None, file.text(), markdown=document_kind(file.path) == "Markdown")
            return
    for number, text in enumerate(read_texts(file, "file"), 1):  # By default, plain text is one record.
        record = None if is_one_document else str(number)
        yield Document(name, record, text)


def passages_of(documents: Iterable[Document], model: Pretrained | None) -> Iterator[Passage]:
    """Each passage is as long as fits, and ends at a section, a paragraph or a sentence if it can."""
    require_extra("search", "splitting documents into passages", "semantic_text_splitter")
    from semantic_text_splitter import MarkdownSplitter, TextSplitter

    text_splitter = _splitter(TextSplitter, model)
    markdown_splitter = _splitter(MarkdownSplitter, model)
    for document in documents:
        splitter = markdown_splitter if document.markdown else text_splitter
        for start, text in splitter.chunk_indices(document.text):
            yield Passage(document.source, document.record, start, start + len(text), text)


def _splitter(splitter_class: Any, model: Pretrained | None) -> Any:
    """It counts the model's tokens, and leaves room for the special tokens and the prefix that the model adds."""
    if model is None:
        return splitter_class(PASSAGE_CHARACTERS)
    pooling = model.pooling or Pooling()
    vocabulary = model.tokenizer.vocabulary
    [prefix_ids] = model.tokenizer.encode([pooling.document_prefix])
    added_tokens = len(vocabulary.prefix) + len(prefix_ids) + len(vocabulary.suffix)
    room = min(pooling.document_length or model.max_length, PASSAGE_TOKENS) - added_tokens
    require(room > 0, f"the prefix of {model.name} leaves no room for a document")
    return splitter_class.from_huggingface_tokenizer_str(model.tokenizer.backend.to_str(), room)
