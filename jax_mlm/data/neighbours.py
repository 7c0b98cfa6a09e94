"""Finds near-identical sequences without aligning them, by the k-mers that they share.

If two sequences have the same symbol at a share p of their positions, they have about p^k of their k-mers in common,
as in Mash (Ondov et al., 2016, doi:10.1186/s13059-016-0997-x). A fragment is measured by its own length.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from jax_mlm.utils import Monitor

# k is the least that has so many possible k-mers, which makes it 5 for proteins, and 10 for DNA.
FEWEST_KMERS = 1_000_000
CHANCE_PER_KMER = 0.01  # And it grows with the length, so that another sequence has a k-mer at most so often by chance.
# Substitutions in related sequences lie close together, so they spoil fewer k-mers than random ones do.
SPOILED_SHARE = 0.8
# A missed link would leak into the held-out part, so a link needs only this share of what random substitutions leave.
LINK_SHARE = 0.5
LINK_COVERAGE = 0.5  # A shorter fragment, such as a tag, does not link all the sequences that have it.
PAIRS_AT_ONCE = 1 << 24


class Groups(NamedTuple):
    """A number for each sequence, from 0."""

    clusters: np.ndarray  # Each sequence is near its cluster's first one.
    components: np.ndarray  # Whole clusters. Two sequences that may be near each other are in one component.


def group_sequences(sequences: Sequence[np.ndarray], identity: float, monitor: Monitor) -> Groups:
    """The longest sequence begins a cluster and takes all that are near it, and so on, as in CD-HIT."""
    count = len(sequences)
    longest_first = np.argsort([-len(ids) for ids in sequences], kind="stable")
    k = _kmer_length(sequences)
    kmers = _kmer_table([sequences[number] for number in longest_first], k)
    by_kmer = kmers.T.tocsr()
    sizes = kmers.sum(1)
    near_share = identity ** (SPOILED_SHARE * k)
    link_share = LINK_SHARE * identity**k

    clusters = np.full(count, -1)
    components = np.arange(count)
    rows_at_once = max(PAIRS_AT_ONCE // count, 1)
    for start in range(0, count, rows_at_once):
        monitor.progress("Clustering", start, count)
        rows = slice(start, start + rows_at_once)
        shared = (kmers[rows] @ by_kmer).toarray()
        shorter = np.minimum(sizes[rows, None], sizes)
        longer = np.maximum(sizes[rows, None], sizes)
        is_linked = shared >= link_share * np.maximum(shorter, LINK_COVERAGE * longer)
        for row, is_near in enumerate(shared >= near_share * shorter):
            if clusters[start + row] < 0:
                joins = is_near & (clusters < 0)
                clusters[joins] = start + row
                is_linked[row] |= joins
        first, second = np.nonzero(is_linked)
        links = scipy.sparse.coo_array(
            (np.ones(len(first), bool), (components[start + first], components[second])), (count, count)
        )
        components = scipy.sparse.csgraph.connected_components(links, directed=False)[1][components]

    places = np.argsort(longest_first)
    return Groups(*(np.unique(numbers[places], return_inverse=True)[1] for numbers in (clusters, components)))


def _kmer_length(sequences: Sequence[np.ndarray]) -> int:
    """It follows from the chance that two symbols are equal, so a rare symbol such as N does not change it."""
    counts = np.bincount(np.concatenate(sequences))
    symbols = max(1 / np.square(counts / counts.sum()).sum(), 2)
    possible = max(FEWEST_KMERS, max(map(len, sequences)) / CHANCE_PER_KMER)
    return round(math.log(possible, symbols))


def _kmer_table(sequences: Sequence[np.ndarray], k: int) -> "scipy.sparse.csr_array":
    """`[sequences, distinct k-mers]`: 1 where a sequence has the k-mer. One that is shorter than k is its own k-mer."""
    factors = np.random.RandomState(0).randint(1 << 62, size=k, dtype=np.uint64)
    hashes = []
    for ids in sequences:
        windows = np.lib.stride_tricks.sliding_window_view(ids.astype(np.uint64) + 1, min(k, len(ids)))
        hashes.append(np.unique(windows @ factors[: windows.shape[1]]))
    _, columns = np.unique(np.concatenate(hashes), return_inverse=True)
    row_starts = np.cumsum([0, *map(len, hashes)])
    return scipy.sparse.csr_array((np.ones(len(columns), np.int32), columns, row_starts))
