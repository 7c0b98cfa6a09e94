"""Labelled files as people save them. Each gives the clean file's examples, or an error that names the cause."""

import csv
import io
import json
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import format_of, write_beir
from jax_mlm import InputError
from jax_mlm.data.config import ReadOptions, Source
from jax_mlm.data.readers.beir import Beir, read_run
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.data.sources.examples import open_examples
from jax_mlm.objectives.finetuning.classify import Classify, Regress
from jax_mlm.objectives.registry import objective_class
from jax_mlm.text.examples import DatasetStats
from jax_mlm.utils.storage import as_path


def read(path, kind="classify", content=None, stats=None, **options):
    """The examples, after the checks that a new run makes on their labels."""
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    opened = open_examples(Source(str(path), **options), format_of(kind), ("train",))
    task = objective_class(kind)
    examples = [(*texts, *labels) for part in opened.parts for texts, labels in part.read(stats or ReadStats())]
    if kind == "classify" and "skip_labels" not in options:
        counts = Counter(example[-1] for example in examples)
        task.variant(task.Config(), DatasetStats(tuple(counts))).check_labels(task.Config(), counts)
    return examples


def is_regression(examples):
    return Classify.variant(Classify.Config(), DatasetStats(tuple({row[-1] for row in examples}))) is Regress


def lines(rows, delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


MOODS = [(f"film number {n}", ("pos", "neg")[n % 2]) for n in range(30)]
TAGGED = [("Ann", "left", "Rome", "B-PER", "O", "B-LOC"), ("She", "ran", "O", "O")]
CONLL = "Ann\tB-PER\nleft\tO\nRome\tB-LOC\n\nShe\tO\nran\tO\n"
QUESTIONS = [(f"how is {n} done", f"how to do {n}", str(n % 2)) for n in range(10)]


@pytest.mark.parametrize(
    ("kind", "name", "content", "expected"),
    [
        ("classify", "a.csv", ",0,1\n" + lines((str(n), *row) for n, row in enumerate(MOODS)), MOODS),
        ("classify", "a.csv", "0,1\n" + lines(MOODS), MOODS),
        ("classify", "a.csv", "Film reviews, March 2024\ntext,label\n" + lines(MOODS), MOODS),
        ("classify", "a.csv", "phrase,mood\n" + lines(MOODS), MOODS),
        ("classify", "a.csv", lines(MOODS[:3]), MOODS[:3]),
        (
            "classify",
            "a.csv",
            "good film,up\nbad film,no\nso dull,no\n",
            [("good film", "up"), ("bad film", "no"), ("so dull", "no")],
        ),
        (
            "classify",
            "a.csv",
            "pay now,question\npay how,question\ntoo slow,rant\n",
            [("pay now", "question"), ("pay how", "question"), ("too slow", "rant")],
        ),
        (
            "classify",
            "a.csv",
            "Hi,rare\n" + lines(MOODS * 80) + "Ho,rare\n",
            [("Hi", "rare"), *MOODS * 80, ("Ho", "rare")],
        ),
        (
            "classify",
            "a.tsv",
            "x\t0.5\ta b\tc d\n" * 3 + "x\t1\te f\tg h\tfrom a site\n",
            [("a b", "c d", "0.5")] * 3 + [("e f", "g h", "1")],
        ),
        ("classify", "a.tsv", "text,label\n" + lines(MOODS), MOODS),
        ("classify", "a.jsonl", '{"text": "a", "label": ["pos"]}', [("a", "pos")]),
        ("classify", "a.csv", "text,label\na,+\nb,-\n", [("a", "+"), ("b", "-")]),
        ("embed", "a.csv", lines(row[:2] for row in QUESTIONS), [row[:2] for row in QUESTIONS]),
        ("embed", "a.csv", "question1,question2,label\n" + lines(QUESTIONS), [row[:2] for row in QUESTIONS[1::2]]),
        ("embed", "a.jsonl", '{"id": 1, "text": "One thing. Another thing."}', [("Another thing.", "One thing.")]),
        ("classify", "a.csv", "text,label\n" + lines(MOODS) + "Text,Label\n" + lines(MOODS), MOODS * 2),
        (
            "classify",
            "a.csv",
            "text,label\n" + lines([("a b", "average"), ("c d", "good")] * 9),
            [("a b", "average"), ("c d", "good")] * 9,
        ),
        (
            "classify",
            "a.csv",
            "is it good,question\n" + lines(MOODS * 70) + "is it bad,question\n",
            [("is it good", "question"), *MOODS * 70, ("is it bad", "question")],
        ),
        ("embed", "a.csv", "query,positive,negative_score\na b,c d,0.3\n", [("a b", "c d")]),
        ("tag", "a.tsv", "word\ttag\tpos\n" + CONLL.replace("\n", "\tX\n").replace("\n\tX", "\n"), TAGGED),
        ("tag", "a.tsv", "Words\tB-title\nfail\tO\n", [("Words", "fail", "B-title", "O")]),
        ("tag", "a.tsv", "tokens\tner_tags\n" + CONLL, TAGGED),
        ("tag", "a.txt", "# newdoc\n# id=1\n" + CONLL.replace("\t", " "), TAGGED),
        ("tag", "a.tsv", "tag\tword\nB-PER\tAnn\nO\tleft\nB-LOC\tRome\n\nO\tShe\nO\tran\n", TAGGED),
        ("tag", "a.tsv", "s0\tAnn\tB-PER\ns0\tleft\tO\ns0\tRome\tB-LOC\n\ns1\tShe\tO\ns1\tran\tO\n", TAGGED),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_file_gives_its_examples(tmp_path, kind, name, content, expected):
    assert read(tmp_path / name, kind, content) == expected


@pytest.mark.parametrize(
    ("kind", "name", "content", "message"),
    [
        ("classify", "a.csv", "text,label\na,positive\nb,Positive\nc,negative\n", "seem to be one class"),
        ("classify", "a.csv", "text,label\na,1\nb,01\nc,2\n", "seem to be one class"),
        *(
            ("classify", "a.csv", f"text,label\na,pos\nb,{gap}\nc,neg\n", "line 3.*missing")
            for gap in ("NA", "NULL", "-")
        ),
        ("classify", "a.csv", "text,label\na,0\nb,1\nc,2\nd,-1\ne,0\n", r"skip_labels=\[-1\]"),
        (
            "classify",
            "a.csv",
            "text,label\n" + lines(("a", str(n // 2 * 7)) for n in range(60)),
            "objective.regression",
        ),
        ("classify", "a.csv", "text,label\n" + lines(("a", f"${n // 2}") for n in range(60)), "objective.regression"),
        ("classify", "a.csv", "pos,good film\nneg,slow, but fine\n", "line 2: 3 cells"),
        ("classify", "a.csv", "neg,slow, but fine\npos,good film\n", "line 2: 2 cells"),
        ("classify", "a.csv", "Customer's comment,Overall mood\n" + lines(MOODS), "data.header"),
        ("classify", "a.csv", "Customer's comment,Overall mood\n" + lines(MOODS[:4]), "line 1.*a header"),
        ("classify", "a.csv", "Film reviews, March 2024\n" + lines(MOODS), "data.header"),
        ("classify", "a.csv", "text,label\n" + lines(MOODS) + "Total,151\n", "line 32.*a total"),
        ("classify", "a.csv", "text,label\n" + lines(MOODS) + "Gesamt,151\n", "line 32.*a total"),
        ("classify", "a.csv", "text,score\na,0.5\nb,0.7\nAverage,0.6\n", "line 4.*a total"),
        ("classify", "a.csv", "text,source,target,label\na b,en,de,1\n", "data.field"),
        ("classify", "a.csv", "text,emotion,score\na b,joy,0.9\n", "data.label"),
        ("classify", "a.csv", "review,author,label\ngood film,Ann Lee,1\n", "data.field"),
        ("classify", "a.tsv", lines(MOODS), "data.format=csv"),
        ("classify", "a.txt", "__label__pos good film\n__label__neg bad film\n", "fastText"),
        ("classify", "a.json", '{"text": {"0": "a", "1": "b"}, "label": {"0": 1, "1": 0}}', "orient='records'"),
        ("classify", "a.csv", f"text,label\na,{'x' * 1001}\n", "limit of 1,000 characters"),
        ("embed", "a.csv", "question1,question2,is_duplicate\n" + lines(QUESTIONS), "data.label"),
        ("embed", "a.tsv", "sentence1\tsentence2\tlabel\na b\tc d\tnot_entailment\n", "must be 0 or 1"),
        ("embed", "a.tsv", "a b\tc d\tentailment\ne f\tg h\tneutral\n", "must be 0 or 1"),
        ("tag", "a.tsv", "sentence_id\tword\ttag\n1\tAnn\tB-PER\n1\tleft\tO\n2\tShe\tO\n", "no blank line"),
        ("tag", "a.tsv", "1\tAnn\tB-PER\n1\tleft\tO\n2\tShe\tO\n", "no blank line"),
        ("classify", "a.csv", "text,annotator,sentiment\na b,ann,pos\nc d,bob,\ne f,ann,\n", "data.label"),
        ("classify", "a.csv", "text,label\n" + lines(MOODS) + "Subtotal,30\n" + lines(MOODS), "line 32.*a total"),
        ("classify", "a.csv", "text,score\na,0.5\nb,0.7\nTotal (2 films),1.2\n", "line 4.*a total"),
        ("classify", "a.csv", "text,label\na,0\nb,1\nc,-100\nd,0\n", r"skip_labels=\[-100\]"),
        *(
            ("embed", "a.csv", f"{names}\n" + lines(QUESTIONS), "data.label")
            for names in ("text1,text2,human_label", "query,positive,is_match")
        ),
        ("tag", "a.tsv", "1\tAnn\tB-PER\tO\n2\tLee\tI-PER\tB-PER\n\n1\tHi\tO\tO\n2\tyou\tO\tO\n", "all hold entities"),
        ("tag", "a.tsv", "B-PER\tAnn\nO\tleft\n\nO\tShe\n", "seems to hold tags"),
        ("tag", "a.tsv", "DET\tthe\nNOUN\tcat\n\nDET\ta\nNOUN\tdog\n", "seems to hold tags"),
        ("tag", "a.tsv", "Ann left Rome\tB-PER O B-LOC\nShe ran\tO O\n", "one word and its tag"),
        ("tag", "a.tsv", "Wort\tEtikett\n" + (CONLL + "\n") * 5, "data.header"),
    ],
    ids=lambda value: value[:30],
)
def test_a_file_that_does_not_settle_its_meaning_is_refused(tmp_path, kind, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, kind, content)


def test_the_key_that_a_message_names_settles_it(tmp_path):
    path = tmp_path / "a.csv"
    stats = ReadStats()
    assert read(path, content="Customer's comment,Overall mood\n" + lines(MOODS), header=True) == MOODS
    assert read(path, content="text,label\nx,NA\ny,NA\n" + lines(MOODS), stats=stats, skip_labels="na") == MOODS
    assert "2 record(s) with the label 'NA' left out" in stats.remarks()
    assert read(path, skip_labels=())[0] == ("x", "NA")
    path.write_text("question1,question2,is_duplicate\n" + lines(QUESTIONS))
    assert (len(read(path, "embed", label="is_duplicate")), len(read(path, "embed", label=""))) == (5, 10)


@pytest.mark.parametrize(
    ("written", "scores"),
    [
        (["5"] * 200 + ["0,067", "1,5"], [5] * 200 + [0.067, 1.5]),
        (["45%", "7 %"], [0.45, 0.07]),
        (["−0.5", "1"], [-0.5, 1]),
    ],
)
def test_scores_stay_scores(tmp_path, written, scores):
    examples = read(tmp_path / "a.csv", content="text;score\n" + lines((("a b", x) for x in written), ";"))
    assert is_regression(examples)
    assert [float(score) for _, score in examples] == scores


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("この映画はとても良かったです。また見たいと思います。", "shift_jis"),
        ("这部电影非常好看，我想再看一次。", "gbk"),
        ("這部電影非常好看，我想再看一次。", "big5"),
        ("이 영화는 정말 재미있었습니다. 다시 보고 싶습니다.", "euc-kr"),
    ],
)
def test_east_asian_encodings(tmp_path, text, encoding):
    rows = [(text, "1"), (text[3:], "0")] * 2
    with pytest.raises(InputError, match=r"line 2: .* data\.encoding"):
        read(tmp_path / "a.csv", content=("text,label\n" + lines(rows)).encode(encoding))
    assert read(tmp_path / "a.csv", encoding=encoding) == rows


def test_parquet_with_stale_metadata_or_binary_labels_and_a_saved_data_set(tmp_path):
    about = json.dumps({"info": {"features": {"old": {"names": ["x"]}, "label": {"names": ["x"]}}}})
    table = pyarrow.table({"text": ["a", "b"], "label": [b"good", b"bad"]}).replace_schema_metadata(
        {"huggingface": about}
    )
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [("a", "good"), ("b", "bad")]
    for name in ("state.json", "data-00000-of-00001.arrow"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="save_to_disk"):
        read(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        "query_id doc_id relevance iteration\n7 3 2 0\n",
        "docid\tqid\trel\n3\t7\t2\n",
        "Judgments\nquery-id,corpus-id,score\n7,3,2\n",
        "\tquery-id\tcorpus-id\tscore\n0\t7\t3\t2\n",
        "question_id\tanswer_id\tscore\n7\t3\t2\n",
        "claim\tevidence\tscore\n7\t3\t2\n",
        "7 0 3 2\n",
        "7\t3\t2\n",
    ],
)
def test_judgments_are_read_by_name_or_else_by_place(tmp_path, content):
    (write_beir(tmp_path, {}, {}, {}) / "qrels/test.tsv").write_text(content)
    assert Beir.find(str(tmp_path), ReadOptions(), ("test",)).grades == {"7": {"3": 2}}


def test_a_total_under_the_judgments_is_no_judgment(tmp_path):
    (write_beir(tmp_path, {}, {}, {}) / "qrels/test.tsv").write_text("query-id,corpus-id,score\n7,3,2\nTotal,,2\n")
    with pytest.raises(InputError, match="line 3"):
        _ = Beir.find(str(tmp_path), ReadOptions(), ("test",)).grades


def test_a_trec_run_with_a_bad_score_is_refused(tmp_path):
    (tmp_path / "run").write_text("q Q0 d 1 1.2.3 name\n")
    with pytest.raises(InputError, match="line 1"):
        read_run(as_path(tmp_path / "run"), ["q"], 5)


TEXTS = [
    "good film",
    "Slow, but fine",
    'She said "no" twice',
    "Café crème; très bon",
    "a | b or c",
    "Loved it",
    "Two\nlines here",
]
SCALES = {"words": ["pos", "neg", "so so"], "numbers": ["0", "1", "2"], "scores": ["0.5", "-1.25", "3", "0.067", "2"]}
HEADERS = [
    None,
    ("text", "label"),
    (" Text", "LABEL"),
    ("review", "mood"),
    ("Customer's comment", "Overall mood"),
    ("0", "1"),
]
SPELLINGS = [
    str.upper,
    str.title,
    " {} ".format,
    lambda label: f"0{label}" if label.isdigit() else label,
    "'{}'".format,
]
NUMBERS = [
    str,
    lambda x: str(float(x)),
    lambda x: x.replace(".", ","),
    lambda x: x.replace("-", "−"),
    lambda x: f"{float(x) * 100:g}%",
    lambda x: f"{float(x):.3E}",
]


@settings(max_examples=600)
@given(st.data())
@pytest.mark.long
def test_every_way_to_write_a_table_gives_its_examples_or_an_error(tmp_path_factory, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    scale = pick(*SCALES)
    labels = SCALES[scale]
    count = pick(10, 12, 40, 250)
    offset = pick(0, 1, 2, 5)
    clean = []
    for n in range(count):
        text = TEXTS[(n + offset) % len(TEXTS)]
        clean.append((text if n < len(TEXTS) else f"{text} {n}", labels[n % len(labels)]))

    # The labels as people write them, with slips, gaps and totals. Repeating an option makes it likelier.
    write_label = str if scale == "words" else pick(str, *NUMBERS)
    rows = [[text, write_label(label)] for text, label in clean]
    respelled = pick(False, False, False, True)
    if respelled:
        row = rows[pick(0, count // 2, -1)]
        row[1] = pick(*SPELLINGS)(row[1])
    gap = pick(*[None] * 9, "", "NA", "n/a", "NULL", "nan", "-", "?", "#N/A", "None")
    if gap is not None:
        rows.insert(pick(0, 3, count), ["not rated yet", gap])
    last_row = pick(None, None, None, ["Total", str(count)], ["", ""])
    if last_row:
        rows.append(last_row)

    # The columns, and what stands above them.
    header = pick(*HEADERS)
    order = pick(1, -1)
    has_ids = pick(False, False, True)
    rows = [row[::order] for row in rows]
    if has_ids:
        rows = [[str(n), *row] for n, row in enumerate(rows)]
    if header:
        from_pandas = header == ("0", "1")
        names = list(header if from_pandas else header[::order])
        if has_ids:
            names.insert(0, "" if from_pandas else pick("", "id"))
        rows.insert(0, names)
    title = pick([], [], [], [["Film reviews"], []], [["Film reviews", " March 2024"]])

    delimiter = pick(",", ";", "\t", "|")
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, quoting=pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL)).writerows(title + rows)
    encoding = pick("utf-8", "utf-8-sig", "utf-16", "utf-8" if "−" in out.getvalue() else "cp1252")
    path = tmp_path_factory.mktemp("table") / pick("a.csv", "a.tsv" if delimiter == "\t" else "a.csv")
    try:
        examples = read(path, content=out.getvalue().encode(encoding), encoding="cp1252")
    except InputError:
        ambiguous_comma = "," in write_label("0.5") and delimiter != ";"
        has_flaw = respelled or gap is not None or last_row or ambiguous_comma
        clear_header = header in HEADERS[1:3] or (header in HEADERS[:4] and not title and count > 10)
        assert has_flaw or not clear_header
        return
    meaning = str if scale == "words" else float
    assert [(text, meaning(label)) for text, label in examples] == [(text, meaning(label)) for text, label in clean]
    assert is_regression(examples) == (scale == "scores")
