"""Trains with a residual stream of the given type and bfloat16 products, on any device, and prints the held-out losses.

python benchmarks/precision.py {float32,bfloat16} CONFIG [key=value ...]
"""

import sys
import tempfile
from dataclasses import replace
from typing import Any
from unittest import mock

import jax.numpy as jnp

from jax_mlm import train
from jax_mlm.kernels.choice import choose_execution
from jax_mlm.models import Execution

stream, config, *overrides = sys.argv[1:]


def with_stream(*args: Any, **options: Any) -> Execution:
    return replace(choose_execution(*args, **options), stream=jnp.dtype(stream))


def show(line: dict[str, Any]) -> None:
    if line["split"] == "validation":
        print(f"{stream} stream, step {line['step']}: {line['loss']:.4f}", flush=True)


with tempfile.TemporaryDirectory() as folder, mock.patch("jax_mlm.training.initialize.choose_execution", with_stream):
    train(config, [*overrides, "compute.dtype=bfloat16", f"run_dir={folder}/run"], on_metrics=show)
