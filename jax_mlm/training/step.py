"""The training step and the evaluation step, which serve every objective.

Each device runs its own rows through all microbatches with no communication, so weights are gathered once
a step and gradients are reduced once. Each term's weights are totalled over the global batch first. The sum of the
devices' and microbatches' gradients is then exactly the gradient of the full batch.

A contrastive loss cannot be split by rows. For it, a first pass keeps only each microbatch's vectors, and the loss
gives their gradient. A second pass with the same keys carries that back to the parameters. This is gradient caching
(Gao et al., 2021, arXiv:2101.06983).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_mlm.models import TEACHER, Execution, ModelDef, Params, without
from jax_mlm.objectives import Arrays, Contrastive, Objective, terms_of
from jax_mlm.optim.freezing import trainable_names
from jax_mlm.optim.lora import with_adapters
from jax_mlm.optim.optimizers import OptimizerConfig, TrainState, learning_rate, make_optimizer
from jax_mlm.parallel.devices import compiler_options
from jax_mlm.parallel.sharding import BATCH_SPEC, sharded_axis, state_specs
from jax_mlm.text.batch import AXES, Batch, fold, row_keys, segment_positions
from jax_mlm.utils import InputError, require

REPLICATED = PartitionSpec()
# The streams are folded into the run's seed. Evaluation has a fixed seed, so all runs get the same masks.
INIT_STREAM, ROW_STREAM, EVALUATION_SEED = 0, 1, 0


class TrainStep:
    """An objective, an optimizer and a mesh, as compiled functions.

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
        steps: int,
        freeze: Sequence[str] = (),
        lora_rank: int | None = None,
    ) -> None:
        self.objective, self.mesh, self.steps, self.config = objective, mesh, steps, optimizer
        make = partial(with_adapters, objective.build, lora_rank) if lora_rank else objective.build
        self.execution, self.model_def = execution, ModelDef(objective.with_teacher(make), objective.model, execution)
        shapes = self.model_def.shapes
        self._trainable = trainable_names(without(shapes, TEACHER), freeze, lora=bool(lora_rank))
        self.optimizer = make_optimizer(optimizer, self.model_def.hidden_matrices, execution.dtype, mesh)
        state = TrainState(shapes, jax.eval_shape(self.optimizer.init, self.trainable(shapes)))
        self.shardings = jax.tree.map(partial(NamedSharding, mesh), state_specs(state, mesh))
        self.abstract_state = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), state, self.shardings)
        self._specs = state_specs(shapes, mesh)
        outputs, options = (self.shardings, NamedSharding(mesh, REPLICATED)), compiler_options(mesh.devices.flat[0])
        self.init = jax.jit(self._init, donate_argnums=1, out_shardings=self.shardings)
        self.train = jax.jit(self._train, donate_argnums=0, out_shardings=outputs, compiler_options=options)
        self.evaluate = jax.jit(self._per_device(self._evaluate, 1, REPLICATED), compiler_options=options)

    def trainable(self, params: Params) -> Params:
        return {name: params[name] for name in self._trainable}

    def _init(self, seed: Array, given: Params) -> TrainState:
        """A new state, made in place on the mesh, in which `given` parameters replace random ones."""
        params = self.model_def.init(jax.random.fold_in(jax.random.key(seed), INIT_STREAM), given)
        return TrainState(params, self.optimizer.init(self.trainable(params)))

    def _train(
        self, state: TrainState, batch: Batch, seed: Array, step: Array, active: Array
    ) -> tuple[TrainState, Arrays]:
        """Step `step` (from 0) on the first `active` microbatches; the others must be all padding."""
        grads, totals = self.gradients(state.params, batch, seed, step / max(self.steps - 1, 1), active)
        rate, norm = learning_rate(self.config, step, self.steps), optax.tree.norm(grads)
        before = TrainState(self.trainable(state.params), state.optimizer)
        direction, optimizer = self.optimizer.update(grads, before.optimizer, before.params)
        after = TrainState(optax.tree.add_scale(before.params, -rate, direction), optimizer)
        finite = jnp.isfinite(norm + sum(totals[f"loss/{term}"] for term in terms_of(totals)))
        after = optax.tree.where(finite, after, before)
        state = TrainState(state.params | after.params, after.optimizer)
        if "votes" in batch:
            totals["votes"] = batch["votes"].max((0, 1))
        return state, totals | {"learning_rate": rate, "grad_norm": norm, "finite": finite}

    def gradients(self, params: Params, batch: Batch, seed: Any, progress: Any, active: Any) -> tuple[Params, Arrays]:
        """The gradient of the global batch's loss for the trainable parameters, and the totals."""
        out_specs = self.trainable(self._specs), REPLICATED
        return self._per_device(self._gradients, 3, out_specs)(params, batch, seed, progress, active)

    def _per_device(self, function: Callable[..., Any], extra: int, out_specs: Any) -> Callable[..., Any]:
        in_specs = (self._specs, BATCH_SPEC, *[REPLICATED] * extra)
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def _gradients(
        self, shards: Params, batch: Batch, seed: Array, progress: Array, active: Array
    ) -> tuple[Params, Arrays]:
        prepared, counts = self._prepare(batch, jax.random.fold_in(jax.random.key(seed), ROW_STREAM), progress)
        objective, all_params = self.objective, self._gather(shards)
        params = self.trainable(all_params)

        def weighted(totals: Arrays) -> tuple[Any, Arrays]:
            coefficients = {term: objective.coefficients.get(term, 1.0) for term in terms_of(counts)}
            means = (c * totals[f"loss/{t}"] / jnp.maximum(counts[f"weight/{t}"], 1) for t, c in coefficients.items())
            return sum(means), totals

        if isinstance(objective, Contrastive) and len(batch["index"]) > 1:

            def represent(params: Params, microbatch: tuple) -> Array:
                return objective.represent(self.model_def.bind(all_params | params), *microbatch)

            vectors = jax.lax.map(partial(represent, params), prepared)
            contrast = jax.grad(lambda x: weighted(_totals(*objective.contrast(x, prepared[0]))), has_aux=True)
            vector_grads, totals = contrast(vectors)
            backward = jax.grad(lambda params, part: jnp.vdot(represent(params, part[0]), part[1]))
            grads = _accumulate(partial(backward, params), (prepared, vector_grads), active)
        else:
            gradient = jax.grad(lambda p, part: weighted(self._forward(all_params | p, part, True)), has_aux=True)
            grads, totals = _accumulate(partial(gradient, params), prepared, active)
        return self._scatter(grads), jax.lax.psum(totals, AXES) | counts

    def _evaluate(self, shards: Params, batch: Batch, unigram_losses: Array | None) -> Arrays:
        """The totals without dropout. With `unigram_losses [vocabulary]`, also the loss of that baseline.

        A statistic named "predictions" is not summed, but comes back `[microbatches, rows, ...]`.
        """
        prepared, counts = self._prepare(batch, jax.random.key(EVALUATION_SEED), None)
        params, objective, inputs = self._gather(shards), self.objective, prepared[0]
        if isinstance(objective, Contrastive):
            vectors = jax.lax.map(lambda part: objective.represent(self.model_def.bind(params), part, None), inputs)
            totals = _totals(*objective.contrast(vectors, inputs))
        else:
            each = jax.lax.map(partial(self._forward, params, training=False), prepared)
            if "sum/predictions" in each:
                counts["predictions"] = jax.lax.all_gather(each.pop("sum/predictions"), AXES, axis=1, tiled=True)
            totals = {name: values.sum(0) for name, values in each.items()}
        if unigram_losses is not None and "text_labels" in inputs:
            labels = inputs["text_labels"]
            totals["unigram_loss"] = jnp.where(labels >= 0, unigram_losses[jnp.maximum(labels, 0)], 0).sum()
            totals["unigram_tokens"] = (labels >= 0).sum()
        return jax.lax.psum(totals, AXES) | counts

    def _prepare(self, batch: Batch, key: Array, progress: Array | None) -> tuple[tuple, Arrays]:
        """This device's (inputs, model keys), each `[microbatches, rows, ...]`, and global counts."""
        leading = batch["index"].shape[:2]
        rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
        keys = row_keys(key, rows["index"])
        inputs, weights = self.objective.prepare(fold(keys, 0), rows, progress)
        terms = self._terms = sorted(weights)
        name = type(self.objective).__name__
        require(set(self.objective.coefficients) <= set(terms), f"{name}.coefficients may name only the terms {terms}")
        scored = self.objective.scored_term or (terms[0] if len(terms) == 1 else None)
        require(scored in terms, f"{name}.scored_term must name the term that counts the scored positions: {terms}")
        by_row = all(jnp.shape(x)[:1] == keys.shape for x in jax.tree.leaves(inputs))
        require(by_row, f"each input that {name}.prepare returns must have the shape [rows, ...]")
        counts = {f"weight/{term}": weight.sum(dtype=jnp.float32) for term, weight in weights.items()}
        real = rows["segments"] > 0
        counts |= {"tokens": real.sum(), "rows": real.any(-1).sum()}
        # A document of n tokens has n^2 pairs, which is the sum of the first n odd numbers.
        counts["pairs"] = jnp.where(real, 2 * segment_positions(rows["segments"]) + 1, 0).sum(dtype=jnp.float32)
        prepared = jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), (inputs, fold(keys, 1)))
        return prepared, jax.lax.psum(counts, AXES)

    def _forward(self, params: Params, microbatch: tuple, training: bool) -> Arrays:
        result = self.objective.losses(self.model_def.bind(params), microbatch[0], microbatch[1], training)
        paired = isinstance(result, tuple) and all(isinstance(part, dict) for part in result)
        if not paired or result[0].keys() != set(self._terms) or any(map(jnp.ndim, result[0].values())):
            raise InputError(f"losses must return two dicts: a summed loss for each of {self._terms}, and statistics")
        return _totals(*result)

    def _gather(self, shards: Params) -> Params:
        def gather(name: str) -> Array:
            axis = sharded_axis(self.model_def.shapes[name].shape, self.mesh)
            if axis is None:
                return shards[name]
            # The products read these weights in the compute type, so that type is enough for the journey.
            shard = shards[name].astype(self.execution.dtype) if name in self.model_def.kernels else shards[name]
            return jax.lax.all_gather(shard, "fsdp", axis=axis, tiled=True).astype(shards[name].dtype)

        return {name: gather(name) for name in shards}

    def _scatter(self, grads: Params) -> Params:
        def scatter(grad: Array) -> Array:
            axis = sharded_axis(grad.shape, self.mesh)
            if axis is None:
                return jax.lax.psum(grad, AXES)
            return jax.lax.psum(jax.lax.psum_scatter(grad, "fsdp", scatter_dimension=axis, tiled=True), "data")

        return grads if self.mesh.size == 1 else jax.tree.map(scatter, grads)  # One device needs no sum.


def _totals(losses: Arrays, statistics: Arrays) -> Arrays:
    return {f"sum/{name}": x for name, x in statistics.items()} | {f"loss/{term}": x for term, x in losses.items()}


def _accumulate(function: Callable[[Any], Any], microbatches: Any, active: Any) -> Any:
    """Sums `function` over the first `active` microbatches. `active` is traced, so a batch ramp compiles once."""
    function = jax.jit(function)  # Traced once for both uses below.

    def run(number: Any) -> Any:
        return function(jax.tree.map(lambda x: x[number], microbatches))

    if len(jax.tree.leaves(microbatches)[0]) == 1:
        return run(0)
    zeros = optax.tree.zeros_like(jax.eval_shape(run, 0))
    return jax.lax.fori_loop(0, active, lambda number, total: optax.tree.add(total, run(number)), zeros)
