"""What a run will download and store, from the sources' listings alone."""

from typing import Any

from jax_mlm.data.cache.prepare import sampled_parts
from jax_mlm.data.config import BUILTIN
from jax_mlm.data.sources.base import OpenSource, open_source
from jax_mlm.data.sources.hub_datasets import HUB_PREFIX
from jax_mlm.data.sources.tfds import names_tfds
from jax_mlm.runs.config import RunConfig
from jax_mlm.training.sources import cache_root
from jax_mlm.utils.errors import InputError, TrainingError
from jax_mlm.utils.hosts import Hosts
from jax_mlm.utils.progress import Monitor
from jax_mlm.utils.storage import explained_network_faults

# Bytes of a file for each token of English in it. The figure for Parquet is FineWeb-Edu's; the others are Wikipedia's.
PLAIN_BYTES = 4.6
COMPRESSED_BYTES = {".parquet": 2.8, ".pq": 2.8} | dict.fromkeys([".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"], 1.7)


def data_plan(config: RunConfig, monitor: Monitor, strict: bool) -> dict[str, Any]:
    """Sizes are in bytes. A source that cannot be listed is an error if `strict`, and otherwise has a `note`."""
    sources, listed = [], {}
    for number, source in enumerate(config.data.sources):
        sources.append(entry := {"path": source.path})
        try:
            with explained_network_faults():
                if source.path == BUILTIN:
                    entry["note"] = "it is built in, and about 2 MB"
                elif names_tfds(source.path):  # Opening it would prepare it.
                    entry["note"] = "TFDS downloads and prepares it once; its catalogue gives the size"
                else:
                    listed[number] = open_source(config.data.completed(source), monitor)
        except (InputError, TrainingError, OSError) as error:
            if strict:
                raise
            entry["note"] = f"it could not be listed ({str(error).removeprefix(source.path + ': ')})"
    sampled = [] if config.init_from or config.data.tokenizer else [n for n in listed if n < len(config.data.train)]
    samples = dict(zip(sampled, sampled_parts([listed[number] for number in sampled]), strict=True))
    for number, opened in listed.items():
        sample = sum(part.size for part in samples.get(number, ()))
        sources[number] |= _sizes(opened, sample, config.model.vocab_size)
    return {"sources": sources, "cache_dir": str(cache_root(config, Hosts()))}


def _sizes(source: OpenSource, sample: int, vocab_size: int) -> dict[str, Any]:
    """`sample` is the size of what is read once more, beforehand, to train the tokenizer."""
    sizes, remote = [part.size for part in source.parts], source.name.startswith(HUB_PREFIX)
    tokens = sum(sizes) / COMPRESSED_BYTES.get(source.files[0].suffix.lower(), PLAIN_BYTES)
    return {
        "pinned": source.pinned,
        "files": len(source.files),
        "bytes": sum(sizes),
        "download_bytes": remote * (sum(sizes) + sample),
        "temporary_bytes": remote * max(sizes),
        "estimated_tokens": round(tokens),
        # An id takes two or four bytes, and one bit says whether it starts a word.
        "estimated_cache_bytes": round(tokens * ((2 if vocab_size <= 1 << 16 else 4) + 1 / 8)),
    }
