"""Runs a trained model on all of this host's devices. Every kind of inference goes through `InferenceRunner.run`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import numpy as np
import scipy
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_mlm.kernels.choice import inference_execution
from jax_mlm.models import ModelDef, Params, Pretrained, embedded, term_weights, token_vectors
from jax_mlm.parallel.devices import compiler_options, compute_dtype
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import EncodedSequence, SequencePacker, token_positions
from jax_mlm.utils import Monitor, one_behind, require

SHORTEST_ROW = 64
SHORTEST_LONE_ROW = 16  # For a call whose texts do not fill one usual row, such as a single query.
MOST_SLOTS, TOKENS_PER_SLOT = 32, 4
FUSED_FROM_TOKENS = 4096  # Choosing a fused attention kernel takes seconds, so small batches do not use one.
ACCELERATOR_TOKENS = 16_384  # On a device at once.
# A CPU's large batch is a little faster than its small one. Only a long call gains more than compiling it costs.
CPU_TOKENS, LARGE_CPU_TOKENS, LONG_CALL_TOKENS = 256, 1024, 16_384


def bucket(length: int, limit: int | None = None, shortest: int = SHORTEST_ROW) -> int:
    """Rounds `length` up to a power of two that is at least `shortest`. The result is capped at `limit`."""
    size = max(shortest, 1 << (length - 1).bit_length())
    return size if limit is None else min(size, limit)


class InferenceRunner:
    """Each device holds the whole model, and takes its share of a batch's rows.

    Texts of any length are packed into a few fixed shapes, so that there is little to compile.
    """

    def __init__(self, model: Pretrained, dtype: str) -> None:
        mesh, whole, by_rows = Mesh(np.array(jax.local_devices()), ("rows",)), PartitionSpec(), PartitionSpec("rows")
        self.devices, self._dtype = mesh.size, compute_dtype(dtype, mesh.devices[0])
        self._everywhere = NamedSharding(mesh, whole)

        def run(function: Callable, options: tuple, model_def: ModelDef, params: Params, batch: Batch) -> Array:
            @jax.shard_map(mesh=mesh, in_specs=(whole, by_rows), out_specs=by_rows, check_vma=False)
            def on_each_device(params: Params, batch: Batch) -> Array:
                return function(model_def.bind(params), batch, *options)

            return on_each_device(params, batch)

        note = Monitor().note
        bare = replace(model, params={}, generator=None)
        self._model_def = cache(lambda fused: bare.model_def(inference_execution(bare.config, dtype, note, fused)))
        self._run = jax.jit(run, static_argnums=(0, 1, 2), compiler_options=compiler_options(mesh.devices[0]))
        self.hold(model)

    def hold(self, model: Pretrained) -> None:
        """Puts the weights of `model` on the devices. With other weights for the same model, nothing compiles again."""
        # Cast the linear layers' weights to the compute dtype once, and not at every call.
        kernels = self._model_def(False).kernels
        params = {name: x.astype(self._dtype) if name in kernels else x for name, x in model.params.items()}
        self.model, self._params = model, jax.device_put(params, self._everywhere)

    def run(self, function: Callable[..., Array], batch: Batch, *options: Any, fused: bool = False) -> Array:
        """Compiles and runs `function(module, batch, *options)`. The rows must split evenly over devices."""
        return self._run(function, options, self._model_def(fused), self._params, batch)

    def pooled(
        self, sequences: Sequence[EncodedSequence], limit: int, pooling: str, classify: bool, rows: int | None = None
    ) -> np.ndarray:
        """`[len(sequences), size]`: a vector or the classifier's logits for each."""
        return np.stack(self._by_slot(sequences, limit, rows, iter, _pooled, pooling, classify))

    def terms(
        self, sequences: Sequence[EncodedSequence], limit: int, rows: int | None
    ) -> list["scipy.sparse.csr_array"]:
        """For each sequence, its terms' weights `[1, vocabulary]`."""
        return self._by_slot(sequences, limit, rows, lambda x: map(scipy.sparse.csr_array, x[:, None]), term_weights)

    def token_vectors(self, sequences: Sequence[EncodedSequence], limit: int, rows: int | None) -> list[np.ndarray]:
        """For each sequence, `[its tokens, size]`."""
        lengths = [len(sequence.ids) for sequence in sequences]
        flat = self._at(sequences, list(map(np.arange, lengths)), limit, token_vectors, rows)
        return np.split(flat, np.cumsum(lengths)[:-1])

    def _by_slot(
        self,
        sequences: Sequence[EncodedSequence],
        limit: int,
        rows: int | None,
        keep: Callable[[np.ndarray], Iterator[Any]],
        function: Callable[..., Array],
        *options: Any,
    ) -> list[Any]:
        """What `keep` makes of each sequence's slot in the result of `function`. Equal sequences run only once."""
        distinct = {(sequence.ids.tobytes(), sequence.second): sequence for sequence in sequences}
        keys, found = list(distinct), dict[tuple, Any]()
        batches = self._batches(list(distinct.values()), limit, rows)
        results = ((batch, self.run(function, batch, *options, fused=fused)) for batch, fused in batches)
        for batch, result in one_behind(results):
            used = batch["sequence"] >= 0
            found.update(zip((keys[n] for n in batch["sequence"][used]), keep(np.asarray(result)[used]), strict=True))
        return [found[sequence.ids.tobytes(), sequence.second] for sequence in sequences]

    def logits_at(
        self,
        sequences: Sequence[EncodedSequence],
        positions: Sequence[np.ndarray],
        limit: int,
        classify: bool,
        rows: int | None = None,
    ) -> np.ndarray:
        """`[positions of all sequences, outputs]`: the logits of the classifier, or else of the token head."""
        return self._at(sequences, positions, limit, _tag_logits if classify else _token_logits, rows)

    def states_at(
        self, sequences: Sequence[EncodedSequence], positions: Sequence[np.ndarray], limit: int
    ) -> np.ndarray:
        """`[positions of all sequences, width]`: the hidden states."""
        return self._at(sequences, positions, limit, _states, None)

    def _at(
        self,
        sequences: Sequence[EncodedSequence],
        positions: Sequence[np.ndarray],
        limit: int,
        function: Callable[[Any, Batch], Array],
        rows: int | None,
    ) -> np.ndarray:
        found: dict[int, np.ndarray] = {}
        for batch, fused in self._batches(sequences, limit, rows):
            numbers, (count, length) = np.sort(batch["sequence"][batch["sequence"] >= 0]), batch["tokens"].shape
            own = [positions[number] for number in numbers]
            row, column = np.divmod(token_positions(batch, own), length)
            if function is _token_logits:  # The vocabulary is large, so the last layer and the head skip the others.
                wanted = np.zeros((count, length), bool)
                wanted[row, column] = True
                batch["keep"] = np.argsort(~wanted, kind="stable")[:, : bucket(int(wanted.sum(1).max()), length, 1)]
                column = wanted.cumsum(1)[row, column] - 1
            outputs = np.asarray(self.run(function, batch, fused=fused))[row, column]
            found.update(zip(numbers, np.split(outputs, np.cumsum(list(map(len, own)))[:-1]), strict=True))
        return np.concatenate([found[number] for number in range(len(sequences))])

    def _batches(
        self, sequences: Sequence[EncodedSequence], limit: int, rows: int | None
    ) -> Iterator[tuple[Batch, bool]]:
        """Packed batches, and whether they are large enough for a fused kernel. The longest texts come first.

        A batch has `rows` rows, rounded up to the devices. By default, their number follows from their length.
        """
        require(rows is None or rows >= 1, f"batch_size must be at least 1, got {rows}")
        packer, pad = SequencePacker(sequences), self.model.tokenizer.vocabulary.pad
        tokens = sum(packer.lengths)
        # A device's batch is a power of four in tokens, which leaves few shapes to compile.
        share = 4 ** ((max(tokens // self.devices, 1).bit_length() - 1) // 2)
        on_cpu = LARGE_CPU_TOKENS if tokens >= LONG_CALL_TOKENS else CPU_TOKENS
        share = min(share, on_cpu if jax.default_backend() == "cpu" else ACCELERATOR_TOKENS)
        while packer.lengths:
            length = bucket(packer.lengths[-1], limit, bucket(tokens, SHORTEST_ROW, SHORTEST_LONE_ROW))
            each = -(-min(rows, bucket(len(sequences), None, 1)) // self.devices) if rows else max(share // length, 1)
            batch = packer.pack(length, min(length // TOKENS_PER_SLOT, MOST_SLOTS), pad, self.devices * each)
            yield batch, (each * length if rows else share) >= FUSED_FROM_TOKENS


def _pooled(module: Any, batch: Batch, pooling: str, classify: bool) -> Array:
    vectors = embedded(module, batch, pooling)
    return module.classifier(vectors) if classify else vectors


def _states(module: Any, batch: Batch) -> Array:
    return module(batch["tokens"], batch["segments"], keep=batch.get("keep"))


def _tag_logits(module: Any, batch: Batch) -> Array:
    return module.classifier(_states(module, batch))


def _token_logits(module: Any, batch: Batch) -> Array:
    return module.logits(_states(module, batch))
