"""Checks each attention back end against the reference, and times the base configs on whatever device there is.

    python benchmarks/accelerator.py [CONFIG ...] [--tokens N] [--layers N]

In a clone it needs only jax, flax, optax and chex. On a GPU or CPU it also times transformers, if that is installed,
and on a GPU that is compiled.
Rows are random tokens, a step is one microbatch of `--tokens` on each device, and the optimizer is AdamW.
"""

import importlib.util
import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml  # Flax brings it.

from harness import Figures, median_seconds, parser_for, run_side

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
CONFIGS = ["bert_base", "roberta_base", "modernbert_base", "electra_base", "t5_base"]
SECONDS, STEPS_AT_ONCE = 5, 4


def ours(settings: dict[str, Any], tokens: int, attention: Any) -> Figures:
    import jax
    import numpy as np

    from jax_mlm.kernels.choice import choose_execution
    from jax_mlm.models.config import ModelConfig
    from jax_mlm.objectives.registry import objective_class
    from jax_mlm.optim.optimizers import OptimizerConfig
    from jax_mlm.parallel.devices import ComputeConfig, peak_flops
    from jax_mlm.parallel.sharding import BatchPlacement, MeshConfig, make_mesh
    from jax_mlm.text.batch import Vocabulary
    from jax_mlm.training.step import TrainStep

    model, length, device = ModelConfig(**settings["model"]), settings["data"]["length"], jax.devices()[0]
    cls = objective_class(settings["objective"]["kind"])
    vocabulary = Vocabulary(model.vocab_size, 0, 3, 2, tuple(range(104)), tuple(range(4, 104)), (1,), (2,))
    objective, mesh = cls(cls.Config(**settings["objective"]), model, vocabulary, length), make_mesh(MeshConfig())
    compute = replace(ComputeConfig(**settings.get("compute", {})), attention=attention)
    execution = choose_execution(compute, model, length, device, partial(print, "   ", file=sys.stderr))
    train_step, rows = (
        TrainStep(objective, execution, OptimizerConfig(), mesh, 1000),
        mesh.size * max(tokens // length, 1),
    )
    ids = np.random.default_rng(0).integers(104, model.vocab_size, (1, rows, objective.layout.length), np.int32)
    index = np.arange(2 * rows, dtype=np.uint32).reshape(1, rows, 2)
    batch = {"tokens": ids, "segments": np.ones_like(ids), "word_starts": ids > 0, "index": index}
    batch, state = BatchPlacement(mesh, rows, 1).place(batch), train_step.init(0, {})

    def steps() -> None:
        nonlocal state
        for _ in range(STEPS_AT_ONCE):
            state, totals = train_step.train(state, batch, 0, 0, 1)
        assert totals["finite"]

    speed = STEPS_AT_ONCE * rows / mesh.size / median_seconds(steps, SECONDS, warm_up=1)
    share = speed * objective.flops_per_row() / peak_flops(device, execution.dtype)
    return {"tokens/s": speed * length, "utilisation": share}


def theirs(settings: dict[str, Any], tokens: int, platform: str) -> Figures:
    import torch

    from peer import training_step

    if platform == "gpu" and not torch.cuda.is_available():
        return {}
    length, rate = settings["data"]["length"], settings["objective"].get("rate", 0.15)
    rows, device = max(tokens // length, 1), "cuda" if platform == "gpu" else "cpu"
    step = training_step(settings["model"], rows, length, rate, device, autocast=platform == "gpu")
    seconds = median_seconds(lambda: [step() for _ in range(STEPS_AT_ONCE)][-1].item(), SECONDS, warm_up=1)
    return {"tokens/s": STEPS_AT_ONCE * rows * length / seconds}


def check_attention() -> tuple[str, str, bool]:
    """Prints how each back end compares with dense float32 attention. Gives the platform, devices and any fault."""
    import jax

    from jax_mlm.kernels.choice import KERNELS, XLA, unsupported_reason
    from jax_mlm.kernels.trials import kernel_error
    from jax_mlm.models.config import ModelConfig
    from jax_mlm.parallel.devices import compute_dtype

    device, failed = jax.devices()[0], False
    dtype = compute_dtype("auto", device)
    fused = [
        k
        for k in KERNELS.get(device.platform, ())
        if not unsupported_reason(k, ModelConfig(), 1024, device, dtype, True)
    ]
    for kernel in [XLA, *fused]:
        for reach in (None, 64):
            fault = kernel_error(kernel.attend, ModelConfig(), 1024, reach, dtype)
            print(f"{kernel.name}, {'global' if reach is None else 'windowed'}: {fault or 'matches'}", file=sys.stderr)
            failed |= fault is not None
    return device.platform, f"{jax.device_count()} x {device.device_kind}", failed


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("configs", nargs="*", default=CONFIGS)
    parser.add_argument("--tokens", type=int, help="on each device, in a step (default: the config's device_tokens)")
    parser.add_argument("--layers", type=int, help="fewer layers, for a quick look")
    args = parser.parse_args()
    if unknown := [name for name in args.configs if not (ROOT / "configs" / f"{name}.yaml").exists()]:
        parser.error(f"configs/ has no {unknown[0]}.yaml")

    def settings_of(name: str) -> dict[str, Any]:
        settings = yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text())
        settings["model"] |= {"layers": args.layers} if args.layers else {}
        return settings

    if args.side:  # Only children touch the device, which one process holds at a time.
        side, *work = args.side.split()
        run = {"jax_mlm": ours, "transformers": theirs}.get(side)
        if run is None:
            print(json.dumps(check_attention()))
        else:
            settings = settings_of(work[0])
            print(json.dumps(run(settings, args.tokens or settings["train"].get("device_tokens", 8192), work[1])))
        return
    platform, devices, failed = run_side("check")
    print(f"{devices}; figures are for one device")
    for name in args.configs:
        sides = [("jax_mlm", attention) for attention in ("xla", "auto")[: 1 + (platform != "cpu")]]
        if (
            settings_of(name)["objective"]["kind"] == "masked"
            and platform != "tpu"
            and importlib.util.find_spec("transformers")
        ):
            sides.append(("transformers", platform))
        for side, option in sides:
            try:
                found = run_side(f"{side} {name} {option}")
                line = f"{found['tokens/s']:,.0f} tokens/s" if found else "PyTorch does not see the GPU"
                line += f", {found['utilisation']:.0%} utilisation" if "utilisation" in found else ""
            except subprocess.CalledProcessError:
                line, failed = "failed; if it ran out of memory, lower --tokens", True
            print(f"{name}, {side} ({option}): {line}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
