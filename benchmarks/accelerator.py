"""Checks the attention kernels, and times variants of the training step beside PyTorch, on the device at hand.

    python benchmarks/accelerator.py [CONFIG ...] [--only WORD ...] [--kernels N] [--minutes 8] [--layers N]

It needs no network, and in a clone only jax, flax, optax and chex. PyTorch's sides need torch and transformers.
A step has 131,072 random tokens on each device, each row is one document, and the optimizer is AdamW.
On a GPU the variants compile side by side. While one is timed, the others are paused.
"""

import glob
import importlib.util
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml  # Flax brings it.

from harness import Figures, median_seconds, parser_for, run_side

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
STEP_TOKENS, PEER_TOKENS, SECONDS = 131_072, 32_768, 2
CORES_PER_JOB = 2
Variant = dict[str, Any]  # "peer", "tokens" in a microbatch, "flags" for XLA, and keys of the `compute` section.
GPU_VARIANTS: dict[str, Variant] = {
    "defaults": {},
    "PyTorch compiled, SDPA": {"peer": "sdpa"},
    "PyTorch compiled, FlexAttention": {"peer": "flex_attention"},
    "Pallas attention": {"attention": "pallas"},
    "cuDNN attention": {"attention": "cudnn"},
    "scanned": {"scan": True},
    "8,192 tokens a microbatch": {"tokens": 8192},
    "XLA's Triton products": {"flags": "--xla_gpu_enable_triton_gemm=true"},
}
OTHER_VARIANTS: dict[str, Variant] = {"defaults": {}, "XLA attention": {"attention": "xla"}}


def wait_for_turn() -> None:
    print("ready", flush=True)
    input()


def ours(settings: dict[str, Any], variant: Variant, step_tokens: int, kernels: int) -> Figures:
    import jax
    import numpy as np

    from jax_mlm.kernels.choice import choose_execution
    from jax_mlm.models.config import ModelConfig
    from jax_mlm.objectives.registry import objective_class
    from jax_mlm.optim.optimizers import OptimizerConfig, Scheduled
    from jax_mlm.parallel.devices import ComputeConfig, peak_flops
    from jax_mlm.parallel.sharding import BatchPlacement, MeshConfig, make_mesh, microbatch_count
    from jax_mlm.text.batch import Vocabulary
    from jax_mlm.training.microbatches import device_rows
    from jax_mlm.training.step import TrainStep

    model, length, device = ModelConfig(**settings["model"]), settings["data"]["length"], jax.devices()[0]
    cls = objective_class(settings["objective"]["kind"])
    vocabulary = Vocabulary(model.vocab_size, 0, 3, 2, tuple(range(104)), tuple(range(4, 104)), (1,), (2,))
    objective, mesh = cls(cls.Config(**settings["objective"]), model, vocabulary, length), make_mesh(MeshConfig())
    compute = ComputeConfig(**settings.get("compute", {}))
    compute = replace(compute, **{key: variant[key] for key in ("attention", "scan") if key in variant})
    # The kernels were checked before, and timing them while other variants compile would mislead.
    execution = choose_execution(compute, model, length, device, lambda note: None, check=False)
    train_step = TrainStep(objective, execution, OptimizerConfig(), mesh)

    batch_size = mesh.size * max(step_tokens // length, 1)
    most = variant["tokens"] // length if "tokens" in variant else device_rows(train_step, batch_size)
    placement = BatchPlacement(mesh, batch_size, microbatch_count(batch_size, mesh.size, most))
    microbatches, rows = placement.shape
    ids = np.random.default_rng(0).integers(104, model.vocab_size, (microbatches, rows, objective.layout.length), "i4")
    index = np.arange(2 * microbatches * rows, dtype=np.uint32).reshape(microbatches, rows, 2)
    batch = {"tokens": ids, "segments": np.ones_like(ids), "word_starts": ids > 0, "index": index}
    batch = placement.place(batch)
    start = time.perf_counter()
    train = train_step.train.lower(train_step.abstract_state, batch, 0, Scheduled(1e-4, 0.0), microbatches).compile()
    compile_seconds = time.perf_counter() - start
    state = train_step.init(0, {})

    def step() -> None:
        nonlocal state
        state, totals = train(state, batch, 0, Scheduled(1e-4, 0.0), microbatches)
        assert totals["finite"]

    wait_for_turn()
    row_rate = microbatches * rows / mesh.size / median_seconds(step, SECONDS)
    if kernels:
        print_slowest_kernels(step, kernels)
    return {
        "tokens/s": row_rate * length,
        "utilisation": row_rate * objective.flops_per_row() / peak_flops(device, execution.dtype),
        "GiB": (device.memory_stats() or {}).get("peak_bytes_in_use", 0) / 2**30,
        "compiling": compile_seconds,
    }


def print_slowest_kernels(step: Callable[[], None], count: int) -> None:
    import jax

    milliseconds, launches = Counter[str](), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            step()
        profile = jax.profiler.ProfileData.from_file(glob.glob(f"{folder}/**/*.xplane.pb", recursive=True)[0])
    streams = [line for plane in profile.planes if "GPU:0" in plane.name for line in plane.lines]
    for event in (event for line in streams if line.name.startswith("Stream") for event in line.events):
        name = event.name.rstrip("_0123456789")[:80]
        milliseconds[name] += event.duration_ns / 1e6
        launches[name] += 1
    for name, spent in [("all kernels", milliseconds.total()), *milliseconds.most_common(count)]:
        print(f"{spent:8.2f} ms {launches[name] or launches.total():6} x {name}", file=sys.stderr)


def theirs(settings: dict[str, Any], variant: Variant, step_tokens: int) -> Figures:
    import torch

    from peer import training_step

    length, rate, tokens = settings["data"]["length"], settings["objective"].get("rate", 0.15), PEER_TOKENS
    rows, microbatches = max(min(tokens, step_tokens) // length, 1), max(step_tokens // tokens, 1)
    step = training_step(settings["model"], rows, length, rate, "cuda", True, variant["peer"], microbatches)
    start = time.perf_counter()
    step().item()
    compile_seconds = time.perf_counter() - start
    torch.cuda.empty_cache()
    wait_for_turn()
    speed = microbatches * rows * length / median_seconds(lambda: step().item(), SECONDS)
    return {"tokens/s": speed, "GiB": torch.cuda.max_memory_allocated() / 2**30, "compiling": compile_seconds}


def check_kernels() -> tuple[str, str, bool]:
    """Prints each kernel's error or time, forwards and backwards. Gives the platform, the devices and any fault."""
    import jax

    from jax_mlm.kernels.choice import KERNELS, XLA, layer_kind, unsupported_reason
    from jax_mlm.kernels.trials import kernel_error, kernel_seconds
    from jax_mlm.models.config import ModelConfig
    from jax_mlm.parallel.devices import compute_dtype

    device, failed = jax.devices()[0], False
    dtype = compute_dtype("auto", device)
    model = ModelConfig() if device.platform == "cpu" else ModelConfig(width=768, heads=12)
    fused = [k for k in KERNELS.get(device.platform, ()) if not unsupported_reason(k, model, 1024, device, dtype, True)]
    for kernel in fused or [XLA]:
        for radius in (None, 64):
            trial = kernel.attend, model, 1024, radius, dtype
            fault = kernel_error(*trial)
            result = fault or f"matches the reference, {1e3 * kernel_seconds(*trial):.2f} ms"
            print(f"{layer_kind(radius)}, {kernel.name}: {result}", file=sys.stderr)
            failed |= fault is not None
    return device.platform, f"{jax.device_count()} x {device.device_kind}", failed


def results(jobs: dict[str, tuple[str, Variant]], at_once: int, deadline: float) -> Iterator[tuple[str, Figures | str]]:
    """Runs each job in a process of its own, and gives its figures or what went wrong."""
    waiting, running = list(jobs), dict[Any, tuple[str, subprocess.Popen]]()
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < at_once:
                name = waiting.pop(0)
                flags = f"{os.environ.get('XLA_FLAGS', '')} {jobs[name][1].get('flags', '')}".strip()
                command = [sys.executable, *sys.argv, "--side", json.dumps(jobs[name])]
                pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                process = subprocess.Popen(command, env=os.environ | {"XLA_FLAGS": flags}, **pipes)
                running[process.stdout] = name, process
            for output in select.select(running, [], [], 1)[0]:
                line = output.readline()
                if line in ("ready\n", ""):
                    name, process = running.pop(output)
                    yield name, time_alone(process, [other for _, other in running.values()]) if line else "failed"
        yield from ((name, "out of time") for name in [*(name for name, _ in running.values()), *waiting])
    finally:
        for _, process in running.values():
            process.kill()


def time_alone(process: subprocess.Popen, others: list[subprocess.Popen]) -> Figures | str:
    for other in others:
        other.send_signal(signal.SIGSTOP)
    output = process.communicate("go\n")[0]
    for other in others:
        other.send_signal(signal.SIGCONT)
    return "failed" if process.returncode else json.loads(output.splitlines()[-1])


def table_row(name: str, found: Figures | str) -> str:
    if isinstance(found, str):
        return f"| {name} | {found} | | | |"
    share = f"{found['utilisation']:.0%}" if "utilisation" in found else ""
    return f"| {name} | {found['tokens/s']:,.0f} | {share} | {found['GiB']:.1f} | {found['compiling']:.0f} |"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("configs", nargs="*", default=["modernbert_base"])
    parser.add_argument("--only", nargs="+", metavar="WORD", help="run only the variants whose names have one of these")
    parser.add_argument("--kernels", type=int, default=0, help="list this many of each variant's slowest GPU kernels")
    parser.add_argument("--minutes", type=float, default=8, help="give up on what is not done by then (default: 8)")
    parser.add_argument("--layers", type=int, help="fewer layers, for a quick look")
    parser.add_argument("--tokens", type=int, default=STEP_TOKENS, help="fewer tokens a step, for a quick look")
    args = parser.parse_args()
    if unknown := [name for name in args.configs if not (ROOT / "configs" / f"{name}.yaml").exists()]:
        parser.error(f"configs/ has no {unknown[0]}.yaml")
    configs = {name: yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text()) for name in args.configs}
    for settings in configs.values():
        settings["model"] |= {"layers": args.layers} if args.layers else {}

    if args.side == "check":  # Only the children touch the device, because one process at a time can hold a TPU.
        print(json.dumps(check_kernels()))
        return
    if args.side:
        name, variant = json.loads(args.side)
        work = configs[name], variant, args.tokens
        print(json.dumps(theirs(*work) if "peer" in variant else ours(*work, args.kernels)))
        return

    deadline = time.monotonic() + 60 * args.minutes
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The variants share a GPU's memory.
    platform, devices, failed = run_side("check")
    variants = GPU_VARIANTS if platform == "gpu" else OTHER_VARIANTS
    has_peer = importlib.util.find_spec("torch") and importlib.util.find_spec("transformers")
    jobs = {
        f"{config}, {name}": (config, variant)
        for config, settings in configs.items()
        for name, variant in variants.items()
        if "peer" not in variant or (has_peer and settings["objective"]["kind"] == "masked")
        if not args.only or any(word in name for word in args.only)
    }
    at_once = max(len(os.sched_getaffinity(0)) // CORES_PER_JOB, 1) if platform == "gpu" else 1
    found = {}
    for name, figures in results(jobs, at_once, deadline):
        found[name] = figures
        print(table_row(name, figures), flush=True)
    print(f"\n| One of {devices} | Tokens/s | Utilisation | GiB | Seconds to compile |\n|---|---|---|---|---|")
    print("\n".join(table_row(name, found[name]) for name in jobs))
    sys.exit(failed or any(found[name] == "failed" and "peer" not in jobs[name][1] for name in jobs))


if __name__ == "__main__":
    main()
