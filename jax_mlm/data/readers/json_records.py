"""JSON Lines, and JSON arrays of any size."""

import json
import re
from collections.abc import Iterator
from typing import Any

from jax_mlm.data.readers.fields import TEXT_NAMES
from jax_mlm.data.readers.streams import PIECE, File
from jax_mlm.errors import InputError

MAX_METADATA = 200  # Characters; a longer string beside a list may itself be the text.
_TOO_DEEP = "nested past the limit of about 1,000 levels"
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)  # A raw tab inside a string can mean only one thing.


def json_records(file: File, by_line: bool) -> Iterator[tuple[int, Any]]:
    """(line number, value). The first line tells the two layouts apart; `by_line` decides if it cannot."""
    start = (piece.strip() for _, piece in file.preview().pieces() if piece.strip())
    first, second = next(start, ""), next(start, "")
    if first.startswith("[") or first == "{":
        by_line = False
    elif first.endswith("}") and second.startswith("{"):
        by_line = True
    return _lines(file) if by_line else _values(file)


def _lines(file: File) -> Iterator[tuple[int, Any]]:
    for number, line in file.lines():
        if line.isspace() or not line:
            continue
        try:
            value = _DECODER.decode(line)
        except RecursionError:
            file.broken(number, _TOO_DEEP)
        except ValueError as error:
            file.broken(number, f"not valid JSON ({getattr(error, 'msg', error)})")
        else:
            yield number, value


def _values(file: File) -> Iterator[tuple[int, Any]]:
    """The elements of top-level arrays, and any other top-level values."""
    scanner = _Scanner(file)
    while mark := scanner.peek():
        if mark != "[":
            line, value = scanner.value()
            yield from ((line, record) for record in _unwrapped(file, value))
            continue
        scanner.skip()
        while scanner.peek() != "]":
            yield scanner.value()
            if scanner.peek() == ",":
                scanner.skip()
            elif scanner.peek() != "]":
                raise scanner.error("expected ',' or ']'; is the file cut short?")
        scanner.skip()


def _unwrapped(file: File, value: Any) -> list[Any]:
    """The records of {"version": 1, "data": [{...}, ...]}, which would otherwise pass for one record."""
    if not isinstance(value, dict):
        return [value]
    wanted = [name.casefold().partition(".")[0] for name in file.options.field_names] or TEXT_NAMES
    if any(name.casefold() in wanted and not isinstance(item, list) for name, item in value.items()):
        return [value]
    lists = [name for name, item in value.items() if isinstance(item, list) and item]
    # A list of strings beside other fields is more often tags than texts.
    kinds = (dict, str) if len(value) == 1 else dict
    prose = any(isinstance(item, str) and len(item) > MAX_METADATA for item in value.values())
    if prose or not (lists := [name for name in lists if isinstance(value[name][0], kinds)]):
        return [value]
    if len(lists) > 1:
        raise InputError(f"{file.path} is an object with several lists {lists}; export the one with the records")
    file.note(f"records taken from the list {lists[0]!r}")
    return value[lists[0]]


class _Scanner:
    """Parses one value at a time from a window on the file. No record can be skipped: its end is unknown."""

    def __init__(self, file: File) -> None:
        self.file, self.pieces = file, file.pieces()
        self.text, self.at, self.line = "", 0, 1

    def _extend(self) -> bool:
        """Doubles what is held, so that parsing a long value again and again stays linear."""
        parts, wanted = [self.text[self.at :]], max(PIECE, len(self.text) - self.at)
        for _, piece in self.pieces:
            parts.append(piece)
            if (wanted := wanted - len(piece)) <= 0:
                break
        self.text, self.at = "".join(parts), 0
        return len(parts) > 1

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def skip(self) -> None:
        self._move(self.at + 1)

    def peek(self) -> str:
        """The next character that is not space; "" at the end."""
        while True:
            self._move(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._extend():
                return self.text[self.at : self.at + 1]

    def value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise self.error(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                further = self.text.count("\n", self.at, error.pos)
                self.file.check_size(self.line, len(self.text) - self.at)
                if not (ran_out and self._extend()):
                    self.line += further
                    raise self.error(error.msg) from None
            except ValueError as error:
                raise self.error(str(error)) from None
            else:
                line = self.line
                self._move(end)
                return line, value

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.file.path}, line {self.line}: not valid JSON ({problem})")
