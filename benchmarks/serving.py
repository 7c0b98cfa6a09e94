"""Checks what is handed to production on real data: released models, entities, and ONNX after fine-tuning.

python benchmarks/serving.py DATA

DATA holds STS-B as stsb/stsb-en-{train,test}.csv, and WNUT-17 as wnut17/emerging.test.annotated. It needs the
`parity` and `onnx` extras.
"""

import argparse
import csv
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import transformers
from scipy.stats import spearmanr

import jax_mlm

MINILM, MPNET = (f"sentence-transformers/{name}" for name in ("all-MiniLM-L6-v2", "all-mpnet-base-v2"))


def sts(path: Path) -> tuple[list[str], list[float]]:
    """The sentences, pair after pair, and the pairs' scores."""
    with path.open() as file:
        rows = list(csv.reader(file))
    return [text for row in rows for text in row[:2]], [float(row[2]) for row in rows]


def correlation(vectors: np.ndarray, scores: Sequence[float]) -> float:
    return spearmanr((vectors[0::2] * vectors[1::2]).sum(-1), scores)[0]


def onnx_vectors(folder: Path, model: Any, texts: Sequence[str], batch_size: int) -> np.ndarray:
    """Normalised means over the tokens, from padded batches."""
    session, vectors = onnxruntime.InferenceSession(folder / "onnx/model.onnx"), []
    for at in range(0, len(texts), batch_size):
        ids = [encoding.ids for encoding in model.tokenizer.encode_batch(texts[at : at + batch_size])]
        mask = np.arange(max(map(len, ids))) < np.array(list(map(len, ids)))[:, None]
        inputs = {name: np.zeros(mask.shape, np.int64) for name in (x.name for x in session.get_inputs())}
        inputs["input_ids"][mask], inputs["attention_mask"][mask] = np.concatenate(ids), 1
        sums = (session.run(None, inputs)[0] * mask[..., None]).sum(1)
        vectors.append(sums / np.linalg.norm(sums, axis=-1, keepdims=True))
    return np.concatenate(vectors)


def entities(data: Path) -> None:
    blocks = (data / "wnut17/emerging.test.annotated").read_text().replace("\t\n", "\n").strip().split("\n\n")
    texts, name = (
        [" ".join(line.split("\t")[0] for line in block.split("\n")) for block in blocks],
        "dslim/bert-base-NER",
    )
    ours = [[(x.start, x.end, x.label) for x in own] for own in jax_mlm.load(name).entities(texts)]
    found = transformers.pipeline("ner", name, aggregation_strategy="first")(texts)
    theirs = [[(x["start"], x["end"], x["entity_group"]) for x in own] for own in found]
    others = [(text, a, b) for text, a, b in zip(texts, ours, theirs, strict=True) if a != b]
    print(
        f"{name}: {sum(map(len, theirs)):,} entities in {len(texts):,} sentences, of which {len(others)} differ",
        *others,
    )


def fine_tuned_onnx(name: str, data: Path, scratch: Path, steps: int) -> None:
    with (data / "stsb/stsb-en-train.csv").open() as file, (scratch / "pairs.csv").open("w") as pairs:
        csv.writer(pairs).writerows(
            [("anchor", "positive"), *(row[:2] for row in csv.reader(file) if float(row[2]) >= 4)]
        )
    settings = {"init_from": name, "run_dir": scratch / "run", "data.train": scratch / "pairs.csv", "data.holdout": 0}
    model = jax_mlm.load(jax_mlm.train("embed", settings | {"train.steps": steps, "train.batch_size": 16}))
    texts, scores = sts(data / "stsb/stsb-en-test.csv")
    model.export(scratch / "float", onnx=True)
    some = [*texts[:40], " ".join(texts[:22])]  # The last is longer than any text that the export tries.
    difference = np.abs(onnx_vectors(scratch / "float", model, some, 7) - model.embed(some)).max()
    print(f"{name}, fine-tuned: ONNX Runtime's vectors differ by {difference:.1e}")
    if name == MINILM:
        model.export(scratch / "int8", onnx=True, int8=True)
        for kind in ("float", "int8"):
            start, vectors = time.perf_counter(), onnx_vectors(scratch / kind, model, texts, 32)
            size, speed = (
                (scratch / kind / "onnx/model.onnx").stat().st_size,
                len(texts) / (time.perf_counter() - start),
            )
            print(f"    {kind}: STS-B {correlation(vectors, scores):.4f}, {size / 1e6:.0f} MB, {speed:.0f} sentences/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    texts, scores = sts(data / "stsb/stsb-en-test.csv")
    print(f"{MPNET}: STS-B {correlation(jax_mlm.load(MPNET).embed(texts), scores):.4f}")
    entities(data)
    for name, steps in ((MINILM, 60), ("answerdotai/ModernBERT-base", 3)):
        with tempfile.TemporaryDirectory() as scratch:
            fine_tuned_onnx(name, data, Path(scratch), steps)


if __name__ == "__main__":
    main()
