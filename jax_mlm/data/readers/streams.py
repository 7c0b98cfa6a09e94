"""From a file's bytes to its lines: decompression, encodings and the size limit."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from jax_mlm.data.config import ReadOptions
from jax_mlm.errors import InputError, require
from jax_mlm.storage import Path

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RECORD = 64 << 20  # Characters; the longest books are a quarter of this.
PIECE = 1 << 20
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: zstd.open(file, options=_LONG_WINDOW),
}
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, OSError)
_MARKS = [
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
]
_NOT_TEXT = re.compile(rb"PK\x03\x04|%PDF-|\xd0\xcf\x11\xe0|ARROW1|7z\xbc\xaf|.{257}ustar[\x00 ]", re.DOTALL)
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has accents here and there; other alphabets give whole words of high bytes.
_NOT_WESTERN = re.compile("[\udcc0-\udcff]{4}|[\udc80-\udcff]{6}|[\udc81\udc8d\udc8f\udc90\udc9d]")


@dataclass
class Tally:
    """What readers guessed (`notes`, each with the number of files) and passed over."""

    notes: Counter[str] = field(default_factory=Counter)
    empty: int = 0
    broken: int = 0
    bytes_read: int = 0

    def remarks(self) -> list[str]:
        skipped = {"empty": self.empty, "broken": self.broken}
        return [*self.notes, *(f"{count:,} {kind} record(s) skipped" for kind, count in skipped.items() if count)]


@dataclass
class File:
    """A file, how to read it, and where to count what happens. The table reader sets `semicolons`.

    Messages name `path`. The bytes are read from `copy`, where it was downloaded there.
    """

    path: Path
    options: ReadOptions
    tally: Tally
    semicolons: bool = False
    copy: Path | None = None

    @property
    def stored(self) -> Path:
        return self.copy or self.path

    def note(self, message: str) -> None:
        self.tally.notes[message] += 1

    def broken(self, line: int, problem: str, unit: str = "line") -> None:
        """Raises, unless broken records are to be skipped and counted."""
        message = f"{self.path}, {unit} {line}: {problem}"
        require(self.options.skip_broken, f"{message}. Mend it, or pass over such records with skip_broken=true")
        if not self.tally.broken:
            self.note(f"skipped {message}")
        self.tally.broken += 1

    def preview(self) -> "File":
        """The same file, for a look ahead that leaves no trace in the tally."""
        return File(self.path, self.options, Tally(), copy=self.copy)

    @contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """The decompressed stream and the raw one. Compression is known by content, not by name."""
        with self.stored.open("rb") as raw:
            magic = raw.read(10)
            raw.seek(0)
            openers = [opener for pattern, opener in _DECOMPRESSORS.items() if re.match(pattern, magic)]
            stream = openers[0](raw) if openers else raw
            if isinstance(stream, bz2.BZ2File | lzma.LZMAFile):
                # These take a damaged later stream for trailing garbage, and end in silence.
                stream._buffer.raw._trailing_error = ()  # type: ignore[union-attr]
            yield stream, raw

    def pieces(self) -> Iterator[tuple[int, str]]:
        """(line number, text up to a line's end or `PIECE` characters), with every line end as "\\n"."""
        number, start = 1, self.tally.bytes_read
        with self.open() as (stream, raw):
            try:
                encoding = self._encoding(stream)
                mend = _Mender(self, guessed=encoding is None)
                text = io.TextIOWrapper(stream, encoding or "utf-8", "surrogateescape")
                unreported = 0
                while piece := text.readline(PIECE):
                    yield number, piece if piece.isascii() else mend(number, piece)
                    number += piece.endswith("\n")
                    if (unreported := unreported + len(piece)) >= PIECE:
                        self.tally.bytes_read, unreported = start + raw.tell(), 0
                self.tally.bytes_read = start + raw.tell()
            except UnicodeError as error:
                raise InputError(f"{self.path}, after line {number - 1}: {error}") from error
            except _DAMAGE as error:
                if stream is raw or getattr(error, "errno", None):  # The disk's fault, not the archive's.
                    raise
                self.broken(number, f"the archive is cut short or damaged from here on ({error})")

    def lines(self) -> Iterator[tuple[int, str]]:
        """(line number, the line with its "\\n"). A line that was skipped as broken comes out blank."""
        held: list[str] = []
        for number, piece in self.pieces():
            if len(piece) == PIECE and not piece.endswith("\n"):
                held.append(piece)
                self.check_size(number, len(held) * PIECE)
                continue
            yield number, "".join([*held, piece]) if held else piece
            held = []
        if held:
            yield number, "".join(held)

    def check_size(self, line: int, size: int) -> None:
        if size > MAX_RECORD:
            raise InputError(f"{self.path}, line {line}: a record is past the limit of {MAX_RECORD:,} characters")

    def _encoding(self, stream: IO[bytes]) -> str | None:
        head = stream.read(4096)
        stream.seek(0)
        require(
            not _NOT_TEXT.match(head),
            f"{self.path} is a zip, tar, PDF, Office or Arrow file: unpack it, or export it as text, CSV, "
            "JSON Lines or Parquet",
        )
        for marks, encoding in _MARKS:
            if head.startswith(marks):
                return encoding
        if self.options.encoding or b"\0" not in head:
            return self.options.encoding
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if max(even, odd) > 8 * min(even, odd) and even + odd > max(1, len(head) // 20):
            return "utf-16-be" if even > odd else "utf-16-le"
        require(even + odd < max(2, len(head) // 100), f"{self.path} is binary, not text; if it is text, set encoding")
        return None


class _Mender:
    """Takes a file that is not UTF-8 for Windows-1252, as long as nothing in it speaks against that."""

    def __init__(self, file: File, guessed: bool) -> None:
        self.file, self.guessed, self.seen_utf8, self.western_from = file, guessed, False, 0

    def __call__(self, number: int, piece: str) -> str:
        clean = not _UNDECODED.search(piece)
        self.seen_utf8 = self.seen_utf8 or clean
        if self.western_from and clean:
            raise InputError(
                f"{self.file.path}: line {number} is UTF-8 but line {self.western_from} is not. Mend the file, "
                "or set encoding=cp1252, or encoding=utf-8 with skip_broken=true"
            )
        if clean:
            return piece.removeprefix("\ufeff")  # Joined files carry their marks along.
        if not self.guessed or self.seen_utf8 or _DECODED.search(piece):
            self.file.broken(
                number, f"the bytes are not valid {self.file.options.encoding or 'UTF-8'} (is it encoding=cp1252?)"
            )
            return "\n" * piece.endswith("\n")
        require(
            not _NOT_WESTERN.search(piece),
            f"{self.file.path}, line {number}: neither UTF-8 nor Windows-1252; name it, as in encoding=cp1251",
        )
        if not self.western_from:
            self.western_from = number
            self.file.note("not UTF-8, so read as Windows-1252 (set encoding if that is wrong)")
        return piece.encode("utf-8", "surrogateescape").decode("cp1252")
