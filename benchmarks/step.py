"""Our training step and loader beside transformers' step on PyTorch, on the same work.

    python benchmarks/step.py [bert | modernbert] [--length 128] [--rounds 3] [--bfloat16]

The work: 4 layers x 256, 4 heads, a vocabulary of 30,522, 4,096 tokens a step in full rows, 15% masking inside the
timed step, float32, AdamW with clipping, no dropout. It needs `torch` and `transformers`.
With `--bfloat16`, our bfloat16 step is timed beside our float32 one and transformers under autocast.
"""

import tempfile
from functools import partial

import numpy as np

from harness import Figures, compare, keep_freed_memory, median_seconds, parser_for, peak_megabytes, seconds_of

TOKENS, RATE, SECONDS = 4096, 0.15, 10
SIZES = {"vocab_size": 30_522, "layers": 4, "width": 256, "heads": 4, "init": "fixed"}
BERT = {"gated_mlp": False, "bias": True, "norm_placement": "post", "positions": "learned", "token_types": 2}
MODELS = {
    "bert": SIZES | BERT | {"mlp_width": 1024, "max_positions": 512},
    "modernbert": SIZES | {"mlp_width": 384, "window": 128},
}


def ours(family: str, length: int, dtype: str = "float32") -> Figures:
    import jax

    from jax_mlm.data.cache.format import Cache, write_block
    from jax_mlm.data.pipeline.rows import ShuffledRows, assemble, batches
    from jax_mlm.kernels.choice import choose_execution
    from jax_mlm.models.config import ModelConfig
    from jax_mlm.objectives.pretraining.masked import MaskedConfig, MaskedObjective
    from jax_mlm.optim.optimizers import OptimizerConfig, Scheduled
    from jax_mlm.parallel.devices import ComputeConfig
    from jax_mlm.parallel.sharding import BatchPlacement, MeshConfig, make_mesh
    from jax_mlm.text.batch import Vocabulary
    from jax_mlm.training.step import TrainStep
    from jax_mlm.utils.storage import as_path

    model, count = ModelConfig(**MODELS[family]), TOKENS // length
    vocabulary = Vocabulary(model.vocab_size, 0, 3, special=(0, 1, 2, 3), prefix=(1,), suffix=(2,))
    objective, mesh = MaskedObjective(MaskedConfig(RATE), model, vocabulary, length), make_mesh(MeshConfig())
    execution = choose_execution(ComputeConfig(dtype), model, length, jax.devices()[0], lambda note: None)
    train_step = TrainStep(objective, execution, OptimizerConfig(), mesh)
    placement, state = BatchPlacement(mesh, count, 1), train_step.init(0, {})
    with tempfile.TemporaryDirectory() as folder:
        text = np.random.default_rng(0).integers(4, model.vocab_size, 100 * count * (length - 2))
        block = write_block(as_path(folder) / "block", [(text, text > 0)], False, 0, None)
        rows = ShuffledRows([(Cache(as_path(folder), (block,), 0, 0, {}), block)], objective.layout, (0,), 1)
        with batches(range(1000), lambda step: assemble(rows, step * count + placement.local_rows)) as stream:

            def step() -> None:
                nonlocal state
                state, totals = train_step.train(state, placement.place(next(stream)), 0, Scheduled(1e-4, 0.0), 1)
                assert totals["finite"] and totals["tokens"] == TOKENS

            figures = {"tokens/s": TOKENS / median_seconds(step, SECONDS), "peak MB": peak_megabytes()}
            matrix, square = jax.numpy.ones((2048, 2048)), jax.jit(lambda x: x @ x)
            square(matrix).block_until_ready()
            # In turn, because a shared machine's speed drifts within seconds.
            turns = [(seconds_of(step), seconds_of(lambda: square(matrix).block_until_ready())) for _ in range(3)]
    step_speed, peak = np.array([count * objective.flops_per_row(), 2 * 2048**3]) / np.median(turns, 0)
    return figures | {"large product, GFLOP/s": peak / 1e9, "the step's share of that": step_speed / peak}


def theirs(family: str, length: int, autocast: bool = False) -> Figures:
    from peer import training_step

    step = training_step(MODELS[family], TOKENS // length, length, RATE, autocast=autocast)
    seconds = median_seconds(step, SECONDS, warm_up=1)
    return {"tokens/s": TOKENS / seconds, "peak MB": peak_megabytes()}


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("family", nargs="?", choices=list(MODELS), default="bert")
    parser.add_argument("--length", type=int, choices=[128, 512, 1024, 4096], default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bfloat16", action="store_true")
    args = parser.parse_args()
    if args.length > MODELS[args.family].get("max_positions", args.length):
        parser.error("BERT has 512 positions; name modernbert")
    work = args.family, args.length
    sides = {"jax_mlm": partial(ours, *work), "transformers": partial(theirs, *work)}
    if args.bfloat16:
        sides = {"jax_mlm bfloat16": partial(ours, *work, "bfloat16"), "jax_mlm float32": sides["jax_mlm"]}
        sides["transformers autocast"] = partial(theirs, *work, True)
    keep_freed_memory()
    compare(args, sides, args.rounds)
