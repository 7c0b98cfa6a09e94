"""From a file's bytes to its lines: decompression, decoding and the size limit."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any, NoReturn, cast

import chardet
import xopen

from jax_mlm.data.config import ReadOptions
from jax_mlm.data.removals import Removals
from jax_mlm.text.examples import SURROGATE
from jax_mlm.utils import MAX_EXPANSION, MAX_RECORD, InputError, require
from jax_mlm.utils.storage import Path

CHUNK, PREVIEW = 1 << 16, 1 << 20
MOST_WARNINGS = 20
LEAST_CONFIDENCE = 0.4  # Below this, chardet takes some Western text with few accents for Baltic or Turkish.
_LONG_ASCII = re.compile(rb"([\t-~]{24})[\t-~]+([\t-~]{24})")  # Shortened, as ASCII tells chardet nothing.
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe1-\xef][\x80-\xbf]{2}|[\xe0\xf0][\x90-\xbf][\x80-\xbf]")
_NOT_LATIN = re.compile(rb"[\x80-\xff]{4}|([\x80-\xff][\x40-\xff]){5}")  # In Big5, a second byte may be ASCII.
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
        notes = self.notes + Counter(
            {"{:,} empty record(s) skipped": self.empty, "{:,} broken record(s) skipped": self.broken}
        )
        return [x.replace("{:,}", f"{n:,}") if "{:,}" in x else x + f" ({n} files)" * (n > 1) for x, n in notes.items()]


@dataclass
class File:
    """A file with its read options and its read statistics. The readers set `unit`, `delimiter` and `quoted`.

    Messages name `path`. If the file was downloaded, its bytes are read from `copy`.
    """

    path: Path
    options: ReadOptions
    stats: ReadStats
    unit: str = "line"  # What the numbers of its records count.
    delimiter: str | None = None
    quoted: bool = True
    copy: Path | None = None
    encoding: str | None = None  # `chunks` sets it.

    @property
    def printable_path(self) -> str:
        """The path as valid Unicode, which the bytes of a file's name need not be."""
        return str(self.path).encode("utf-8", "backslashreplace").decode()

    def note(self, message: str) -> None:
        self.stats.notes[message] += 1

    def warn(self, message: str) -> None:
        """Notes a loss of text in this file. After many files, they are only counted."""
        named = sum(note.startswith("Warning") for note in self.stats.notes)
        self.note(f"Warning: {message}" if named < MOST_WARNINGS else "Warning: {:,} more file(s) are not read whole")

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
                if (size := size + len(data)) > MAX_EXPANSION:
                    self.unreadable(f"its first MiB expands past the limit of {MAX_EXPANSION:,} bytes. Decompress it")

    @contextmanager
    def open(self) -> Iterator[tuple[Any, "_Stored"]]:
        """The decompressed stream, and the stored bytes. xopen recognises the compression by the first bytes."""
        with (self.copy or self.path).open("rb") as file:
            head, raw = file.read(7), cast(Any, _Stored(file))
            pzstd = head[1:4] == b"\x2a\x4d\x18"  # It begins with a skippable frame, which xopen does not know.
            text = head.startswith(b"BZh") and head[4:] not in (b"1AY", b"\x17rE")  # xopen would take it for bzip2.
            stream = raw if text else xopen.xopen(raw, "rb", threads=0, format="zst" if pzstd else None)
            yield file if stream is raw else stream, raw

    def chunks(self) -> Iterator[str]:
        """The text in pieces, with every line end as "\\n". An `EOFError` means that the archive is damaged."""
        start, self.encoding, decoder = self.stats.bytes_read, None, codecs.getincrementaldecoder("ascii")()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        with self.open() as (stream, stored):
            head = data = stored.read_from(stream)
            require(not _NOT_TEXT.match(head), f"{self.path} is a zip, tar, PDF, Office or Arrow file, and not text")
            wide = head.count(0, 0, 4096) > max(len(head[:4096]) / 100, 1)  # UTF-16 and UTF-32 are full of zero bytes.
            while data:
                # ASCII reads the same in every encoding that we detect, so detection waits for a non-ASCII byte.
                if self.encoding is None and (self.options.encoding or wide or not data.isascii()):
                    with suppress(EOFError):  # The next read raises it again.
                        data += stored.read_from(stream)
                    self.encoding = self._encoding(data, wide)
                    decoder = codecs.getincrementaldecoder(self.encoding)("surrogateescape")
                mixed = self.encoding == "cp1252" and not self.options.encoding and _UTF8_CHARACTER.search(data)
                require(not mixed, f"{self.path} mixes UTF-8 and Windows-1252. Correct it, or set encoding")
                yield newlines.decode(decoder.decode(data))
                data, self.stats.bytes_read = stored.read_from(stream), start + stored.tell()
            yield newlines.decode(decoder.decode(b"", final=True), final=True)

    def lines(self) -> Iterator[tuple[int, str]]:
        """(line number, the line with its "\\n"). A line that was skipped as broken comes out blank."""
        number, rest = 1, ""
        try:
            for chunk in self.chunks():
                *ends, start = chunk.split("\n")
                for end in ends:
                    yield number, self._checked(number, f"{rest}{end}\n")
                    number, rest = number + 1, ""
                rest += start
                self.check_size(number, len(rest))
            if rest:
                yield number, self._checked(number, rest)
        except UnicodeError as error:
            raise InputError(f"{self.path}, after line {number - 1}: {error}") from error
        except EOFError as error:
            self.broken(number, f"the archive is cut short or damaged from here on ({error})")

    def text(self) -> str:
        """All the lines as one text."""
        chunks, size = [], 0
        with suppress(EOFError, UnicodeError):
            for chunk in self.chunks():
                chunks.append(chunk)
                size += len(chunk)
                if size > MAX_RECORD:
                    self.unreadable(f"as one record, it is past the limit of {MAX_RECORD:,} characters")
            text = "".join(chunks)
            if text.isascii() or not SURROGATE.search(text):
                return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
        return "".join(line for _, line in self.lines())  # It is slower, but names or skips the broken lines.

    def first_lines(self) -> list[str]:
        """The first lines that are not blank, stripped. The last one may be cut off."""
        text = ""
        with suppress(EOFError, UnicodeError):  # The reader itself reports these, with their line.
            for chunk in self.preview().chunks():
                if len(text := (text + chunk).lstrip("\ufeff \t\n")) > PREVIEW or text.count("\n") > 20:
                    break
        return [line.strip() for line in text.split("\n") if line.strip()]

    def check_size(self, number: int, size: int) -> None:
        if size > MAX_RECORD:
            raise InputError(f"{self.path}, line {number}: a record is past the limit of {MAX_RECORD:,} characters")

    def _checked(self, number: int, line: str) -> str:
        if line.isascii() or not SURROGATE.search(line):
            return line.removeprefix("\ufeff")  # Files that were joined have byte order marks in the middle.
        self.broken(number, f"the bytes are not valid {self.encoding} (set encoding if the file has another)")
        return "\n"

    def _encoding(self, sample: bytes, wide: bool) -> str:
        """A byte order mark decides first, then the `encoding` option, then the content."""
        named, text = self.options.encoding, sample.decode("utf-8", "surrogateescape")
        # chardet would take UTF-8 with one bad byte for another encoding. We report that byte's line instead.
        first = next((line for line in text.split("\n") if not line.isascii()), "")
        valid = not SURROGATE.search(first) or len(_UTF8_CHARACTER.findall(sample)) >= len(SURROGATE.findall(text))
        if sample.startswith(codecs.BOM_UTF8) or (valid and not named and not wide):
            return "UTF-8"
        era, sample = chardet.EncodingEra.MODERN_WEB, _LONG_ASCII.sub(rb"\1\2", sample)
        found = chardet.detect(sample, encoding_era=era, prefer_superset=True, compat_names=False)
        if named and found["encoding"] not in ("utf-16", "utf-32"):
            return named
        require(found["encoding"] or not wide, f"{self.path} is binary, not text. If it is text, set encoding")
        few_accents = found["confidence"] < LEAST_CONFIDENCE and not _NOT_LATIN.search(sample)
        encoding = "cp1252" if few_accents else found["encoding"] or "cp1252"
        self.note(f"not UTF-8, so read as {encoding} (set encoding if that is wrong)")
        return encoding


class _Stored(io.RawIOBase):
    """A file's stored bytes, as a decompressor reads them.

    Python's bzip2 and xz readers stop without an error at a damaged stream. To detect that, the last byte is given in a
    separate read. If the reader stops early, that byte is still unread.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.size, self.failed, self.damage = file, file.seek(0, io.SEEK_END), False, ""
        self.seek, self.tell, self.readable, self.seekable = file.seek, file.tell, file.readable, file.seekable  # type: ignore[method-assign]
        file.seek(0)

    def readinto(self, buffer: Any) -> int:
        self.failed = True
        data = self.file.read(min(len(buffer), max(self.size - self.tell() - 1, 1)))
        buffer[: len(data)], self.failed = data, False
        return len(data)

    def read_from(self, stream: Any) -> bytes:
        """The next bytes of the decompressed `stream`. It raises `EOFError` for any damage to the archive."""
        if stream is self.file:
            return stream.read(CHUNK)
        data = b""
        try:
            # A read that fails loses what it had decompressed, so each read is small.
            while not self.damage and len(data) < CHUNK and (more := stream.read1(1024)):
                data += more
        except Exception as error:  # Each decompressor has its own kind of error.
            if self.failed:
                raise
            self.damage = str(error) or type(error).__name__
        if not data and (self.damage or self.tell() < self.size):
            raise EOFError(self.damage or "what follows is not a compressed stream")
        return data
