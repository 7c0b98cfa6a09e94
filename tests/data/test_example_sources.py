import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from helpers import format_of, write_beir
from jax_mlm import InputError
from jax_mlm.data.config import Source
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.data.sources.examples import Mining, open_examples
from jax_mlm.evaluation.examples import SIMILARITY
from jax_mlm.inference.streaming import input_chunks
from jax_mlm.utils.progress import Silent
from jax_mlm.utils.storage import as_path


def read(path, kind, mining=None, prefixes=(), **options):
    task = SIMILARITY if kind == "similarity" else format_of(kind, prefixes=prefixes)
    opened = open_examples(Source(str(path), **options), task, ("train",), mining)
    return [(list(texts), list(labels)) for part in opened.parts for texts, labels in part.read(ReadStats())]


def written(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return folder / name


SINGLE = [(["good film"], ["1"]), (["bad film"], ["0"]), (["fine film"], ["1"])]
PAIRS = [(['a "b', "c d"], ["4.5"]), (["e f", 'g "h'], ["5"])]


@pytest.mark.parametrize(
    ("name", "text", "options", "expected"),
    [
        ("a.tsv", "sentence\tlabel\ngood film\t1\nbad film\t0\nfine film\t1\n", {}, SINGLE),
        ("a.csv", "id,stars,review\r\n7,1.0,good film\r\n8,0.0,bad film\r\n9,1.0,fine film\r\n", {}, SINGLE),
        ("a.txt", "1\tgood film\n0\tbad film\n1\tfine film\n", {}, SINGLE),
        (
            "a.csv",
            "good film,up\nbad film,no\nso so,up\n",
            {},
            [(["good film"], ["up"]), (["bad film"], ["no"]), (["so so"], ["up"])],
        ),
        ("a.csv", "id,place,text,target\n1,New York,good film,1\n2,,bad film,0\n3,Le Mans,fine film,1\n", {}, SINGLE),
        ("a.tsv", "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t5\t6\ta b\tc d\n", {}, [(["a b", "c d"], ["1"])]),
        ("a.jsonl", '{"x": {"y": "hi"}, "ok": true}\n', {"field": "x.y", "label": "ok"}, [(["hi"], ["true"])]),
        ("a.tsv", 'news\t01\t4.5\ta "b\tc d\nweb\t02\t5.000\te f\tg "h\turl\turl\nweb\t03\t5.000\t \tx y\n', {}, PAIRS),
        ("a.tsv", '1\t4.5\ta "b\tc d\n2\t5\te f\tg "h\n', {"field": ("3", "4"), "label": "2"}, PAIRS),
        ("a.csv", 'sentence1;sentence2;score\n"a ""b";c d;4,5\ne f;"g ""h";5\n', {}, PAIRS),
    ],
)
def test_labelled_texts_are_found(tmp_path, name, text, options, expected):
    assert read(written(tmp_path, name, text), "classify", **options) == expected


def test_parquet_keeps_the_label_beside_a_text_column(tmp_path):
    table = pyarrow.table({"text": [texts[0] for texts, _ in SINGLE], "label": [1, 0, 1]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", "classify") == SINGLE
    about = json.dumps({"info": {"features": {"label": {"names": ["bad", "good"], "_type": "ClassLabel"}}}})
    pyarrow.parquet.write_table(table.replace_schema_metadata({"huggingface": about}), tmp_path / "a.parquet")
    assert [labels for _, labels in read(tmp_path / "a.parquet", "classify")] == [["good"], ["bad"], ["good"]]


TAGGED = [(["#fun", "in", "Rome"], ["O", "O", "B-LOC"]), (["Hi"], ["O"])]
CONLLU_WORDS = """\
1-2 both _ _ _ _ _ _ _ _
1 #fun _ O o _ _ _ _ _
2 in _ O o _ _ _ _ _
2.1 no _ O o _ _ _ _ _
3 Rome _ B-LOC b-loc _ _ _ _ _

1 Hi _ O o _ _ _ _ _
"""
CONLLU = "# text = x\n" + CONLLU_WORDS.replace(" ", "\t")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", "#fun\tO\r\nin\tO\r\nRome\tB-LOC\r\n\t\r\nHi\tO"),
        ("a.annotated", "-DOCSTART- -X- O\n\n#fun NN O\nin IN O\nRome NNP B-LOC\n\n\nHi UH O\n"),
        ("a.tsv", "word\ttag\n#fun\tO\nin\tO\nRome\tB-LOC\n\nHi\tO\n"),
        ("a.conllu", CONLLU),
        ("a.iob2", "# id = 1\n1\t#fun\tO\tann\n2\tin\tO\t-\n3\tRome\tB-LOC\tann\n\n1\tHi\tO\t-\n"),
        ("a.jsonl", "\n".join(json.dumps({"id": 1, "tokens": words, "ner": tags}) for words, tags in TAGGED)),
    ],
)
def test_tagged_sentences_are_read(tmp_path, name, text):
    assert read(written(tmp_path, name, text), "tag") == TAGGED


def test_pairs_triples_and_named_fields(tmp_path):
    path = written(tmp_path, "a.jsonl", '{"query": "q", "pos": ["a", "b"], "neg": ["c", "d"]}\n')
    assert read(path, "embed", prefixes=("Q ", "D ")) == [(["Q q", f"D {p}", "D c", "D d"], []) for p in "ab"]
    path = written(tmp_path, "a.csv", "neg_doc,pos_doc,query\nc,a,q\n")
    assert read(path, "embed") == [(["q", "a", "c"], [])]
    path = written(tmp_path, "b.csv", "body,title,score\nlong,short,7\nuntitled,,8\n")
    assert read(path, "embed", field=("title", "body")) == [(["short", "long"], [])]
    path = written(tmp_path, "c.csv", "query,passage,label\nq,yes,1\nq,no,0\n")
    assert read(path, "embed") == [(["q", "yes"], [])]
    assert read(path, "rerank") == [(["q", "yes"], ["1"]), (["q", "no"], ["0"])]


def test_plain_text_becomes_pairs_that_hold_each_sentence_once(tmp_path):
    parts = [f"Sentence {n} is about as long\nas the others." for n in range(40)]
    pairs = read(
        written(tmp_path, "a.md", " ".join(parts) + "\n\nA title\n\none two three four five six seven eight"), "embed"
    )
    assert [rest.count(".") + 1 for (_, rest), _ in pairs[:-1]] == [12, 12, 12, 4]  # Passages of 500 characters.
    assert pairs[-1] == (["one two three four", "five six seven eight"], [])
    assert all(query.count(".") == 1 and query not in rest for (query, rest), _ in pairs[:-1])
    assert sorted(int(w) for texts, _ in pairs for w in " ".join(texts).split() if w.isdigit()) == list(range(40))
    assert read(written(tmp_path, "b.txt", "a query\tits answer.\n"), "embed") == [(["a query", "its answer."], [])]


def test_negatives_come_from_a_run_or_a_search_and_are_never_positives(tmp_path):
    folder = write_beir(tmp_path / "set", {"q": "cat"}, {"a": "one", "b": "two", "c": "three", "d": "one"}, {"q": "ab"})
    assert read(folder, "embed") == [(["cat", "one"], []), (["cat", "two"], [])]
    run = written(tmp_path, "run.txt", "".join(f"q Q0 {key} 1 0.{n} x\n" for n, key in enumerate("abcd")))
    expected = [(["cat", "one", "three"], []), (["cat", "two", "three"], [])]
    assert read(f"{folder}@test", "rerank", Mining(as_path(run), 0, 4)) == expected

    def search(queries, documents, depth):
        keys = [key for key, _ in documents]
        return dict.fromkeys(queries, keys)

    assert read(folder, "rerank", Mining(search, 0, 4)) == expected
    pairs = written(tmp_path, "a.csv", "query,positive\ncat,one\ncat,two\ndog,three\n")
    assert read(pairs, "rerank", Mining(search, 0, 4))[:2] == expected


@pytest.mark.parametrize(
    ("kind", "name", "text", "message"),
    [
        ("classify", "a.csv", "text,topic,mood\na b,x,y\n", "holds the label"),
        ("classify", "a.csv", "id,text\n1,a b\n", "holds the label"),
        ("classify", "a.tsv", "a b\t3\nc d\t8,20\n", "separate several labels"),
        ("embed", "a.csv", "body,title\na b,c d\n", "hold the texts"),
        ("classify", "a.csv", "text,label\na b,x\nc d,\n", "line 3: 'label' must hold one label"),
        ("classify", "a.jsonl", '{"text": "a", "label": [1, 0, 0]}', "line 1: 'label' must hold the names"),
        ("classify", "a.csv", "text;score\na b;1,250\n", "decimals or thousands"),
        ("embed", "a.csv", "title,text\na b,c d\n", r"data.field=\[title,body\]"),
        ("embed", "a.csv", "a b,c d,2.5\n", "labels must be 0 or 1"),
        ("tag", "a.conll", "a\tO\nb\nc\tO\n", "line 2: 1 columns"),
        ("tag", "a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "line 1: 2 words, but 1 tags"),
        ("tag", "a.jsonl", '{"tokens": ["a"], "pos": ["X"], "ner": ["O"]}', "list of tags"),
    ],
)
def test_what_is_unclear_or_broken_is_named(tmp_path, kind, name, text, message):
    with pytest.raises(InputError, match=message):
        read(written(tmp_path, name, text), kind)


@pytest.mark.parametrize("names", [("train.tsv", "val.tsv"), ("eng.train", "eng.testa"), ("train/a.tsv", "test/a.tsv")])
def test_a_folder_with_several_splits_is_not_trained_on_whole(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        written(tmp_path, name, "text\tlabel\na b\t1\n")
    with pytest.raises(InputError, match="one split"):
        read(tmp_path, "classify")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.annotated", "Hi\tO\nyou\tO\n\nGo\tO\n", [["Hi", "you"], ["Go"]]),
        ("a.conll", "Hi\nyou\n\nGo\n", [["Hi", "you"], ["Go"]]),
        ("a.jsonl", '{"tokens": ["Hi", "you"]}', [["Hi", "you"]]),
        ("a.jsonl", '{"text": "Hi you"}', ["Hi you"]),
        ("a.txt", "Hi you\nGo on\n", ["Hi you", "Go on"]),
    ],
)
def test_a_tagger_reads_words_or_sentences_without_tags(tmp_path, name, text, expected):
    [chunk] = input_chunks(Source(str(written(tmp_path, name, text))), Silent(), "words")
    assert chunk.inputs == expected


def test_tfds_serves_classifiers_and_taggers_with_its_label_names(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    rows = {"train": ("The café cat", "pet"), "validation": ("The old owl", "wild"), "test": ("No label here", -1)}

    class Animals(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            kinds = tfds.features
            features = {"idx": np.int32, "sentence": kinds.Text(), "label": kinds.ClassLabel(names=["pet", "wild"])}
            features |= {"tokens": kinds.Sequence(kinds.Text()), "ner": kinds.Sequence(kinds.ClassLabel(names="OB"))}
            return tfds.core.DatasetInfo(builder=self, features=kinds.FeaturesDict(features))

        def _split_generators(self, manager):
            return {split: self._generate_examples(*row) for split, row in rows.items()}

        def _generate_examples(self, text, label):
            yield 0, {"idx": 0, "sentence": text, "label": label, "tokens": text.split(), "ner": [0, 0, 1]}

    builder = Animals(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))

    def read(kind, splits, suffix=""):
        [part] = open_examples(Source(f"tfds:{builder.data_dir}{suffix}"), format_of(kind), splits).parts
        return [tuple(map(list, example)) for example in part.read(ReadStats())]

    assert read("classify", ("train",)) == [(["The café cat"], ["pet"])]
    assert read("classify", ("dev", "validation", "test")) == [(["The old owl"], ["wild"])]
    assert read("tag", ("train",), "@validation") == [(["The", "old", "owl"], ["O", "O", "B"])]
    with pytest.raises(InputError, match="record 1: 'label' must hold one label"):
        read("classify", ("train",), "@test")
