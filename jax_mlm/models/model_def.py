"""Converts between Flax modules and the flat dictionaries of parameters that the rest of the package uses."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jax_mlm.models.config import Execution, ModelConfig
from jax_mlm.models.custom import CustomStack
from jax_mlm.models.layers import Builder, Layer, Linear
from jax_mlm.models.local_init import start_locally
from jax_mlm.utils import InputError

# Dotted attribute paths to arrays, such as "encoder.layers.0.mlp.up.kernel".
Params = dict[str, Any]
_ONLY_PARAMS = "A model can hold no other state: compute constants in __call__, and draw dropout from its keys"


def renamed(params: Params, **modules: str) -> Params:
    """The parameters of the named top-level modules, each under its new name."""
    result = {}
    for name, value in params.items():
        module, dot, rest = name.partition(".")
        if module in modules:
            result[modules[module] + dot + rest] = value
    return result


def without(params: Params, *modules: str) -> Params:
    """The parameters outside the named modules."""
    prefixes = tuple(f"{module}." for module in modules)
    return {name: value for name, value in params.items() if not name.startswith(prefixes)}


class _Uninitialized(nnx.Param):
    """A weight that holds its standard deviation until `ModelDef.init` draws it."""


class _LazyBuilder(Builder):
    """Leaves the random values to `ModelDef.init`. One draw for all weights compiles much faster than one for each."""

    def normal(self, shape: tuple[int, ...], std: float) -> nnx.Param:
        return _Uninitialized(jnp.full(shape, std, jnp.float32))


class ModelDef:
    """The structure of a module without its values. It makes parameters, and binds them to a module inside `jit`.

    Attributes:
        shapes: the shape and type of each parameter.
        hidden_matrices: the names of the matrices inside the layers, as opposed to embeddings and heads.
        kernels: the names of the matrices of our own linear layers, which are used only in `Execution.dtype`.
    """

    def __init__(self, make: Callable[[Builder], nnx.Module], config: ModelConfig, execution: Execution) -> None:
        # For any other model, `init=local` is the same as `init=fan_in`.
        self._local_init = (
            config.init == "local"
            and config.positions == "rotary"
            and config.norm_placement == "pre"
            and config.encoder is None
        )
        self._make = lambda key: make(_LazyBuilder(config, execution, nnx.Rngs(key)))
        module = nnx.eval_shape(lambda: self._make(0))
        self._graph, state = nnx.split(module)
        self._tree = jax.tree.structure(state)
        self.shapes = _parameter_shapes(state)
        _refuse_plain_arrays(module)

        layers = tuple(_prefixes(module, (Layer, CustomStack)))
        matrices = [name for name, shape in self.shapes.items() if name.endswith(".kernel") and shape.ndim == 2]
        self.hidden_matrices = {name for name in matrices if name.startswith(layers)}
        self.kernels = {f"{prefix}kernel" for prefix in _prefixes(module, (Linear,))}

    def init(self, key: Array, given: Params | None = None) -> Params:
        """Random parameters, except for those that are `given`."""
        given = given or {}
        state = nnx.state(self._make(jax.random.fold_in(key, 1)))
        variables = dict(zip(self.shapes, nnx.to_flat_state(state).leaves, strict=True))
        params = {name: variable[...] for name, variable in variables.items()} | given

        # Each of these holds its standard deviation, which multiplies its own part of one long random vector.
        drawn = [name for name in variables if isinstance(variables[name], _Uninitialized) and name not in given]
        bounds = np.cumsum([0, *(params[name].size for name in drawn)])
        noise = jax.lax.optimization_barrier(jax.random.normal(key, (bounds[-1],), np.float32))
        for name, (start, stop) in zip(drawn, pairwise(bounds), strict=True):
            params[name] *= noise[start:stop].reshape(params[name].shape)

        if drawn and self._local_init:
            model = self.bind(params)
            start_locally(model)
            params = dict(zip(self.shapes, jax.tree.leaves(nnx.state(model)), strict=True)) | given
        return params

    def bind(self, params: Params) -> Any:
        """The module with these parameters."""
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, [params[name] for name in self.shapes]))


def _dotted(path: Iterable[Any]) -> str:
    return ".".join(str(part) for part in path)


def _prefixes(module: nnx.Module, classes: tuple[type, ...]) -> list[str]:
    """How the parameters' names begin in each part of `module` that has one of these classes."""
    return [f"{_dotted(path)}." for path, part in nnx.iter_modules(module) if isinstance(part, classes)]


def _parameter_shapes(state: nnx.State) -> Params:
    shapes = {}
    for (path, variable), leaf in zip(nnx.to_flat_state(state), jax.tree.leaves(state), strict=True):
        name = _dotted(path)
        if not isinstance(variable, nnx.Param) or leaf.dtype != jnp.float32:
            raise InputError(f"{name} is not a float32 nnx.Param. {_ONLY_PARAMS}")
        shapes[name] = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    return shapes


def _refuse_plain_arrays(module: nnx.Module) -> None:
    """An array that is an attribute, but not a part of the state, stays behind as a tracer after `eval_shape`."""
    for _, part in nnx.iter_modules(module):
        for name, value in vars(part).items():
            if isinstance(value, jax.core.Tracer):
                raise InputError(f"{type(part).__name__}.{name} is not a float32 nnx.Param. {_ONLY_PARAMS}")


def parameter_count(params: Params) -> int:
    return sum(value.size for value in params.values())
