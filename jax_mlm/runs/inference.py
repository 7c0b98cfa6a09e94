"""Running an encoder over texts of any lengths, packed into a few fixed shapes, on all of this host's devices."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_mlm.batch import Batch
from jax_mlm.examples import Piece, Pile, slot_order, token_places
from jax_mlm.models.params import Blueprint, Params
from jax_mlm.models.pooling import pooled
from jax_mlm.training.devices import compiler_options

SHORTEST_ROW = 64
SHORTEST_LONE_ROW = 16  # For a call whose texts do not even fill one usual row, such as a single query.
MOST_SLOTS, PLACES_PER_SLOT = 32, 4
FUSED_FROM_PLACES = 4096
BATCH_PLACES = {"cpu": 1024}  # On each device. Elsewhere 16,384.


def bucket(length: int, limit: int | None = None, shortest: int = SHORTEST_ROW) -> int:
    """The power of two that holds `length`, but no more than `limit`."""
    size = max(shortest, 1 << (length - 1).bit_length())
    return size if limit is None else min(size, limit)


def batch_places(tokens: int) -> int:
    """The size of one device's batches, for its `tokens` in all. Powers of four leave few shapes to compile."""
    return min(4 ** ((max(tokens, 1).bit_length() - 1) // 2), BATCH_PLACES.get(jax.default_backend(), 16_384))


class Runner:
    """Each device holds the whole model, and takes its share of a batch's rows.

    Args:
        build: gives the model with fused attention kernels or without. Choosing the kernels takes seconds, so it
            waits for the first call that is large enough to gain from them.
    """

    def __init__(self, build: Callable[[bool], Blueprint], params: Params, pad: int) -> None:
        self._build = cache(build)
        mesh, whole, by_rows = Mesh(np.array(jax.local_devices()), ("rows",)), PartitionSpec(), PartitionSpec("rows")
        dtype = self._build(False).dtype
        # Linear layers would otherwise round their weights again at every call.
        params = {name: x.astype(dtype) if name.endswith(".kernel") else x for name, x in params.items()}
        self._params, self._pad, self._devices = jax.device_put(params, NamedSharding(mesh, whole)), pad, mesh.size

        def run_rows(
            params: Params, batch: Batch, blueprint: Blueprint, pooling: str | None, classify: bool
        ) -> jax.Array:
            module = blueprint.bind(params)
            states = pooled(module, batch, pooling) if pooling else module(batch["tokens"], batch["segments"])
            return module.classifier(states) if classify else states

        def run(params: Params, batch: Batch, blueprint: Blueprint, pooling: str | None, classify: bool) -> jax.Array:
            own = partial(run_rows, blueprint=blueprint, pooling=pooling, classify=classify)
            sharded = jax.shard_map(own, mesh=mesh, in_specs=(whole, by_rows), out_specs=by_rows, check_vma=False)
            return sharded(params, batch)

        options = compiler_options(mesh.devices[0])
        self._run = jax.jit(run, static_argnames=("blueprint", "pooling", "classify"), compiler_options=options)

    def pooled(self, pieces: Sequence[Piece], limit: int, pooling: str, classify: bool) -> np.ndarray:
        """`[len(pieces), size]`: each piece's vector, or the classifier's logits for it. Equal pieces run once."""
        distinct: dict[tuple[bytes, int], int] = {}
        kinds = [distinct.setdefault((piece.ids.tobytes(), piece.second), len(distinct)) for piece in pieces]
        pieces = [pieces[first] for first in np.unique(kinds, return_index=True)[1]]
        outputs = [
            (np.sort(batch["piece"][batch["piece"] >= 0]), _flat(result)[slot_order(batch)])
            for batch, result in self._results(pieces, limit, pooling, classify)
        ]
        numbers, values = map(np.concatenate, zip(*outputs, strict=True))
        return values[np.argsort(numbers)[kinds]]

    def at_places(self, pieces: Sequence[Piece], places: Sequence[np.ndarray], limit: int) -> np.ndarray:
        """`[places of all pieces, labels]`: a tagger's logits."""
        found: dict[int, np.ndarray] = {}
        for batch, result in self._results(pieces, limit, None, True):
            numbers = np.sort(batch["piece"][batch["piece"] >= 0])
            own = [places[number] for number in numbers]
            logits = _flat(result)[token_places(batch, own)]
            found.update(zip(numbers, np.split(logits, np.cumsum(list(map(len, own)))[:-1]), strict=True))
        return np.concatenate([found[number] for number in range(len(pieces))])

    def _results(
        self, pieces: Sequence[Piece], limit: int, pooling: str | None, classify: bool
    ) -> Iterator[tuple[Batch, jax.Array]]:
        """The longest piece left sets a batch's length. The next batch is packed while one runs."""
        pile, running = Pile(pieces), None
        tokens = sum(pile.lengths)
        places, shortest = batch_places(tokens // self._devices), bucket(tokens, SHORTEST_ROW, SHORTEST_LONE_ROW)
        blueprint = self._build(places >= FUSED_FROM_PLACES)
        while pile.lengths:
            length = bucket(pile.lengths[-1], limit, shortest)
            slots = min(length // PLACES_PER_SLOT, MOST_SLOTS)
            batch = pile.pack(length, slots, self._pad, rows=self._devices * max(places // length, 1))
            previous, running = running, (batch, self._run(self._params, batch, blueprint, pooling, classify))
            if previous:
                yield previous
        if running:
            yield running


def _flat(result: jax.Array) -> np.ndarray:
    return np.asarray(result).reshape(-1, result.shape[-1])
