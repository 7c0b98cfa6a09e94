"""The part of `jax-mlm plan` that is about data: each source's size, and how often the run will read it."""

from collections.abc import Sequence
from typing import Any

from jax_mlm.config.request import RunRequest
from jax_mlm.config.schema import RunConfig
from jax_mlm.data import (
    BUILTIN,
    HUB_PREFIX,
    NotPreparedError,
    OpenSource,
    excluded_sources,
    names_tfds,
    open_source,
    sampled_parts,
)
from jax_mlm.data.config import shares_by_size
from jax_mlm.models import Pretrained
from jax_mlm.training.builder import Job, build_job
from jax_mlm.training.sources import cache_root
from jax_mlm.utils import Hosts, InputError, Monitor, Silent, TrainingError
from jax_mlm.utils.storage import explained_network_faults

# Bytes of a file for each token of English in it. The figure for Parquet is FineWeb-Edu's; the others are Wikipedia's.
PLAIN_BYTES = 4.6
COMPRESSED_BYTES = {".parquet": 2.8, ".pq": 2.8} | dict.fromkeys([".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"], 1.7)


def data_plan(config: RunConfig, monitor: Monitor, strict: bool, job: Job | None) -> dict[str, Any]:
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
                    listed[number] = open_source(config.data.with_defaults(source), monitor)
        except (InputError, TrainingError, OSError) as error:
            if strict:
                raise
            entry["note"] = f"it could not be listed ({str(error).removeprefix(source.path + ': ')})"
    if strict:  # A mistyped path should be found before the long wait.
        with explained_network_faults():
            for source in excluded_sources(config.data):
                if not names_tfds(source.path):
                    open_source(source, monitor)
    sampled = [] if config.init_from or config.data.tokenizer else [n for n in listed if n < len(config.data.train)]
    samples = dict(zip(sampled, sampled_parts([listed[number] for number in sampled]), strict=True))
    for number, opened in listed.items():
        sample = sum(part.size for part in samples.get(number, ()))
        sources[number] |= _sizes(opened, sample, config.model.vocab_size)
    for entry, epochs in zip(sources, _epochs(config, sources[: len(config.data.train)], job), strict=False):
        entry |= epochs
    return {"sources": sources, "cache_dir": str(cache_root(config, Hosts()))}


def _sizes(source: OpenSource, sample: int, vocab_size: int) -> dict[str, Any]:
    """A source's size estimates. `sample` is the number of extra bytes that are read to train the tokenizer."""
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


def prepared_job(request: RunRequest, config: RunConfig, init_model: Pretrained | None) -> Job | None:
    """The run's job, if its tokenizer and its caches are there already."""
    try:
        with explained_network_faults():
            if not any(names_tfds(source.path) for source in config.data.sources + config.data.exclude):
                return build_job(request, Hosts(), Silent(), model=init_model, dry_run=True)
    except (NotPreparedError, InputError, TrainingError, OSError):  # A plan needs no access to the caches.
        pass
    return None


def _epochs(config: RunConfig, sources: Sequence[dict[str, Any]], job: Job | None) -> list[dict[str, Any]]:
    """Each training source's `share` of the rows, and its `epochs`. They are estimates unless it is `prepared`."""
    if job:
        length, counted = job.objective.layout.length, job.corpus.source_statistics(job.objective.layout)
        tokens, rows, shares = ([own[name] for own in counted] for name in ("tokens", "rows", "share"))
    else:
        length, tokens = config.data.length, [source.get("estimated_tokens", 0) for source in sources]
        if not all(tokens):
            return []
        rows, shares = [-(-own // length) for own in tokens], config.data.shares(tokens) or shares_by_size(tokens, 1)
    schedule = config.train.schedule(config.data.length)
    taken = schedule.rows_before(schedule.total_steps(length, sum(rows)))
    return [
        {"prepared": bool(job), "tokens": size, "share": share, "epochs": share * taken / count}
        for size, count, share in zip(tokens, rows, shares, strict=True)
    ]


def all_sources(stages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The sources of the stages' plans, each once, with its `epochs` in all and its `uses` by stage."""
    sources: dict[str, dict[str, Any]] = {}
    for stage, own in ((plan["stage"], source) for plan in stages for source in plan["data"]["sources"]):
        whole = sources.setdefault(own["path"], {name: x for name, x in own.items() if name not in ("share", "epochs")})
        if "epochs" in own:
            whole["epochs"] = whole.get("epochs", 0) + own["epochs"]
            whole["prepared"] = whole.get("prepared", True) and own["prepared"]
            whole.setdefault("uses", []).append({"stage": stage, "share": own["share"], "epochs": own["epochs"]})
    return list(sources.values())
