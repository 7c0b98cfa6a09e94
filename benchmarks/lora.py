"""The peak memory of a fine-tuning step with LoRA, beside full fine-tuning.

python benchmarks/lora.py TRAIN.tsv [--model google-bert/bert-base-uncased] [--batch-size 8] [--rank 8]
"""

import argparse
import tempfile
from functools import partial

from harness import Figures, compare, parser_for, peak_megabytes, seconds_of

STEPS = 5


def measure(args: argparse.Namespace, rank: int | None) -> Figures:
    import jax

    from jax_mlm.config.request import read_request
    from jax_mlm.parallel.sharding import make_mesh
    from jax_mlm.training.builder import build_job
    from jax_mlm.training.initialize import initialize, make_pipeline_and_step
    from jax_mlm.utils import Hosts, Silent

    settings = {"init_from": args.model, "data.train": args.train, "run_dir": tempfile.gettempdir()}
    settings |= {"train.batch_size": args.batch_size, "train.lora_rank": rank, "compute.dtype": "float32"}
    job = build_job(read_request("classify", settings), Hosts(), Silent())
    pipeline, train_step = make_pipeline_and_step(job, make_mesh(job.config.mesh))
    state, _ = initialize(job, pipeline, train_step)
    batch, microbatches = pipeline.place(pipeline.batch(0), 0)
    compiled = train_step.train.lower(state, batch, 0, 0, microbatches).compile()

    def steps() -> None:
        nonlocal state
        for step in range(STEPS):
            state = jax.block_until_ready(compiled(state, batch, 0, step, microbatches))[0]

    seconds, memory = seconds_of(steps) / STEPS, compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "tokens a step": batch["tokens"].size,
        "the step's memory by XLA's count, MB": (held + memory.temp_size_in_bytes) / 1e6,
        "the process's peak memory, MB": peak_megabytes(),
        "seconds a step": seconds,
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("train")
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rank", type=int, default=8)
    args = parser.parse_args()
    compare(args, {"LoRA": partial(measure, args, args.rank), "full": partial(measure, args, None)}, rounds=1)


if __name__ == "__main__":
    main()
