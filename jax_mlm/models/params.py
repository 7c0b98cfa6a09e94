"""Between Flax modules and the flat dictionaries that everything else handles."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_mlm.models.config import Execution, ModelConfig
from jax_mlm.models.layers import Builder, Normal
from jax_mlm.models.locality import start_locally

# Dotted attribute paths to arrays, such as "encoder.layers.0.mlp.up.kernel".
Params = dict[str, Any]


def renamed(params: Params, **modules: str) -> Params:
    """The parameters of the named top-level modules, each under its new name."""
    parts = [(*name.partition("."), value) for name, value in params.items()]
    return {modules[top] + dot + rest: value for top, dot, rest, value in parts if top in modules}


class Blueprint:
    """A module's structure, split once. It makes parameters, and puts a module around them inside `jit`."""

    def __init__(self, make: Callable[[Builder], nnx.Module], config: ModelConfig, execution: Execution) -> None:
        self.dtype, self._make = execution.dtype, lambda: make(Builder(config, execution))
        self._local = (config.init, config.positions, config.norm_placement) == ("local", "rotary", "pre")
        self._graph, state = nnx.split(nnx.eval_shape(self._make))
        self._tree = jax.tree.structure(state)
        names = [".".join(map(str, path)) for path, _ in nnx.to_flat_state(state)]
        self.shapes: Params = {
            name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
            for name, leaf in zip(names, jax.tree.leaves(state), strict=True)
        }

    @property
    def parameter_count(self) -> int:
        return sum(shape.size for shape in self.shapes.values())

    def init(self, key: jax.Array, given: Params | None = None) -> Params:
        """New parameters, except those `given`. One draw serves all, since each draw is slow to compile."""
        variables = dict(zip(self.shapes, nnx.to_flat_state(nnx.state(self._make())).leaves, strict=True))
        params = {name: variable[...] for name, variable in variables.items()} | (given or {})
        drawn = [
            name for name, variable in variables.items() if isinstance(variable, Normal) and name not in (given or ())
        ]
        bounds = np.cumsum([0, *(params[name].size for name in drawn)])
        noise = jax.lax.optimization_barrier(jax.random.normal(key, (bounds[-1],), np.float32))
        for name, (start, stop) in zip(drawn, pairwise(bounds), strict=True):
            params[name] *= noise[start:stop].reshape(params[name].shape)
        if self._local and drawn:
            start_locally(model := self.bind(params))
            params = dict(zip(self.shapes, jax.tree.leaves(nnx.state(model)), strict=True)) | (given or {})
        return params

    def bind(self, params: Params) -> Any:
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, [params[name] for name in self.shapes]))
