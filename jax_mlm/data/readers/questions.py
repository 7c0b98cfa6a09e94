"""Questions with their contexts and answers: SQuAD's nested articles, or one record for each question."""

import math
import re
from collections.abc import Iterator
from typing import Any

from jax_mlm.data.readers.fields import MISSING, lookup, wrong_text
from jax_mlm.data.readers.files import format_of, read_records
from jax_mlm.data.readers.streams import File
from jax_mlm.text.examples import Question
from jax_mlm.text.words import UNSPACED

_COLUMNS = ("question", "context", "answer", "answers")
_ANSWER_NAMES = ("answers", "answer", "answer_text")
_WRITTEN_OUT = re.compile(r"[\[{]+['\"]")  # How a list or an object of strings begins.
_WORD_CHARACTER = re.compile(rf"[^\W{UNSPACED}]")


class _BrokenError(Exception):
    """It says what is wrong with one record."""


def read_questions(file: File, with_answers: bool = True) -> Iterator[tuple[Question, Any]]:
    """Each question, and its id if it has one."""
    form = format_of(file)
    names = file.options.field_names or ("question", "context")
    if len(names) != 2:
        file.refuse("field must name two fields: the question's, and then the context's")
    header_names = [*(name.casefold() for name in names), *_COLUMNS]
    for number, record in read_records(file, "tsv" if form == "text" else form, header_names):
        for flat in _flattened(record):
            key = lookup(flat, "id")
            key = None if key is MISSING else key
            try:
                yield _question(file, flat, names, with_answers), key
            except _BrokenError as error:
                file.broken(number, str(error) if key is None else f"question {key}: {error}")


def _flattened(record: Any) -> Iterator[Any]:
    """An article's or a paragraph's questions, each with the fields of what holds it."""
    for name in ("data", "paragraphs", "qas"):
        if isinstance(record, dict) and isinstance(record.get(name), list):
            shared = {key: value for key, value in record.items() if key != name}
            for item in record[name]:
                yield from _flattened(shared | item if isinstance(item, dict) else item)
            return
    yield record


def _question(file: File, record: Any, names: tuple[str, ...], with_answers: bool) -> Question:
    if not isinstance(record, dict):
        raise _BrokenError("it has no fields, and needs a question and a context")
    values = [lookup(record, name) for name in names]
    if MISSING in values:
        advice = "for others, set field to the question's and the context's"
        raise _BrokenError(f"no field {names[values.index(MISSING)]!r}, only {list(record)}; {advice}")
    question, context = ("" if _is_gap(value) else value for value in values)
    if problem := wrong_text(question, context):
        raise _BrokenError(problem)
    question = question.strip()
    if not with_answers:
        if not question:
            raise _BrokenError("the question is empty")
        return Question([context, question])
    answers = dict.fromkeys(_located(file, context, *answer) for answer in _answers(record, file.options.label))
    if not answers:
        file.note("{:,} question(s) have no answer")
    return Question([context, question, *(text for text, _ in answers)], [str(start) for _, start in answers])


def _answers(record: dict[str, Any], given_name: str | None) -> list[tuple[str, Any]]:
    """Each answer's text, and its start if that is given. An unanswerable question has none."""
    if str(lookup(record, "is_impossible")).casefold() == "true":
        return []
    names = [given_name] if given_name else _ANSWER_NAMES
    found = [value for value in (lookup(record, name) for name in names) if value is not MISSING]
    if not found:
        raise _BrokenError(f"no field {names[0]!r}, only {list(record)}; name the answers' field with data.label")
    pairs: list[tuple[Any, Any]] = []
    for answer in _as_list(found[0]):
        # Hugging Face's layout is one object with a list of texts and a list of starts.
        texts = _as_list(lookup(answer, "text") if isinstance(answer, dict) else answer)
        starts = _as_list(lookup(answer if isinstance(answer, dict) else record, "answer_start"))
        pairs += zip(texts, starts if len(starts) == len(texts) else [None] * len(texts), strict=True)
    if any(text is MISSING for text, _ in pairs):
        raise _BrokenError("an answer has no field 'text'")
    return [(str(text), start) for text, start in pairs if not _is_gap(text) and str(text).strip()]


def _is_gap(value: Any) -> bool:
    """pandas writes a gap as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _located(file: File, context: str, text: str, given: Any) -> tuple[str, int]:
    """An answer without the spaces around it, and its start.

    Starts drift when a tool counts bytes or changes the line ends, so the nearest occurrence is taken.
    """
    answer = text.strip()
    written = re.fullmatch(r"\s*(\d+)(\.0)?\s*", str(given))  # A table's column with gaps holds floats.
    expected = int(written[1]) + len(text) - len(text.lstrip()) if written else None
    if expected is not None and context.startswith(answer, expected):
        return answer, expected
    pattern = r"\s+".join(map(re.escape, answer.split()))  # A copied answer may have a space for a line end.
    in_same_case = list(re.finditer(pattern, context))
    whole = list(filter(_is_whole, in_same_case))
    matches = whole or in_same_case or list(filter(_is_whole, re.finditer(pattern, context, re.IGNORECASE)))
    if not matches and _WRITTEN_OUT.match(answer):
        raise _BrokenError("its answers were saved as one text. Save the table as JSON lines or Parquet")
    if not matches:
        raise _BrokenError(f"the answer {answer[:100]!r} is not in its context")
    if expected is not None:
        file.note("{:,} answer(s) are not at their answer_start, so the nearest occurrence is taken")
    elif len(matches) > 1:
        file.note("{:,} answer(s) without an answer_start occur more than once, so the first is taken")
    nearest = min(matches, key=lambda match: abs(match.start() - (expected or 0)))
    return nearest.group(), nearest.start()


def _is_whole(match: re.Match) -> bool:
    """Whether the match is not a part of a longer word, as the 5 in 1950 is."""
    start, end = match.span()
    return not _WORD_CHARACTER.search(match.string[max(start - 1, 0) : start] + match.string[end : end + 1])
