"""Between Flax modules and the flat dictionaries that everything else handles."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jax_mlm.models.config import Execution, ModelConfig
from jax_mlm.models.layers import Builder

# Dotted attribute paths to arrays, such as "encoder.layers.0.mlp.up.kernel".
Params = dict[str, Any]


def parameters(module: nnx.Module) -> Params:
    return {".".join(map(str, path)): value[...] for path, value in nnx.to_flat_state(nnx.state(module))}


def renamed(params: Params, **modules: str) -> Params:
    """The parameters of the named top-level modules, each under its new name."""
    parts = [(*name.partition("."), value) for name, value in params.items()]
    return {modules[top] + dot + rest: value for top, dot, rest, value in parts if top in modules}


class Blueprint:
    """A module's structure, split once. It makes parameters, and puts a module around them inside `jit`."""

    def __init__(self, make: Callable[[Builder], nnx.Module], config: ModelConfig, execution: Execution) -> None:
        self._make = lambda key: make(Builder(config, execution, nnx.Rngs(params=key)))
        self._graph, state = nnx.split(nnx.eval_shape(lambda: self._make(jax.random.key(0))))
        self._tree = jax.tree.structure(state)
        names = [".".join(map(str, path)) for path, _ in nnx.to_flat_state(state)]
        self.shapes: Params = {
            name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
            for name, leaf in zip(names, jax.tree.leaves(state), strict=True)
        }

    @property
    def parameter_count(self) -> int:
        return sum(shape.size for shape in self.shapes.values())

    def init(self, key: jax.Array) -> Params:
        return parameters(self._make(key))

    def bind(self, params: Params) -> Any:
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, [params[name] for name in self.shapes]))
