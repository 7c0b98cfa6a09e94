import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
from xopen import zstd

from jax_mlm import InputError
from jax_mlm.data.config import Source
from jax_mlm.data.readers import streams
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.data.sources.base import open_source
from jax_mlm.utils.progress import Silent

TEXTS = ["Café “Zoë”, open; late.", 'She said "no", twice.', "Two lines,\nin one text."]
RECORDS = [{"id": i, "title": f"Title {i}", "text": text} for i, text in enumerate(TEXTS)]
ASKS_FOR_ENCODING = r"the bytes are not valid UTF-8 .* data\.encoding or --encoding"
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstd.compress}


def table(delimiter=",", header=("id", "title", "text")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *(r.values() for r in RECORDS)])
    return out.getvalue()


FILES = {
    "txt": "\n\n".join(TEXTS) + "\n",
    "jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "csv": table(),
    "tsv": table("\t"),
}


def read(path, content=None, stats=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    parts = open_source(Source(str(path), **options), Silent()).parts
    return [text for part in parts for text in part.documents(stats or ReadStats())]


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("kind", FILES)
def test_every_format_and_compression(kind, suffix, tmp_path):
    assert read(tmp_path / f"my 文本 [1].{kind}{suffix}".upper(), COMPRESSORS[suffix](FILES[kind].encode())) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("kind", FILES)
def test_files_as_windows_saves_them(kind, encoding, tmp_path):
    assert read(tmp_path / f"a.{kind}", f"\n{FILES[kind]}\n\n".replace("\n", "\r\n").encode(encoding)) == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table(";")),
        ("a.csv", "sep=;\n" + table(";")),
        ("a.csv", "My export, March,\n,,\n" + table() + ",,\n"),
        ("a.csv", table(header=("ID", "Title", " TEXT "))),
        ("a.csv", table(header=("id", "label", "review"))),
        ("a.csv", table() + "7,Empty,\n"),
        ("a.csv", table(header=("id", " title", " text")).replace(',"', ', "')),
        ("a.jsonl", FILES["jsonl"].replace('"text"', '"Text"', 1) + '{"text": null}\n{"text": " "}'),
        ("a.jsonl", FILES["json"]),
        ("a.json", FILES["jsonl"]),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", json.dumps({"version": "1.0", "data": RECORDS})),
        ("wiki_00", FILES["jsonl"]),
    ],
)
def test_ordinary_variants(name, content, tmp_path):
    assert read(tmp_path / name, content) == TEXTS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([*RECORDS, {"id": 9}]), tmp_path / "a.parquet", row_group_size=2
    )
    assert read(tmp_path / "a.parquet") == TEXTS
    with pytest.raises(InputError, match="cut short"):
        read(tmp_path / "b.parquet", (tmp_path / "a.parquet").read_bytes()[:-20])


def test_values_and_lines_may_straddle_what_is_read_at_once(tmp_path, monkeypatch):
    for size in (5, 7, 31):
        monkeypatch.setattr(streams, "CHUNK", size)
        assert read(tmp_path / "a.json", json.dumps(RECORDS)) == read(tmp_path / "a.csv", FILES["csv"]) == TEXTS


def test_stray_quotes_in_a_tsv_are_text(tmp_path):
    texts = ['"It opens but never closes', "Plain words", 'Ends with one"', '"Whole" and more']
    endings = ["\n", "\textra\n"]
    content = "".join(f"{i}\t{text}\t4.5{endings[i % 2]}" for i, text in enumerate(texts))
    assert read(tmp_path / "a.tsv", content, field="2") == texts


def test_fields_can_be_named_nested_or_numbered(tmp_path):
    assert read(tmp_path / "a.jsonl", '{"meta": {"Body": "deep"}, "text": "top"}', field="meta.body") == ["deep"]
    assert read(tmp_path / "a.csv", table(), field="2") == ["Title 0", "Title 1", "Title 2"]


def test_plain_text_says_how_it_was_split(tmp_path):
    stats = ReadStats()
    assert read(tmp_path / "a.txt", "one\ntwo\n\n", stats) == ["one", "two"]
    assert list(stats.notes) == ["plain text, a document per line (documents=line)"]
    assert read(tmp_path / "a.txt", "one\ntwo\n\nthree", documents="line") == ["one", "two", "three"]
    assert read(tmp_path / "a.txt", documents="file") == ["one\ntwo\n\nthree"]


def test_folders_and_globs(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("b.txt", "a.txt", "deep/c.txt", "README.md", ".hidden.txt", "logo.png"):
        (tmp_path / name).write_text(f"{name}\nmore\n")
    assert read(tmp_path) == read(tmp_path / "**" / "*.txt") == ["a.txt\nmore", "b.txt\nmore", "deep/c.txt\nmore"]
    assert read(tmp_path / "*.txt") == ["a.txt\nmore", "b.txt\nmore"]
    assert "left out: 1 hidden, 1 READMEs or licences, 1 .png" in open_source(Source(str(tmp_path)), Silent()).notes[0]
    with pytest.raises(InputError, match="no such file"):
        read(tmp_path / "*.csv")


BROKEN = [
    ("a.jsonl", '{"text": "a"}\n{"text": "b\n{"text": "c"}\n', "line 2: not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n{"text": "c"}\n', "line 2: no field 'text'"),
    ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}\n{"text": "c"}\n', "line 2: the text is list"),
    ("a.jsonl", '{"text": "a"}\n{"text": "\\ud800"}\n{"text": "c"}\n', "line 2: the text is not valid Unicode"),
    ("a.jsonl", '{"text": "a"}\n{"text": ' + "[" * 100_000 + '}\n{"text": "c"}\n', "line 2: nested past the limit"),
    (
        "a.jsonl",
        b'{"text": "a", "x": "\xc3\xa9"}\n{"text": "\xe9"}\n{"text": "c"}\n',
        "line 2: the bytes are not valid UTF-8",
    ),
    ("a.csv", "id,text\n1,a\n2,b, unquoted\n3,c\n", "line 3: 3 cells under 2 columns"),
    ("a.csv", 'id,text\n1,a\n2,"b" stray\n3,c\n', "line 3: a quote is stray"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_record_is_an_error_or_is_counted(name, content, message, tmp_path):
    with pytest.raises(InputError, match=f"{name}, {message}"):
        read(tmp_path / name, content)
    stats = ReadStats()
    assert read(tmp_path / name, None, stats, skip_broken=True) == ["a", "c"]
    assert stats.broken == 1


@pytest.mark.parametrize("suffix", list(COMPRESSORS)[1:])
def test_a_truncated_archive_is_an_error(suffix, tmp_path):
    data = COMPRESSORS[suffix]("".join(f'{{"text": "line {i}"}}\n' for i in range(30_000)).encode())
    with pytest.raises(InputError, match=r"line \d+: the archive is cut short"):
        read(tmp_path / f"a.jsonl{suffix}", data[: len(data) * 2 // 3])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"question": "why so", "answer": "because"}', r"\['question', 'answer'\]"),
        ("a.json", FILES["json"][:-30], "line 1[45]: not valid JSON"),
        ("a.json", FILES["json"][:-1], "cut short"),
        ("a.txt", "café\n".encode("cp1252") + "café\n".encode(), "line 1: the bytes are not valid UTF-8"),
        ("a.json", FILES["json"][:-2] + ",\n]", "save it as JSON lines"),
        ("a.json", FILES["json"] * 2, "save it as JSON lines"),
        ("a.json", '[{"text": "a"}, {"text": 7}]', "record 2: the text is int"),
        ("a.json", "[" * 100_000, "nested past the limit"),
        ("a.csv", "текст,метка\nкот,да\n".encode("cp1251"), "line 1: the bytes are not valid UTF-8"),
        ("a.txt", b"corpus.txt".ljust(257, b"\0") + b"ustar\0".ljust(255, b"\0") + b"words\n" * 50_000, "tar"),
        ("a.csv", b"PK\x03\x04" + bytes(50), "zip"),
        ("a.txt", bytes(range(256)) + bytes(100), "binary"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_what_is_ambiguous_or_wrong_is_explained(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, "cp1252") for text in ("café", "£5", "BMW für Müller", "½ cup", "Ø", "it’s “fine”")),
        ("Привет, мир", "cp1251"),
        ("Bugün hava çok güzel, ışık ve ağaç.", "cp1254"),
        ("これは日本語の文章です。今日はとても良い天気ですね。", "shift_jis"),
        ("这是一个中文句子，今天的天气非常好。", "gbk"),
        ("이것은 한국어 문장입니다. 오늘 날씨가 좋습니다.", "euc-kr"),
    ],
)
def test_a_code_page_is_asked_for_and_never_guessed(text, encoding, tmp_path):
    with pytest.raises(InputError, match=f"line 1: {ASKS_FOR_ENCODING}"):
        read(tmp_path / "a.txt", text.encode(encoding))
    assert read(tmp_path / "a.txt", encoding=encoding) == [text]

    lines = ["plain words"] * 10_000 + [text] * 3
    with pytest.raises(InputError, match=f"line 10001: {ASKS_FOR_ENCODING}"):
        read(tmp_path / "a.txt.gz", gzip.compress("\n".join(lines).encode(encoding)))
    assert read(tmp_path / "a.txt.gz", encoding=encoding) == lines


@pytest.mark.parametrize("kind", FILES)
def test_every_format_asks_for_a_code_page_and_uses_it(kind, tmp_path):
    with pytest.raises(InputError, match=ASKS_FOR_ENCODING):
        read(tmp_path / f"a.{kind}", FILES[kind].replace("\n", "\r\n").encode("cp1252"))
    assert read(tmp_path / f"a.{kind}", encoding="cp1252") == TEXTS


def test_a_folder_may_mix_unicode_with_one_code_page(tmp_path):
    encodings = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
    for encoding in encodings:
        (tmp_path / f"{encoding}.txt").write_bytes(TEXTS[0].encode(encoding))
    assert read(tmp_path, encoding="cp1252") == [TEXTS[0]] * len(encodings)


def test_utf8_is_read_however_late_its_first_accent_comes(tmp_path):
    lines = ["plain words"] * 10_000 + [TEXTS[0]]
    assert read(tmp_path / "a.txt", "\n".join(lines)) == lines


def test_the_content_decides_the_compression_and_not_the_name(tmp_path):
    data = FILES["jsonl"].encode()
    assert read(tmp_path / "a.jsonl.gz", data) == read(tmp_path / "a.jsonl", lzma.compress(data)) == TEXTS
    assert read(tmp_path / "a.txt", "BZh is a word") == ["BZh is a word"]
    skippable_frame = b"\x50\x2a\x4d\x18\x04\0\0\0\0\0\0\0"  # pzstd begins its files with one.
    assert read(tmp_path / "a.jsonl.zst", skippable_frame + zstd.compress(data)) == TEXTS


def test_json_as_python_and_other_tools_write_it(tmp_path):
    texts = [*TEXTS, "a\tb 😀"]
    records = [{"id": 10**30, "score": float("nan"), "cut": "\ud83d", "text": text} for text in texts]
    assert read(tmp_path / "a.json", json.dumps(records).replace("\\t", "\t")) == texts


def test_json_past_the_limit_is_read_only_as_json_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_RECORD", 4096)
    with pytest.raises(InputError, match=r"past the limit .* save it as JSON lines"):
        read(tmp_path / "a.json", json.dumps(RECORDS * 50))
    assert read(tmp_path / "a.json", FILES["jsonl"] * 50) == TEXTS * 50


@pytest.mark.parametrize("suffix", list(COMPRESSORS)[1:])
def test_skip_broken_keeps_what_comes_before_the_damage(suffix, tmp_path):
    lines = [f"line {number}" for number in range(5000)]
    data = COMPRESSORS[suffix]("\n".join(lines).encode()) + b"\nsome other bytes"
    kept = read(tmp_path / f"a.txt{suffix}", data, skip_broken=True)
    assert kept == lines[: len(kept)]
    assert len(kept) > 4890


def test_skip_broken_passes_over_zero_bytes_and_bad_bytes_in_utf8(tmp_path):
    line = b'{"text": "a"}\n'
    assert read(tmp_path / "a.jsonl", line * 999 + bytes(4096) + b"\n" + line, skip_broken=True) == ["a"] * 1000
    assert read(tmp_path / "a.txt", "café\n".encode() + b"a\xe9\xe8\xe0\nok\n", skip_broken=True) == ["café", "ok"]


@pytest.mark.parametrize("kind", ["txt", "jsonl"])
def test_a_record_past_the_limit_is_refused(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_RECORD", 2 << 20)
    with pytest.raises(InputError, match="line 1: a record is past the limit"):
        read(tmp_path / f"a.{kind}", '{"text": "' + "x" * (9 << 20))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", '{"id": 1, "body": "An article", "tags": ["news", "sport"]}', ["An article"]),
        ("a.csv", "label,message\nimage,A cat\ntext,Hello there\nimage,A dog\n", ["A cat", "Hello there", "A dog"]),
        ("a.tsv", 'id\ttext\n1\t"I never.\n2\tHe left.\n3\tIt ends."\n', ['"I never.', "He left.", 'It ends."']),
        ("a.csv", "id,headline\n" + "0,Story | 2024\n" * 9, ["Story | 2024"] * 9),
    ],
)
def test_data_is_not_taken_for_structure(name, content, expected, tmp_path):
    assert read(tmp_path / name, content) == expected


@pytest.mark.parametrize("suffix", list(COMPRESSORS)[1:])
def test_every_stream_of_an_archive_is_read_or_reported(suffix, tmp_path):
    stream = COMPRESSORS[suffix](b"some words\n")
    assert read(tmp_path / f"a.txt{suffix}", stream * 3) == ["some words"] * 3
    with pytest.raises(InputError, match="damaged"):
        read(tmp_path / f"a.txt{suffix}", stream + b"\xff" + stream[1:] + stream)


def test_an_unclosed_quote_counts_every_line_that_it_swallows(tmp_path):
    stats = ReadStats()
    assert read(tmp_path / "a.csv", 'id,text\n1,a\n2,"b\n' + "3,c\n" * 50, stats, skip_broken=True) == ["a"]
    assert stats.broken == 51
