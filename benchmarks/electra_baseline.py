"""The AUC that a token's identity alone gives on an ELECTRA run's held-out rows, beside the run's own.

    python benchmarks/electra_baseline.py RUN

The baseline scores each token by how often it was a replacement in training rows that the run's final
generator corrupted. A discriminator that is no better has not learned to use context.
"""

import argparse
from collections.abc import Iterator

import jax
import numpy as np
from scipy import stats

from jax_mlm import replace_tokens
from jax_mlm.data.pipeline.rows import Rows, assemble
from jax_mlm.models.config import Execution
from jax_mlm.models.model_def import ModelDef
from jax_mlm.runs.checkpoints import read_params
from jax_mlm.runs.run_dir import RunDir
from jax_mlm.text.batch import row_keys
from jax_mlm.training.builder import build_job
from jax_mlm.utils.hosts import Hosts
from jax_mlm.utils.progress import Silent

BATCH, FIT_ROWS, SCORED_ROWS, PRIOR = 64, 8192, 1024, 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    folder = RunDir(parser.parse_args().run)
    job = build_job(folder.request, Hosts(), Silent(), folder)
    objective, size = job.objective, job.config.model.padded_vocab
    params = jax.device_put(read_params(folder.checkpoints, None, print))
    model = ModelDef(objective.build, objective.model, Execution()).bind(params)
    detect = jax.jit(lambda tokens, segments: model.detect(tokens, segments, None))

    @jax.jit
    def corrupt(batch: dict) -> tuple[jax.Array, jax.Array]:
        keys = row_keys(jax.random.key(1), batch["index"])
        inputs = objective.prepare(keys, batch, None)[0]
        logits = model.projection().logits(model.propose(inputs["tokens"], inputs["segments"], inputs["keep"], None))
        return replace_tokens(keys[0], inputs["tokens"], inputs["text_labels"], logits, positions=inputs["keep"])

    def corrupted(rows: Rows, count: int) -> Iterator[tuple[np.ndarray, ...]]:
        for numbers in np.arange(count).reshape(-1, BATCH):
            batch = assemble(rows, np.where(numbers < rows.per_epoch, numbers, -1))
            yield *jax.device_get(corrupt(batch)), batch["segments"]

    seen, swapped = np.zeros((2, size))
    for tokens, replaced, segments in corrupted(job.corpus.training_rows(objective.layout, 1), FIT_ROWS):
        seen += np.bincount(tokens[segments > 0], minlength=size)
        swapped += np.bincount(tokens[replaced], minlength=size)
    share = (swapped + PRIOR * swapped.sum() / seen.sum()) / (seen + PRIOR)
    held_out = corrupted(job.corpus.validation_rows(objective.layout), SCORED_ROWS)
    columns = [
        np.stack([replaced, share[tokens], detect(tokens, segments)])[:, segments > 0]
        for tokens, replaced, segments in held_out
    ]
    truth, *scores = np.concatenate(columns, axis=1)
    for name, score in zip(("identity alone", "discriminator"), scores, strict=True):
        wins = stats.mannwhitneyu(score[truth > 0], score[truth == 0]).statistic
        print(f"{name}: AUC {wins / truth.sum() / (1 - truth).sum():.3f}")


if __name__ == "__main__":
    main()
