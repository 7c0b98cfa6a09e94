"""The training step and the evaluation step, which serve every objective.

A training step has three parts:

    objective.prepare   corrupts each row with its own key, and gives the weights of each loss term
    objective.losses    runs the model, and sums each term
    the optimizer       takes the gradient of the terms' weighted means

Each device runs its own rows through all microbatches with no communication, so weights are gathered once
a step and gradients are reduced once. Each term's weights are totalled over the global batch first. The sum of the
devices' and microbatches' gradients is then exactly the gradient of the full batch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_mlm.models import TEACHER, Execution, ModelDef, Params, without
from jax_mlm.objectives import Arrays, Contrastive, Objective, Task, terms_of
from jax_mlm.optim.freezing import trainable_names
from jax_mlm.optim.lora import with_adapters
from jax_mlm.optim.optimizers import OptimizerConfig, Scheduled, TrainState, make_optimizer
from jax_mlm.parallel.devices import compiler_options
from jax_mlm.parallel.sharding import BATCH_SPEC, sharded_axis, state_specs
from jax_mlm.text.batch import AXES, Batch, fold, row_keys, segment_positions
from jax_mlm.utils import require

REPLICATED = PartitionSpec()
# These numbers are folded into a key, to give each use its own random numbers.
INIT_STREAM, ROW_STREAM = 0, 1  # Into the key of the run's seed.
CORRUPTION_STREAM, MODEL_STREAM = 0, 1  # Into each row's key.
EVALUATION_SEED = 0  # It is fixed, so all runs are scored on the same masks.


class Prepared(NamedTuple):
    """One device's corrupted rows. Each array is `[microbatches, rows, ...]`, or `[rows, ...]` in one microbatch."""

    inputs: Arrays
    keys: Array  # For dropout and sampling in the model.


class TrainStep:
    """An objective, an optimizer and a mesh, as compiled pure functions: chiefly `init`, `train` and `evaluate`.

    Batches are `[microbatches, rows, ...]`. A step returns sums over the global batch: the objective's `Totals`, and
    the counts "rows", "tokens" and "pairs" of tokens that share a document. If a batch has "votes", the step also
    returns their maximum over the rows. That is how the hosts agree to save or to stop at the same step.
    """

    def __init__(
        self,
        objective: Objective,
        execution: Execution,
        optimizer: OptimizerConfig,
        mesh: Mesh,
        freeze: Sequence[str] = (),
        lora_rank: int | None = None,
    ) -> None:
        self.objective = objective
        self.execution = execution
        self.mesh = mesh

        build = partial(with_adapters, objective.build, lora_rank) if lora_rank else objective.build
        self.model_def = ModelDef(objective.with_teacher(build), objective.model, execution)
        shapes = self.model_def.shapes
        self.trainable_names = trainable_names(without(shapes, TEACHER), freeze, lora=bool(lora_rank))
        self.optimizer = make_optimizer(optimizer, self.model_def.hidden_matrices, execution.dtype, mesh)

        state = TrainState(shapes, jax.eval_shape(self.optimizer.init, self.trainable(shapes)))
        self.shardings = jax.tree.map(partial(NamedSharding, mesh), state_specs(state, mesh))
        self.abstract_state = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), state, self.shardings)
        self._param_specs = state_specs(shapes, mesh)

        options = compiler_options(mesh.devices.flat[0])
        outputs = (self.shardings, NamedSharding(mesh, REPLICATED))
        evaluate = self._per_device(self._evaluate, replicated=1, out_specs=REPLICATED)
        self.init = jax.jit(self._init, donate_argnums=1, out_shardings=self.shardings)
        self.train = jax.jit(self._train, donate_argnums=0, out_shardings=outputs, compiler_options=options)
        self.evaluate = jax.jit(evaluate, compiler_options=options)
        head_inputs = self._per_device(self._head_inputs, replicated=0, out_specs=REPLICATED)
        self.head_inputs = jax.jit(head_inputs, compiler_options=options)

    def trainable(self, params: Params) -> Params:
        return {name: params[name] for name in self.trainable_names}

    def _init(self, seed: Array, given: Params) -> TrainState:
        """A new state, made in place on the mesh, in which `given` parameters replace random ones."""
        params = self.model_def.init(jax.random.fold_in(jax.random.key(seed), INIT_STREAM), given)
        return TrainState(params, self.optimizer.init(self.trainable(params)))

    def _train(
        self, state: TrainState, batch: Batch, seed: Array, now: Scheduled, active: Array
    ) -> tuple[TrainState, Arrays]:
        """One step on the first `active` microbatches; the others must be all padding."""
        grads, totals = self.gradients(state.params, batch, seed, now.progress, active)
        norm = optax.tree.norm(grads)

        before = TrainState(self.trainable(state.params), state.optimizer)
        direction, optimizer_state = self.optimizer.update(grads, before.optimizer, before.params)
        after = TrainState(optax.tree.add_scale(before.params, -now.learning_rate, direction), optimizer_state)
        finite = jnp.isfinite(norm + sum(totals[f"loss/{term}"] for term in terms_of(totals)))
        after = optax.tree.where(finite, after, before)  # A step that is not finite changes nothing.

        if "votes" in batch:
            totals["votes"] = batch["votes"].max((0, 1))
        totals |= {"learning_rate": jnp.asarray(now.learning_rate), "grad_norm": norm, "finite": finite}
        return TrainState(state.params | after.params, after.optimizer), totals

    def gradients(self, params: Params, batch: Batch, seed: Any, progress: Any, active: Any) -> tuple[Params, Arrays]:
        """The gradient of the global batch's loss for the trainable parameters, and the totals."""
        out_specs = (self.trainable(self._param_specs), REPLICATED)
        on_each_device = self._per_device(self._gradients, replicated=3, out_specs=out_specs)
        return on_each_device(params, batch, seed, progress, active)

    def _per_device(self, function: Callable[..., Any], replicated: int, out_specs: Any) -> Callable[..., Any]:
        """Runs `function(shards, batch, ...)` on each device. Its last `replicated` arguments are the same on all."""
        in_specs = (self._param_specs, BATCH_SPEC) + (REPLICATED,) * replicated
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def _gradients(
        self, shards: Params, batch: Batch, seed: Array, progress: Array, active: Array
    ) -> tuple[Params, Arrays]:
        key = jax.random.fold_in(jax.random.key(seed), ROW_STREAM)
        prepared, counts = self._prepare(batch, key, progress)
        params = self._gather(shards)

        def loss_of(trainable: Params, microbatch: Prepared) -> tuple[Array, Arrays]:
            totals = self._forward(params | trainable, microbatch, counts, training=True)
            return self._weighted_loss(totals, counts), totals

        if isinstance(self.objective, Contrastive) and len(prepared.keys) > 1:
            grads, totals = self._cached_gradients(self.objective, params, prepared, counts, active)
        else:
            gradient = partial(jax.grad(loss_of, has_aux=True), self.trainable(params))
            grads, totals = _accumulate(gradient, prepared, active)
        return self._scatter(grads), jax.lax.psum(totals, AXES) | counts

    def _cached_gradients(
        self, objective: Contrastive, params: Params, prepared: Prepared, counts: Arrays, active: Array
    ) -> tuple[Params, Arrays]:
        """Gradient caching (Gao et al., 2021, arXiv:2101.06983), for a loss that cannot be split by rows.

        A first pass keeps only each microbatch's vectors, and the loss gives their gradient. A second pass, with the
        same keys, carries that back to the parameters.
        """

        def represent(trainable: Params, microbatch: Prepared) -> Array:
            return objective.represent(self.model_def.bind(params | trainable), microbatch.inputs, microbatch.keys)

        def loss_of(vectors: Array) -> tuple[Array, Arrays]:
            totals = _as_totals(*objective.contrast(vectors, prepared.inputs))
            return self._weighted_loss(totals, counts), totals

        def surrogate(trainable: Params, part: tuple[Prepared, Array]) -> Array:
            """By the chain rule, its gradient is this microbatch's share of the gradient of the loss."""
            microbatch, vector_grads = part
            return jnp.vdot(represent(trainable, microbatch), vector_grads)

        trainable = self.trainable(params)
        vectors = jax.lax.map(partial(represent, trainable), prepared)
        vector_grads, totals = jax.grad(loss_of, has_aux=True)(vectors)
        return _accumulate(partial(jax.grad(surrogate), trainable), (prepared, vector_grads), active), totals

    def _weighted_loss(self, totals: Arrays, counts: Arrays) -> Any:
        """The part of the global batch's loss that comes from the rows in `totals`."""
        coefficients = self.objective.coefficients
        return sum(
            coefficients.get(term, 1.0) * totals[f"loss/{term}"] / jnp.maximum(counts[f"weight/{term}"], 1)
            for term in terms_of(counts)
        )

    def _evaluate(self, shards: Params, batch: Batch, unigram_losses: Array | None) -> Arrays:
        """The totals without dropout. With `unigram_losses [vocabulary]`, also the loss of that baseline.

        A statistic named "predictions" is not summed, but comes back `[microbatches, rows, ...]`.
        """
        prepared, counts = self._prepare(batch, jax.random.key(EVALUATION_SEED), None)
        params = self._gather(shards)
        objective = self.objective
        unsummed = {}
        if isinstance(objective, Contrastive):
            vectors = jax.lax.map(lambda x: objective.represent(self.model_def.bind(params), x, None), prepared.inputs)
            totals = _as_totals(*objective.contrast(vectors, prepared.inputs))
        else:
            by_microbatch = jax.lax.map(partial(self._forward, params, counts=counts, training=False), prepared)
            if "sum/predictions" in by_microbatch:
                predictions = by_microbatch.pop("sum/predictions")
                unsummed["predictions"] = jax.lax.all_gather(predictions, AXES, axis=1, tiled=True)
            totals = {name: values.sum(0) for name, values in by_microbatch.items()}
        if unigram_losses is not None and "text_labels" in prepared.inputs:
            labels = prepared.inputs["text_labels"]
            totals["unigram_loss"] = jnp.where(labels >= 0, unigram_losses[jnp.maximum(labels, 0)], 0).sum()
            totals["unigram_tokens"] = (labels >= 0).sum()
        return jax.lax.psum(totals, AXES) | counts | unsummed

    def _head_inputs(self, shards: Params, batch: Batch) -> Array:
        """What a task's classifier reads in a batch of one microbatch, `[rows, slots or length, width]`."""
        assert isinstance(self.objective, Task)
        rows = jax.tree.map(lambda x: x[0], batch)
        vectors = self.objective.head_inputs(self.model_def.bind(self._gather(shards)), rows)
        return jax.lax.all_gather(vectors, AXES, tiled=True)

    def _prepare(self, batch: Batch, key: Array, progress: Array | None) -> tuple[Prepared, Arrays]:
        """Corrupts this device's rows. The counts, among them each term's weight, are those of the global batch."""
        rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
        keys = row_keys(key, rows["index"])
        inputs, weights = self.objective.prepare(fold(keys, CORRUPTION_STREAM), rows, progress)
        _check_prepared(self.objective, inputs, sorted(weights), len(keys))

        counts = {f"weight/{term}": weight.sum(dtype=jnp.float32) for term, weight in weights.items()}
        is_real = rows["segments"] > 0
        counts["tokens"] = is_real.sum()
        counts["rows"] = is_real.any(-1).sum()
        # A document of n tokens has n^2 pairs, which is the sum of the first n odd numbers.
        counts["pairs"] = jnp.where(is_real, 2 * segment_positions(rows["segments"]) + 1, 0).sum(dtype=jnp.float32)

        leading_shape = batch["index"].shape[:2]
        prepared = Prepared(inputs, fold(keys, MODEL_STREAM))
        return jax.tree.map(lambda x: x.reshape(*leading_shape, *x.shape[1:]), prepared), jax.lax.psum(counts, AXES)

    def _forward(self, params: Params, microbatch: Prepared, counts: Arrays, training: bool) -> Arrays:
        result = self.objective.losses(self.model_def.bind(params), microbatch.inputs, microbatch.keys, training)
        _check_losses(result, terms_of(counts))
        return _as_totals(*result)

    def _gather(self, shards: Params) -> Params:
        """The whole parameters, from the shards that `mesh.fsdp` has split them into."""

        def gather(name: str) -> Array:
            shard = shards[name]
            axis = sharded_axis(self.model_def.shapes[name].shape, self.mesh)
            if axis is None:
                return shard
            # The products read the layers' weights in the compute type, so they are sent in that type.
            sent = shard.astype(self.execution.dtype) if name in self.model_def.kernels else shard
            return jax.lax.all_gather(sent, "fsdp", axis=axis, tiled=True).astype(shard.dtype)

        return {name: gather(name) for name in shards}

    def _scatter(self, grads: Params) -> Params:
        """Sums the devices' gradients, and leaves each device with its shards of the sum."""

        def scatter(grad: Array) -> Array:
            axis = sharded_axis(grad.shape, self.mesh)
            if axis is None:
                return jax.lax.psum(grad, AXES)
            return jax.lax.psum(jax.lax.psum_scatter(grad, "fsdp", scatter_dimension=axis, tiled=True), "data")

        return grads if self.mesh.size == 1 else jax.tree.map(scatter, grads)


def _as_totals(losses: Arrays, statistics: Arrays) -> Arrays:
    return {f"sum/{name}": x for name, x in statistics.items()} | {f"loss/{term}": x for term, x in losses.items()}


def _accumulate(function: Callable[[Any], Any], microbatches: Any, active: Any) -> Any:
    """Sums `function` over the first `active` microbatches. `active` is traced, so a batch ramp compiles once."""
    function = jax.jit(function)  # It is traced once for both uses below.

    def run(number: Any) -> Any:
        return function(jax.tree.map(lambda x: x[number], microbatches))

    if len(jax.tree.leaves(microbatches)[0]) == 1:
        return run(0)
    zeros = optax.tree.zeros_like(jax.eval_shape(run, 0))
    return jax.lax.fori_loop(0, active, lambda number, total: optax.tree.add(total, run(number)), zeros)


# These two checks explain the mistakes that are easy to make in an objective of one's own.


def _check_prepared(objective: Objective, inputs: Arrays, terms: list[str], rows: int) -> None:
    name = type(objective).__name__
    require(set(objective.coefficients) <= set(terms), f"{name}.coefficients may name only the terms {terms}")
    has_scored_term = objective.scored_term in terms if objective.scored_term else len(terms) == 1
    require(has_scored_term, f"{name}.scored_term must name the term that counts the scored positions: {terms}")
    is_by_row = all(jnp.shape(x)[:1] == (rows,) for x in jax.tree.leaves(inputs))
    require(is_by_row, f"each input that {name}.prepare returns must have the shape [rows, ...]")


def _check_losses(result: Any, terms: list[str]) -> None:
    message = f"losses must return two dicts: a summed loss for each of {terms}, and statistics"
    require(isinstance(result, tuple) and all(isinstance(part, dict) for part in result), message)
    losses = result[0]
    require(losses.keys() == set(terms) and all(jnp.ndim(loss) == 0 for loss in losses.values()), message)
