"""From a file's bytes to its lines: decompression, decoding and the size limit."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any, NoReturn

import chardet
import xopen

from jax_mlm.data.config import ReadOptions
from jax_mlm.data.removals import Removals
from jax_mlm.text.examples import is_valid_unicode
from jax_mlm.utils import MAX_EXPANSION, MAX_RECORD, InputError, require
from jax_mlm.utils.storage import Path

CHUNK = 1 << 16  # Bytes that are read at once.
PREVIEW = 1 << 20  # Characters that a reader may look at to choose how to read a file.
PREVIEW_LINES = 20
MOST_WARNINGS = 20
BYTE_ORDER_MARK = "\ufeff"
# The bytes of a file tell these apart. They do not tell one code page from another, so the user names a code page.
_RECOGNISED_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_NAME_THE_ENCODING = "name it with data.encoding or --encoding"
# The signatures of zip, PDF, the older Office formats, Arrow, 7z and tar.
_NOT_TEXT = re.compile(rb"PK\x03\x04|%PDF-|\xd0\xcf\x11\xe0|ARROW1|7z\xbc\xaf|.{257}ustar[\x00 ]", re.DOTALL)


class UnreadableFileError(InputError):
    """A whole file gives no text. Among other files, it is left out with a warning."""


@dataclass
class ReadStats:
    """What the readers guessed and skipped. `notes` counts files, or records for a note with "{:,}" in it."""

    notes: Counter[str] = field(default_factory=Counter)
    empty: int = 0
    broken: int = 0
    bytes_read: int = 0
    removed: Removals = field(default_factory=dict)

    def remarks(self) -> list[str]:
        """One sentence for each note, with its count."""
        skipped = Counter({"{:,} empty record(s) skipped": self.empty, "{:,} broken record(s) skipped": self.broken})
        remarks = []
        for note, count in (self.notes + skipped).items():
            if "{:,}" in note:
                remarks.append(note.replace("{:,}", f"{count:,}"))
            elif count > 1:
                remarks.append(f"{note} ({count} files)")
            else:
                remarks.append(note)
        return remarks


@dataclass
class File:
    """A file with its read options and its read statistics. The readers set `unit`, `delimiter` and `quoted`.

    Messages name `path`. If the file was downloaded, its bytes are read from `copy`.
    """

    path: Path
    options: ReadOptions
    stats: ReadStats
    unit: str = "line"  # What the numbers of its records count.
    delimiter: str | None = None  # It is None unless the file is a table.
    quoted: bool = True  # Whether a table's quotes wrap cells. Otherwise they are text.
    copy: Path | None = None
    encoding: str = "utf-8"  # Reading the text sets it.

    @property
    def printable_path(self) -> str:
        """The path as valid Unicode, which the bytes of a file's name need not be."""
        return str(self.path).encode("utf-8", "backslashreplace").decode()

    def note(self, message: str) -> None:
        self.stats.notes[message] += 1

    def warn(self, message: str) -> None:
        """Notes a loss of text in this file. After many files, they are only counted."""
        warnings = sum(note.startswith("Warning") for note in self.stats.notes)
        if warnings < MOST_WARNINGS:
            self.note(f"Warning: {message}")
        else:
            self.note("Warning: {:,} more file(s) are not read whole")

    def broken(self, line: int, problem: str) -> None:
        """Reports a broken record: it raises an `InputError`, or with `skip_broken` it counts the record."""
        message = f"{self.path}, {self.unit} {line}: {problem}"
        require(self.options.skip_broken, f"{message}. Correct it, or skip such records with skip_broken=true")
        if not self.stats.broken:
            self.note(f"skipped {message}")
        self.stats.broken += 1

    def preview(self) -> "File":
        """The same file with its own `stats`, for looking ahead without counting anything twice."""
        return replace(self, stats=ReadStats())

    def refuse(self, problem: str) -> NoReturn:
        raise InputError(f"{self.path}: {problem}")

    def unreadable(self, problem: str) -> NoReturn:
        raise UnreadableFileError(f"{self.path}: {problem}")

    def check_expansion(self) -> None:
        """Refuses an archive that would take hours to read, before any of its lines is looked at."""
        with self.open() as (stream, stored), suppress(EOFError):
            size = 0
            while stored.tell() < 1 << 20 and (data := stored.read_from(stream)):
                size += len(data)
                if size > MAX_EXPANSION:
                    self.unreadable(f"its first MiB expands past the limit of {MAX_EXPANSION:,} bytes. Decompress it")

    def check_size(self, line: int, size: int) -> None:
        if size > MAX_RECORD:
            raise InputError(f"{self.path}, line {line}: a record is past the limit of {MAX_RECORD:,} characters")

    @contextmanager
    def open(self) -> Iterator[tuple[Any, "_StoredBytes"]]:
        """The decompressed stream, and the stored bytes. xopen recognises the compression by the first bytes."""
        with (self.copy or self.path).open("rb") as file:
            head = file.read(7)
            stored: Any = _StoredBytes(file)
            # In bzip2, "BZh" and a digit are followed by the signature of a block, or by that of the stream's end.
            if head.startswith(b"BZh") and head[4:] not in (b"1AY", b"\x17rE"):
                stream = stored  # This is text, which xopen would take for bzip2.
            elif head[1:4] == b"\x2a\x4d\x18":  # pzstd begins with a skippable frame, which xopen does not know.
                stream = xopen.xopen(stored, "rb", threads=0, format="zst")
            else:
                stream = xopen.xopen(stored, "rb", threads=0)
            is_compressed = stream is not stored
            yield (stream if is_compressed else file), stored

    def lines(self) -> Iterator[tuple[int, str]]:
        """(line number, the line with its "\\n"). A line that was skipped as broken comes out blank."""
        number = 1
        unfinished = ""  # The start of a line that goes on in the next chunk.
        try:
            for chunk in self._chunks():
                *ends, rest = chunk.split("\n")
                for end in ends:
                    yield number, self._checked(number, f"{unfinished}{end}\n")
                    number += 1
                    unfinished = ""
                unfinished += rest
                self.check_size(number, len(unfinished))
            if unfinished:
                yield number, self._checked(number, unfinished)
        except UnicodeError as error:
            raise InputError(f"{self.path}, after line {number - 1}: {error}") from error
        except EOFError as error:
            self.broken(number, f"the archive is cut short or damaged from here on ({error})")

    def text(self) -> str:
        """All the lines as one text."""
        chunks = []
        size = 0
        with suppress(EOFError, UnicodeError):
            for chunk in self._chunks():
                chunks.append(chunk)
                size += len(chunk)
                if size > MAX_RECORD:
                    self.unreadable(f"as one record, it is past the limit of {MAX_RECORD:,} characters")
            text = "".join(chunks)
            if is_valid_unicode(text):
                return text.removeprefix(BYTE_ORDER_MARK).replace(f"\n{BYTE_ORDER_MARK}", "\n")
        return "".join(line for _, line in self.lines())  # It is slower, but names or skips the broken lines.

    def first_lines(self) -> list[str]:
        """The first lines that are not blank, stripped. The last one may be cut off."""
        text = ""
        with suppress(EOFError, UnicodeError):  # The reader itself reports these, with their line.
            for chunk in self.preview()._chunks():
                text = (text + chunk).lstrip(f"{BYTE_ORDER_MARK} \t\n")
                if len(text) > PREVIEW or text.count("\n") > PREVIEW_LINES:
                    break
        return [line.strip() for line in text.split("\n") if line.strip()]

    def first_two_lines(self) -> tuple[str, str]:
        """Like `first_lines`. A line that the file does not have is empty."""
        lines = [*self.first_lines(), "", ""]
        return lines[0], lines[1]

    def _chunks(self) -> Iterator[str]:
        """The text in pieces, with every line end as "\\n". An `EOFError` means that the archive is damaged.

        A byte that cannot be decoded becomes a surrogate, so that the caller can name its line.
        """
        bytes_before = self.stats.bytes_read
        with self.open() as (stream, stored):
            data = stored.read_from(stream)
            self.encoding = self._encoding_of(data)
            self._check_is_text(data)
            characters = codecs.getincrementaldecoder(self.encoding)("surrogateescape")
            decoder = io.IncrementalNewlineDecoder(characters, translate=True)
            while data:
                yield decoder.decode(data)
                data = stored.read_from(stream)
                self.stats.bytes_read = bytes_before + stored.tell()
            yield decoder.decode(b"", final=True)

    def _encoding_of(self, head: bytes) -> str:
        """The form of Unicode that the first bytes show. The `encoding` option is for all other files."""
        # A short file that ends in a code page's "é" would pass for UTF-8 that was cut off, so it is given twice.
        result = chardet.detect(
            head + head, max_bytes=CHUNK, include_encodings=_RECOGNISED_ENCODINGS, no_match_encoding=None
        )
        if result["encoding"] in (None, "ascii"):
            return self.options.encoding or "utf-8"
        return str(result["encoding"])

    def _check_is_text(self, head: bytes) -> None:
        require(not _NOT_TEXT.match(head), f"{self.path} is a zip, tar, PDF, Office or Arrow file, and not text")
        start = head[:4096].decode(self.encoding, "replace")
        if start.count("\0") > max(len(start) / 100, 1):
            raise InputError(
                f"{self.path} is binary, not text. If it is text in UTF-16 or UTF-32, {_NAME_THE_ENCODING}"
            )

    def _checked(self, number: int, line: str) -> str:
        if is_valid_unicode(line):
            return line.removeprefix(BYTE_ORDER_MARK)  # Files that were joined have byte order marks in the middle.
        advice = f"if the file has another encoding, such as cp1252, {_NAME_THE_ENCODING}"
        self.broken(number, f"the bytes are not valid {self.encoding.upper()} ({advice})")
        return "\n"


class _StoredBytes(io.RawIOBase):
    """A file's stored bytes, as a decompressor reads them.

    Python's bzip2 and xz readers stop without an error at a damaged stream. To detect that, the last byte is given in a
    separate read. If the reader stops early, that byte is still unread.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.size = file.seek(0, io.SEEK_END)
        self._storage_failed = False  # It tells an error of the disk or the network from damage to the archive.
        self._damage = ""
        file.seek(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.file.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.file.seek(offset, whence)

    def tell(self) -> int:
        return self.file.tell()

    def readinto(self, buffer: Any) -> int:
        before_last_byte = self.size - self.tell() - 1
        try:
            data = self.file.read(min(len(buffer), max(before_last_byte, 1)))
        except Exception:
            self._storage_failed = True
            raise
        buffer[: len(data)] = data
        return len(data)

    def read_from(self, stream: Any) -> bytes:
        """The next bytes of the decompressed `stream`. It raises `EOFError` for any damage to the archive."""
        if stream is self.file:
            return stream.read(CHUNK)
        data = b""
        try:
            # A read that fails loses what it had decompressed, so each read is small.
            while not self._damage and len(data) < CHUNK and (more := stream.read1(1024)):
                data += more
        except Exception as error:  # Each decompressor has its own kind of error.
            if self._storage_failed:
                raise
            self._damage = str(error) or type(error).__name__
        if not data and (self._damage or self.tell() < self.size):
            raise EOFError(self._damage or "what follows is not a compressed stream")
        return data
