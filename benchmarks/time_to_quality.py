"""How long `pretrain` needs for the held-out loss that transformers' ModernBERT reaches in two minutes.

    python benchmarks/time_to_quality.py TRAIN VALIDATION [key=value ...]

Both have the same tokenizer, rows, masks, attention window and parameter count. The peer's masks are made off its
clock, and its schedule ends with its time. On the first seed its learning rate is doubled or halved until both
neighbours are worse, and it takes bfloat16 if the CPU has that and it then does better. A schedule needs its length
beforehand, so we try longer and longer runs, each in a new process, and count the first that reaches the peer's loss.
Our clock includes initialisation, counting and compilation; neither side's includes tokenizing or evaluation.
"""

import argparse
import json
import statistics
import tempfile
import time
from typing import Any

import jax
import numpy as np

from jax_mlm.config.checking import as_settings
from jax_mlm.config.overrides import parse_overrides
from jax_mlm.data.pipeline.rows import assemble, batches
from jax_mlm.models.model_def import parameter_count
from jax_mlm.optim.optimizers import scheduled
from jax_mlm.parallel.devices import cpu_has_bfloat16
from jax_mlm.text.batch import fold, row_keys
from jax_mlm.training.setup.devices import put_on_devices
from jax_mlm.training.setup.initialize import first_state
from jax_mlm.training.setup.job import Job
from jax_mlm.training.step import EVALUATION_SEED, ROW_STREAM
from jax_mlm.training.validation import run_batches

from harness import Figures, keep_freed_memory, parser_for, run_side, torch_update, use_cpu
from jobs import new_job

SIZE = {"model.width": 96, "model.vocab_size": 8192, "train.batch_size": 16}  # Both sides take these.
FIRST_RATE = 2e-3
HELD_OUT_ROWS = 256
PEER_ROWS = SIZE["train.batch_size"]
GROWTH = 1.25  # Of the steps, from one of our attempts to the next.


def job_of(args: argparse.Namespace, **changes: Any) -> Job:
    fixed = {"data.train": args.train, "data.validation": args.validation, "evaluation.rows": HELD_OUT_ROWS}
    return new_job("pretrain", SIZE | parse_overrides(args.settings) | fixed | changes)


def ours(args: argparse.Namespace, seed: int, steps: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        job = job_of(args, seed=seed, run_dir=folder, train={"steps": steps})
        start = time.perf_counter()
        pipeline, train_step = put_on_devices(job, time.monotonic())
        state, _ = first_state(job, pipeline, train_step)
        with batches(range(steps), pipeline.batch) as stream:
            for step, rows in enumerate(stream):
                batch, active = pipeline.place(rows, step)
                now = scheduled(job.config.optimizer, step, steps)
                state = jax.block_until_ready(train_step.train(state, batch, seed, now, active))[0]
                if step == 0:
                    first = time.perf_counter() - start
        seconds = time.perf_counter() - start
        loss = run_batches(train_step, state.params, pipeline.held_out).metrics[job.objective.text_loss]
        return {"seconds": seconds, "start-up": first, "loss": loss, "parameters": parameter_count(state.params)}


def theirs(args: argparse.Namespace, seed: int, rate: float, bfloat16: bool) -> Figures:
    import torch

    from peer import masked_model

    job = job_of(args, train={"steps": 1})
    objective, corpus, prepare = job.objective, job.corpus, jax.jit(job.objective.prepare)

    def masked(rows: Any, first: int, key: jax.Array, progress: float | None) -> dict[str, Any]:
        batch = assemble(rows, first + np.arange(PEER_ROWS))
        inputs = jax.device_get(prepare(fold(row_keys(key, batch["index"]), 0), batch, progress)[0])
        labels = np.full((PEER_ROWS, objective.length + 1), -100)  # An unused slot, -1, lands in the spare column.
        np.put_along_axis(labels, inputs["keep"], inputs["text_labels"], 1)
        return {"input_ids": torch.tensor(inputs["tokens"]).long(), "labels": torch.tensor(labels[:, :-1])}

    torch.manual_seed(seed)
    model = masked_model(as_settings(job.config.model))
    parameters, rows = list(model.parameters()), corpus.training_rows(objective.layout, seed)
    optimizer = torch.optim.AdamW(parameters, rate, (0.9, 0.98), 1e-6, 0.01, fused=True)
    spent, steps, key = 0.0, 0, jax.random.fold_in(jax.random.key(seed), ROW_STREAM)
    while spent < args.seconds:
        done = spent / args.seconds
        batch, start = masked(rows, steps * PEER_ROWS, key, done), time.perf_counter()
        optimizer.param_groups[0]["lr"] = rate * min(done / 0.05 + 0.02, 1, (1 - done) / 0.4)
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            batch_loss = model(**batch).loss
        torch_update(optimizer, parameters, batch_loss)
        spent, steps = spent + time.perf_counter() - start, steps + 1
    rows, key = corpus.validation_rows(objective.layout), jax.random.key(EVALUATION_SEED)
    held_out = [masked(rows, first, key, None) for first in range(0, HELD_OUT_ROWS, PEER_ROWS)]
    with torch.no_grad():
        losses = [model.eval()(**batch).loss.item() for batch in held_out]
    loss = np.average(losses, weights=[(batch["labels"] >= 0).sum() for batch in held_out])
    return {"loss": loss, "steps": steps, "parameters": model.num_parameters()}


def attempt(side: str, seed: int, *setting: float) -> Figures:
    result = run_side(json.dumps([side, seed, *setting]))
    print(f"{side}, seed {seed}, {setting}: " + ", ".join(f"{name} {x:,.6g}" for name, x in result.items()), flush=True)
    return result


def tuned_peer() -> tuple[tuple[float, bool], Figures]:
    """The peer's best learning rate and whether it takes bfloat16, with its result on the first seed."""
    trials: dict[tuple[float, bool], Figures] = {}

    def loss_with(setting: tuple[float, bool]) -> float:
        if setting not in trials:
            trials[setting] = attempt("transformers", 0, *setting)
        return np.nan_to_num(trials[setting]["loss"], nan=np.inf)

    best = min([(FIRST_RATE, False), (FIRST_RATE, cpu_has_bfloat16())], key=loss_with)
    while True:
        rate, bfloat16 = best
        best = min([best, (2 * rate, bfloat16), (rate / 2, bfloat16)], key=loss_with)
        if best[0] == rate:
            return best, trials[best]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("train")
    parser.add_argument("validation")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_intermixed_args()
    if args.side:
        side, *work = json.loads(args.side)
        print(json.dumps({"jax_mlm": ours, "transformers": theirs}[side](args, *work)))
        return
    use_cpu()
    keep_freed_memory()
    best, peer = tuned_peer()
    shares = []
    for seed in range(args.seeds):
        steps = round(peer["steps"] / 8)
        target = (attempt("transformers", seed, *best) if seed else peer)["loss"]
        while True:
            result = attempt("jax_mlm", seed, steps)
            if result["loss"] <= target:
                break
            if result["seconds"] > 2 * args.seconds:
                raise SystemExit(f"Seed {seed} does not reach {target:.3f} in twice the peer's time.")
            steps = round(steps * GROWTH)
        if result["parameters"] != peer["parameters"]:
            raise SystemExit("With these settings the two models differ in size.")
        shares.append(result["seconds"] / args.seconds)
    print(f"Share of the peer's time: median {statistics.median(shares):.2f} of {[round(x, 2) for x in shares]}")


if __name__ == "__main__":
    main()
