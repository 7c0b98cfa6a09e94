"""Our training step beside transformers' on PyTorch, on the same work, each in a process of its own.

    python benchmarks/step.py [bert | modernbert] [--rounds 3]

The work: 4 layers x 256, 4 heads, a vocabulary of 30,522, 32 full rows of 128, 15% masking inside the timed
step, float32, AdamW with clipping, no dropout. It needs `torch` and `transformers`.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

VOCAB, LAYERS, WIDTH, HEADS, ROWS, LENGTH, RATE = 30_522, 4, 256, 4, 32, 128, 0.15
MLP = {"bert": 1024, "modernbert": 384}
PAD, CLS, SEP, MASK = range(4)
WARM_UP, TIMED_SECONDS = 2, 15


def full_rows() -> np.ndarray:
    tokens = np.random.default_rng(0).integers(4, VOCAB, (ROWS, LENGTH), np.int32)
    tokens[:, 0], tokens[:, -1] = CLS, SEP
    return tokens


def ours(family: str) -> Callable[[int], float]:
    from jax_mlm.batch import Vocabulary
    from jax_mlm.models.config import Execution, ModelConfig
    from jax_mlm.objectives.masked import MaskedConfig, MaskedObjective
    from jax_mlm.training.optimizers import OptimizerConfig
    from jax_mlm.training.sharding import BatchPlacement, MeshConfig, make_mesh
    from jax_mlm.training.step import Stepper

    bert = {"gated_mlp": False, "bias": True, "norm_placement": "post", "positions": "learned"}
    options = bert | {"max_positions": 512, "token_types": 2} if family == "bert" else {"window": 128}
    model = ModelConfig(VOCAB, LAYERS, width=WIDTH, heads=HEADS, mlp_width=MLP[family], init="fixed", **options)
    vocabulary = Vocabulary(VOCAB, PAD, MASK, special=(PAD, CLS, SEP, MASK), prefix=(CLS,), suffix=(SEP,))
    objective, mesh = MaskedObjective(MaskedConfig(RATE), model, vocabulary, LENGTH), make_mesh(MeshConfig())
    stepper = Stepper(objective, Execution(), OptimizerConfig(learning_rate=1e-4), mesh, 1000)
    placement, state, tokens = BatchPlacement(mesh, ROWS, 1), stepper.init(0, {}), full_rows()[None]

    def step(number: int) -> float:
        nonlocal state
        index = np.arange(2 * ROWS, dtype=np.uint32).reshape(1, ROWS, 2) + number
        batch = {"tokens": tokens, "segments": np.ones_like(tokens), "word_starts": tokens > 0, "index": index}
        state, totals = stepper.train(state, placement.place(batch), 0, number, 1)
        return float(totals["loss/tokens"] / totals["weight/tokens"])

    return step


def peer(family: str) -> Callable[[int], float]:
    import torch
    import transformers as hf

    sizes = {"vocab_size": VOCAB, "num_hidden_layers": LAYERS, "hidden_size": WIDTH, "pad_token_id": PAD}
    sizes |= {"num_attention_heads": HEADS, "intermediate_size": MLP[family]}
    if family == "bert":
        model = hf.BertForMaskedLM(hf.BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))
    else:
        ids = {"bos_token_id": CLS, "cls_token_id": CLS, "eos_token_id": SEP, "sep_token_id": SEP}
        model = hf.ModernBertForMaskedLM(hf.ModernBertConfig(**sizes, **ids, sparse_prediction=True))
    optimizer, tokens = (torch.optim.AdamW(model.parameters(), 1e-4, fused=True), torch.tensor(full_rows()).long())

    def step(number: int) -> float:
        selected, action = (torch.rand(tokens.shape) < RATE) & (tokens > MASK), torch.rand(tokens.shape)
        hidden = torch.where(action < 0.9, torch.randint_like(tokens, 4, VOCAB), tokens).masked_fill(action < 0.8, MASK)
        loss = model(torch.where(selected, hidden, tokens), labels=tokens.masked_fill(~selected, -100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def measure(step: Callable[[int], float]) -> dict[str, float]:
    seconds: list[float] = []
    while sum(seconds[WARM_UP:]) < TIMED_SECONDS:
        start = time.perf_counter()
        assert np.isfinite(step(len(seconds)))
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"tokens/s": ROWS * LENGTH / statistics.median(seconds[WARM_UP:]), "peak MB": peak / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", nargs="?", choices=list(MLP), default="bert")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=["jax_mlm", "transformers"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        print(json.dumps(measure((ours if args.side == "jax_mlm" else peer)(args.family))))
        return
    results: dict[str, list[dict[str, float]]] = {"jax_mlm": [], "transformers": []}
    for _ in range(args.rounds):
        for side, found in results.items():
            found.append(json.loads(subprocess.check_output([sys.executable, __file__, args.family, "--side", side])))
    for name in ("tokens/s", "peak MB"):
        mine, theirs = (statistics.median(result[name] for result in found) for found in results.values())
        print(f"{name:>9}: jax_mlm {mine:,.0f}, transformers {theirs:,.0f}, ratio {mine / theirs:.2f}")


if __name__ == "__main__":
    main()
