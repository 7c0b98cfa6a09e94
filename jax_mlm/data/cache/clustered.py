"""`data.cluster_identity`: caches in which near-identical sequences count as one, and stay on one side of the split."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jax_mlm.data.cache.format import Block, Cache, write_block
from jax_mlm.data.config import DataConfig
from jax_mlm.data.held_out import HELD_OUT
from jax_mlm.data.neighbours import Groups, group_sequences
from jax_mlm.data.removals import merged_removals
from jax_mlm.utils import Monitor, require
from jax_mlm.utils.privacy import protect
from jax_mlm.utils.storage import Path

# Each sequence is compared with each other one, so this suits a family and not a whole database.
MOST_SEQUENCES = 100_000
MOST_TOKENS = 50_000_000
FEW_CLUSTERS = 30


class _Split(NamedTuple):
    """Booleans for each sequence. One that is in neither part is left out."""

    trained: np.ndarray
    held_out: np.ndarray


def write_clustered(caches: Sequence[Cache], data: DataConfig, folders: Sequence[Path], monitor: Monitor) -> None:
    """Writes a cache into `folders` for each training source. `caches` are those of all sources, with no holdout."""
    assert data.cluster_identity
    _check_size([block for cache in caches for block in cache.blocks])
    by_source = [[ids for block in cache.blocks for ids in cache.read(block).documents()] for cache in caches]
    sequences = [ids for documents in by_source for ids in documents]
    owners = np.repeat(np.arange(len(caches)), [len(documents) for documents in by_source])
    groups = group_sequences(sequences, data.cluster_identity, monitor)
    split = _split(sequences, groups, owners >= len(data.train), data.holdout_share)

    for number, (cache, folder) in enumerate(zip(caches, folders, strict=False)):
        protect(folder, [cache.folder / block.file for block in cache.blocks])
        is_own = owners == number
        blocks = []
        for is_held_out, is_chosen in ((False, split.trained), (True, split.held_out)):
            chosen = np.flatnonzero(is_own & is_chosen)
            if chosen.size:
                own = [sequences[i] for i in chosen]
                blocks.append(_write(folder, is_held_out, own, groups.clusters[chosen], cache))
        notes = cache.notes | dict.fromkeys(_notes(groups.clusters[is_own]), 1)
        if data.holdout_share and not split.held_out.any():
            notes["chains of near-identical sequences link nearly all of them, so none is held out"] = 1
        removed = cache.removed
        if left_out := int((is_own & ~split.trained & ~split.held_out).sum()):
            removed = merged_removals([removed, {HELD_OUT: {"documents": left_out, "examples": []}}])
        replace(cache, folder=folder, blocks=tuple(blocks), notes=notes, removed=removed).write_manifest(
            data.train[number].path
        )
        protect(folder, [cache.folder / block.file for block in cache.blocks])


def _notes(clusters: np.ndarray) -> Iterator[str]:
    count = len(np.unique(clusters))
    yield f"{len(clusters):,} sequence(s) in {count:,} cluster(s); an epoch takes one of each"
    if count < FEW_CLUSTERS:
        advice = "Add more distant relatives, raise data.cluster_identity, or name a published model in init_from"
        yield f"so few clusters show little of which changes are tolerated. {advice}"


def _check_size(blocks: Sequence[Block]) -> None:
    is_small = sum(block.documents for block in blocks) <= MOST_SEQUENCES
    is_small &= sum(block.tokens for block in blocks) <= MOST_TOKENS
    limits = f"{MOST_SEQUENCES:,} sequences and {MOST_TOKENS:,} symbols"
    advice = "Thin them out with a tool such as MMseqs2, or set data.cluster_identity=null"
    require(is_small, f"data.cluster_identity has a limit of {limits}. {advice}")


def _split(sequences: Sequence[np.ndarray], groups: Groups, is_validation: np.ndarray, share: float) -> _Split:
    """Whole components are held out, until they have `share` of the clusters."""
    components = groups.components
    if is_validation.any():
        return _Split(~np.isin(components, components[is_validation]), np.zeros_like(is_validation))
    _, first_members = np.unique(groups.clusters, return_index=True)
    sizes = np.bincount(components[first_members])  # The clusters of each component.
    _, first_sequences = np.unique(components, return_index=True)
    hashes = [zlib.crc32(sequences[number].tobytes()) for number in first_sequences]

    room = max(round(share * sizes.sum()), 1) if share else 0
    is_held = np.zeros(len(sizes), bool)
    for component in np.argsort(hashes, kind="stable"):
        # An alignment begins with the sequence that the user cares about, so that one is trained on.
        if sizes[component] <= room and component != components[0]:
            is_held[component] = True
            room -= sizes[component]
    return _Split(~is_held[components], is_held[components])


def _write(folder: Path, is_held_out: bool, sequences: list[np.ndarray], clusters: np.ndarray, source: Cache) -> Block:
    """Each symbol is a word. The block gets its share of what the `source` has counted."""
    records = [(ids, np.ones(len(ids), bool)) for ids in sequences]
    share = sum(map(len, sequences)) / sum(block.tokens for block in source.blocks)
    text_bytes = round(share * sum(block.text_bytes for block in source.blocks))
    path = folder / ("held_out.safetensors" if is_held_out else "trained.safetensors")
    block = write_block(path, records, is_held_out, text_bytes, None, clusters)
    return replace(block, whole=True, unknown=round(share * sum(block.unknown for block in source.blocks)))
