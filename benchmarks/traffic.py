"""Compiles the training step for a GPU, with no device, and counts the bytes that its kernels move.

    python benchmarks/traffic.py [--gpu H100 | T4] [--kernels N] [--json] [CONFIG] [key=value ...]

It needs the `cuda13` extra. A kernel is counted as reading each input and writing each output once, and caches are
ignored. The optimizer's share is spread over the step's tokens. The default config is modernbert_base.
"""

import argparse
import json
import math
import os
import re
import sysconfig
from collections import Counter
from dataclasses import dataclass
from typing import Any

TOKENS = 8192
# What XLA must know of a card: multiprocessors, shared memory for each, threads for each, memory and its bandwidth.
GPUS = {
    "H100": (
        "NVIDIA H100 80GB HBM3",
        "major: 9 feature_extension: ACCELERATED_FEATURES",
        132,
        228,
        2048,
        85e9,
        3.35e12,
    ),
    "T4": ("Tesla T4", "major: 7 minor: 5", 40, 64, 1024, 15.8e9, 3.2e11),
}
NO_KERNEL = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "opt-barrier",
    "after-all",
    "fusion-done",
}
PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?")
ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


@dataclass(frozen=True)
class Instruction:
    name: str
    shape: str
    operation: str
    operands: list[str]
    attributes: str

    @property
    def size(self) -> int:
        arrays = ARRAY.findall(self.shape)
        if "cublas" in self.attributes and len(arrays) > 1:
            arrays.pop()  # The workspace.
        return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sizes))) for bits, sizes in arrays)

    def called(self, attribute: str) -> str:
        return re.findall(rf"{attribute}=%([\w.-]+)", self.attributes)[0]


Computation = dict[str, Instruction]


def parse(program: str) -> dict[str, Computation]:
    """The computations of a compiled HLO module. The one that runs first is named "ENTRY"."""
    computations: dict[str, Computation] = {}
    current: Computation = {}
    for line in program.splitlines():
        if line.endswith("{") and line.startswith(("%", "ENTRY")):
            current = computations[line.split()[0].lstrip("%")] = {}
        elif match := INSTRUCTION.fullmatch(line):
            name, shape, operation, operands, attributes = match.groups()
            current[name] = Instruction(name, shape, operation, re.findall(r"%([\w.-]+)", operands), attributes or "")
    return computations


def fusion_bytes(fused: Computation) -> int:
    """An input that is only sliced counts as its slices, and an update in place as the update."""

    def read(array: Instruction) -> int:
        sizes = []
        for user in (user for user in fused.values() if array.name in user.operands):
            is_source = user.operands[0] == array.name
            if user.operation == "bitcast":
                sizes.append(read(user) or array.size)
            elif is_source and user.operation in PARTIAL_READS:
                sizes.append(user.size)
            elif not (is_source and user.operation == "dynamic-update-slice"):
                sizes.append(array.size)
        return min(sum(sizes), array.size)

    def written(result: Instruction) -> int:
        if result.operation in ("tuple", "bitcast"):
            return sum(written(fused[name]) for name in result.operands)
        return fused[result.operands[1]].size if result.operation == "dynamic-update-slice" else result.size

    *_, root = fused.values()
    return written(root) + sum(read(x) for x in fused.values() if x.operation == "parameter")


def count(computations: dict[str, Computation], name: str, microbatches: int) -> tuple[Counter, Counter]:
    """The bytes and the launches of each kind of kernel. The one loop of unknown length runs the microbatches."""
    moved, launches, computation = Counter[str](), Counter[str](), computations[name]
    for instruction in computation.values():
        if instruction.operation == "while":
            known = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
            trips = int(known[1]) if known else microbatches
            inner = count(computations, instruction.called("body"), microbatches)
            for total, own in zip((moved, launches), inner, strict=True):
                total.update({kind: trips * value for kind, value in own.items()})
        elif instruction.operation not in NO_KERNEL:
            if instruction.operation in ("fusion", "fusion-start"):
                size = fusion_bytes(computations[instruction.called("calls")])
            else:
                size = instruction.size + sum(computation[name].size for name in instruction.operands)
            arrays = re.sub(r"\{.*?\}|/\*.*?\*/", "", instruction.shape)[:90]
            kind = f"{re.sub(r'[._][0-9]+', '', instruction.name)} {arrays} ({size / 1e6:.0f} MB)"
            moved[kind] += size
            launches[kind] += 1
    return moved, launches


def absent_gpu(model: str) -> Any:
    """A device that XLA can compile for."""
    from jax.experimental import topologies

    name, capability, cores, shared_kib, threads, memory, bandwidth = GPUS[model]
    description = f"""
        platform_name: "CUDA" device_description_str: "{name}" dnn_version_info {{ major: 9 minor: 19 }}
        gpu_device_info {{
            name: "{name}" cuda_compute_capability {{ {capability} }} core_count: {cores} fpus_per_core: 128
            clock_rate_ghz: 1.98 device_memory_size: {memory:.0f} memory_bandwidth: {bandwidth:.0f}
            l2_cache_size: 52428800 shared_memory_per_core: {shared_kib << 10} shared_memory_per_block: 49152
            shared_memory_per_block_optin: {shared_kib - 1 << 10} threads_per_core_limit: {threads}
            threads_per_block_limit: 1024 threads_per_warp: 32 registers_per_core_limit: 65536
            registers_per_block_limit: 65536 block_dim_limit_x: 2147483647 block_dim_limit_y: 65535
            block_dim_limit_z: 65535 thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
            dnn_version: "9.19.0" cub_version: "3.1.2"
        }}"""
    return topologies.get_topology_desc(model, "cuda", target_config=description, topology="1x1x1").devices[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="[CONFIG] key=value")
    parser.add_argument("--gpu", choices=list(GPUS), default="H100")
    parser.add_argument("--kernels", type=int, default=10, help="list this many of the kernels that move the most")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args()
    toolkit = f"--xla_gpu_cuda_data_dir={sysconfig.get_path('purelib')}/nvidia/cu13"
    os.environ["XLA_FLAGS"] = f"{toolkit} --xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
    os.environ["JAX_PLATFORMS"] = "cpu"

    from jax_mlm.config.request import read_request
    from jax_mlm.parallel.devices import usable_memory
    from jax_mlm.preflight.target import step_for, trace_step
    from jax_mlm.training.setup.start import resolve_run
    from jax_mlm.utils import Silent

    names, overrides = ([x for x in args.settings if ("=" in x) == is_key] for is_key in (False, True))
    start = resolve_run(read_request(names[0] if names else "modernbert_base", overrides), None, Silent())
    config = start.config
    step = step_for(config, start.tokenizer, [absent_gpu(args.gpu)], Silent())
    traced, placement = trace_step(config, step)
    microbatches = placement.shape[0]
    compiled = traced.lower().compile()
    moved, launches = count(parse(compiled.as_text()), "ENTRY", microbatches)
    tokens, memory = config.train.batch_size * config.data.length, compiled.memory_analysis()
    figures = {
        "microbatch_tokens": tokens // microbatches,
        "kernels_per_microbatch": launches.total() / microbatches,
        "gb_per_8192_tokens": moved.total() * TOKENS / tokens / 1e9,
        "memory_gib": (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30,
        "pool_gib": usable_memory(step.mesh) / 2**30,
    }
    if args.json:
        print(json.dumps(figures))
        return
    for kind, size in moved.most_common(args.kernels):
        print(f"{size * TOKENS / tokens / 1e9:6.2f} GB {launches[kind] / microbatches:5.0f} x {kind}")
    for name, value in figures.items():
        print(f"{name}: {value:,.1f}")


if __name__ == "__main__":
    main()
