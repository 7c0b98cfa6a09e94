"""Runs a trained model on all of this host's devices. Every kind of inference goes through `InferenceRunner.run`."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import starmap
from typing import Any

import jax
import numpy as np
import scipy
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_mlm.kernels.choice import inference_execution
from jax_mlm.models import (
    ModelDef,
    Params,
    Pretrained,
    embedded,
    pooled_states,
    states,
    term_weights,
    through_dense,
    token_vectors,
)
from jax_mlm.parallel.devices import compiler_options, compute_dtype
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import EncodedSequence, SequencePacker, token_positions
from jax_mlm.utils import Monitor, one_behind, require

SHORTEST_ROW = 64
SHORTEST_LONE_ROW = 16  # For a call whose texts do not fill one usual row, such as a single query.
# A packed row has a slot for each text that it can hold.
MOST_SLOTS = 32
TOKENS_PER_SLOT = 4
FUSED_FROM_TOKENS = 4096  # Choosing a fused attention kernel takes seconds, so small batches do not use one.
CLOSE_FIT_TOKENS = 16_384  # So many tokens in texts of one length are worth a shape of their own.
CLOSE_FIT_STEPS = 16  # A row that fits closely is a multiple of this fraction of the next power of two.

# The most tokens that one device takes at once.
ACCELERATOR_TOKENS = 16_384
CPU_TOKENS = 256
# A CPU's large batch is a little faster than its small one. Only a long call gains more than compiling it costs.
LARGE_CPU_TOKENS = 1024
LONG_CALL_TOKENS = 16_384


def bucket(length: int, limit: int | None = None, shortest: int = SHORTEST_ROW) -> int:
    """Rounds `length` up to a power of two that is at least `shortest`. The result is capped at `limit`."""
    size = max(shortest, 1 << (length - 1).bit_length())
    return size if limit is None else min(size, limit)


class InferenceRunner:
    """Each device holds the whole model, and takes its share of a batch's rows.

    Texts of any length are packed into a few fixed shapes, so that there is little to compile. In the methods, `limit`
    is the greatest length of a row, and `rows` is the number of rows in a batch, if the user has chosen one.
    """

    def __init__(self, model: Pretrained, dtype: str) -> None:
        mesh = Mesh(np.array(jax.local_devices()), ("rows",))
        replicated = PartitionSpec()
        by_rows = PartitionSpec("rows")
        self.devices = mesh.size
        self._dtype = compute_dtype(dtype, mesh.devices[0])
        self._replicated = NamedSharding(mesh, replicated)
        weightless = replace(model, params={}, generator=None)  # `model` itself would keep its weights in memory.

        @cache
        def model_def_for(fused: bool) -> ModelDef:
            return weightless.model_def(inference_execution(weightless.config, dtype, Monitor().note, fused))

        def run(function: Callable, options: tuple, model_def: ModelDef, params: Params, batch: Batch) -> Array:
            @jax.shard_map(mesh=mesh, in_specs=(replicated, by_rows), out_specs=by_rows, check_vma=False)
            def on_each_device(params: Params, batch: Batch) -> Array:
                return function(model_def.bind(params), batch, *options)

            return on_each_device(params, batch)

        self._model_def_for = model_def_for
        self._run = jax.jit(run, static_argnums=(0, 1, 2), compiler_options=compiler_options(mesh.devices[0]))
        self.hold(model)

    def hold(self, model: Pretrained) -> None:
        """Puts the weights of `model` on the devices. With other weights for the same model, nothing compiles again."""
        # The linear layers' weights are cast to the compute dtype once, and not at every call.
        kernels = self._model_def_for(False).kernels
        params = dict(model.params)
        for name in params:
            if name in kernels:
                params[name] = params[name].astype(self._dtype)
        self.model = model
        self._params = jax.device_put(params, self._replicated)

    def rows_for(self, count: int) -> int:
        """The fewest rows that hold `count` rows and split evenly over the devices."""
        return math.ceil(count / self.devices) * self.devices

    def run(self, function: Callable[..., Any], batch: Batch, *options: Any, fused: bool = False) -> Any:
        """Compiles and runs `function(module, batch, *options)`. The rows must split evenly over devices."""
        return self._run(function, options, self._model_def_for(fused), self._params, batch)

    def pooled(
        self, sequences: Sequence[EncodedSequence], limit: int, pooling: str, classify: bool, rows: int | None = None
    ) -> np.ndarray:
        """`[len(sequences), size]`: a vector or the classifier's logits for each."""
        return np.stack(self._for_each_sequence(sequences, limit, rows, _pooled, (pooling, classify)))

    def pooled_with_states(
        self, sequences: Sequence[EncodedSequence], limit: int, pooling: str
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each sequence's number, its vector `[size]` and its states `[tokens, width]`, in no order.

        They come batch by batch, because the states of all sequences would fill the memory.
        """
        batches = self._batches(sequences, limit, None)
        launched = ((batch, self.run(_pooled_and_states, batch, pooling, fused=fused)) for batch, fused in batches)
        for batch, result in one_behind(launched):
            vectors, hidden = map(np.asarray, result)
            for row, slot in np.argwhere(batch["sequence"] >= 0):
                own = batch["segments"][row] == slot + 1
                yield int(batch["sequence"][row, slot]), vectors[row, slot].copy(), hidden[row, own]

    def terms(
        self, sequences: Sequence[EncodedSequence], limit: int, rows: int | None
    ) -> list["scipy.sparse.csr_array"]:
        """For each sequence, its terms' weights `[1, vocabulary]`."""
        return self._for_each_sequence(sequences, limit, rows, term_weights, as_sparse=True)

    def token_vectors(self, sequences: Sequence[EncodedSequence], limit: int, rows: int | None) -> list[np.ndarray]:
        """For each sequence, `[its tokens, size]`."""
        positions = [np.arange(len(sequence.ids)) for sequence in sequences]
        return self._at_positions(sequences, positions, limit, rows, token_vectors)

    def logits_at(
        self,
        sequences: Sequence[EncodedSequence],
        positions: Sequence[np.ndarray],
        limit: int,
        classify: bool,
        rows: int | None = None,
    ) -> np.ndarray:
        """`[positions of all sequences, outputs]`: the logits of the classifier, or else of the token head."""
        function = _tag_logits if classify else _token_logits
        return np.concatenate(self._at_positions(sequences, positions, limit, rows, function))

    def log_likelihoods(
        self,
        sequences: Sequence[EncodedSequence],
        positions: Sequence[np.ndarray],
        labels: Sequence[np.ndarray],
        limit: int,
        rows: int | None,
    ) -> list[np.ndarray]:
        """For each sequence, `[its positions]`: the log-probabilities of its `labels`. No logits leave the devices."""
        return self._at_positions(sequences, positions, limit, rows, _log_likelihoods, labels)

    def states_at(
        self, sequences: Sequence[EncodedSequence], positions: Sequence[np.ndarray], limit: int
    ) -> np.ndarray:
        """`[positions of all sequences, width]`: the hidden states."""
        return np.concatenate(self._at_positions(sequences, positions, limit, None, _states))

    def _for_each_sequence(
        self,
        sequences: Sequence[EncodedSequence],
        limit: int,
        rows: int | None,
        function: Callable[..., Array],
        options: tuple = (),
        as_sparse: bool = False,
    ) -> list[Any]:
        """Each sequence's output, for a `function` that gives `[rows, slots, size]`. Equal sequences run only once."""
        distinct = {_key_of(sequence): sequence for sequence in sequences}
        keys = list(distinct)
        batches = self._batches(list(distinct.values()), limit, rows)
        launched = ((batch, self.run(function, batch, *options, fused=fused)) for batch, fused in batches)
        outputs = {}
        for batch, result in one_behind(launched):
            used = batch["sequence"] >= 0  # Each slot has the number of its sequence, or -1.
            for number, output in zip(batch["sequence"][used], np.asarray(result)[used], strict=True):
                outputs[keys[number]] = scipy.sparse.csr_array(output[None]) if as_sparse else output
        return [outputs[_key_of(sequence)] for sequence in sequences]

    def _at_positions(
        self,
        sequences: Sequence[EncodedSequence],
        positions: Sequence[np.ndarray],
        limit: int,
        rows: int | None,
        function: Callable[[Any, Batch], Array],
        labels: Sequence[np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        """For each sequence, `[its positions, ...]`, for a `function` that gives `[rows, length, ...]`."""

        def launch(batch: Batch, fused: bool) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray], Array]:
            numbers = np.sort(batch["sequence"][batch["sequence"] >= 0])
            shape = batch["tokens"].shape
            row, column = np.divmod(token_positions(batch, [positions[number] for number in numbers]), shape[1])
            # The vocabulary is large, so the last layer and the token head compute only the wanted positions.
            if function in (_token_logits, _log_likelihoods):
                batch["keep"], column = _kept_columns(shape, row, column)
            if labels is not None:
                batch["labels"] = np.full(batch["keep"].shape, -1, np.int32)
                batch["labels"][row, column] = np.concatenate([labels[number] for number in numbers])
            return numbers, (row, column), self.run(function, batch, fused=fused)

        outputs: dict[int, np.ndarray] = {}
        for numbers, places, result in one_behind(starmap(launch, self._batches(sequences, limit, rows))):
            ends = np.cumsum([len(positions[number]) for number in numbers])
            outputs.update(zip(numbers, np.split(np.asarray(result)[places], ends[:-1]), strict=True))
        return [outputs[number] for number in range(len(sequences))]

    def _batches(
        self, sequences: Sequence[EncodedSequence], limit: int, rows: int | None
    ) -> Iterator[tuple[Batch, bool]]:
        """Packed batches, and whether they are large enough for a fused kernel. The longest texts come first.

        A batch has `rows` rows, rounded up to the devices. By default, their number follows from their length.
        """
        require(rows is None or rows >= 1, f"batch_size must be at least 1, got {rows}")
        packer = SequencePacker(sequences)
        pad = self.model.tokenizer.vocabulary.pad
        total_tokens = sum(packer.lengths)
        shortest_row = bucket(total_tokens, limit=SHORTEST_ROW, shortest=SHORTEST_LONE_ROW)
        longest = 0
        while packer.lengths:
            if packer.lengths[-1] != longest:  # The last few of many equal lengths keep the shape of the others.
                longest = packer.lengths[-1]
                length = _row_length(packer.lengths, limit, shortest_row)
            if rows:  # A call with few texts gets fewer rows than the user chose.
                batch_rows = self.rows_for(min(rows, bucket(len(sequences), shortest=1)))
                device_tokens = batch_rows // self.devices * length
            else:
                device_tokens = self._default_device_tokens(total_tokens)
                batch_rows = self.devices * max(device_tokens // length, 1)
            slots = min(length // TOKENS_PER_SLOT, MOST_SLOTS)
            yield packer.pack(length, slots, pad, batch_rows), device_tokens >= FUSED_FROM_TOKENS

    def _default_device_tokens(self, total_tokens: int) -> int:
        """The tokens that a device takes at once. It is a power of four, which leaves few shapes to compile."""
        if jax.default_backend() != "cpu":
            most = ACCELERATOR_TOKENS
        elif total_tokens >= LONG_CALL_TOKENS:
            most = LARGE_CPU_TOKENS
        else:
            most = CPU_TOKENS
        share = max(total_tokens // self.devices, 1)
        whole_log2 = share.bit_length() - 1
        return min(4 ** (whole_log2 // 2), most)


def _row_length(lengths: list[int], limit: int, shortest: int) -> int:
    """For sorted `lengths`. It is a power of two, unless many of the longest are equal, as the copies of a text are."""
    longest = lengths[-1]
    equally_long = len(lengths) - bisect_left(lengths, longest)
    if longest <= shortest or equally_long * longest < CLOSE_FIT_TOKENS:
        return bucket(longest, limit, shortest)
    step = bucket(longest) // CLOSE_FIT_STEPS
    return min(math.ceil(longest / step) * step, limit)


def _key_of(sequence: EncodedSequence) -> tuple[bytes, int]:
    return sequence.ids.tobytes(), sequence.second


def _kept_columns(shape: tuple[int, int], row: np.ndarray, column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns `[rows, kept]` to keep for the tokens at `row` and `column`, and each token's place among them."""
    needed = np.zeros(shape, bool)
    needed[row, column] = True
    most_in_a_row = int(needed.sum(1).max())
    needed_first = np.argsort(~needed, kind="stable")
    keep = needed_first[:, : bucket(most_in_a_row, limit=shape[1], shortest=1)]
    return keep, needed.cumsum(1)[row, column] - 1


def _pooled(module: Any, batch: Batch, pooling: str, classify: bool) -> Array:
    vectors = embedded(module, batch, pooling)
    return module.classifier(vectors) if classify else vectors


def _pooled_and_states(module: Any, batch: Batch, pooling: str) -> tuple[Array, Array]:
    hidden = states(module, batch)
    return through_dense(module, pooled_states(hidden, batch, pooling)), hidden.astype(np.float32)


def _states(module: Any, batch: Batch) -> Array:
    return states(module, batch, keep=batch.get("keep"))


def _tag_logits(module: Any, batch: Batch) -> Array:
    return module.classifier(_states(module, batch))


def _token_logits(module: Any, batch: Batch) -> Array:
    return module.logits(_states(module, batch))


def _log_likelihoods(module: Any, batch: Batch) -> Array:
    return -module.score(_states(module, batch), batch["labels"]).losses
