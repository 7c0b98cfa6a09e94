"""`init_from`: the layers and the weights that a new run takes over from a trained model."""

from dataclasses import replace

import numpy as np

from jax_mlm.config.schema import RunConfig
from jax_mlm.inference.load import read_model
from jax_mlm.models import ModelConfig, Params, Pretrained, without
from jax_mlm.objectives import Objective, Task
from jax_mlm.optim.lora import ADAPTERS
from jax_mlm.utils import InputError, Monitor, require


def read_init_model(config: RunConfig, monitor: Monitor, model: Pretrained | None = None) -> Pretrained | None:
    """What `init_from` names, with the layers of `init_layers`. It is `model`, if the caller has that already."""
    if not config.init_from:
        return None
    if model is None:
        model = read_model(config.init_from, config.init_step, monitor)
    if config.init_generator:
        model = replace(model, generator=read_model(config.init_generator, None, monitor))
    if config.init_layers is not None:
        model = _with_layers(model, config.init_layers, monitor)
    return model


def _with_layers(model: Pretrained, wanted: tuple[int, ...] | float, monitor: Monitor) -> Pretrained:
    """`model` with only some of its encoder's layers: those that are listed, or an evenly spaced share."""
    config = model.config
    require(not config.encoder, "init_layers needs the built-in encoder")
    if isinstance(wanted, tuple):
        layers = list(wanted)
    else:
        layers = spaced_layers(config, count=max(round(wanted * config.layers), 1))
    require(layers[-1] < config.layers, f"init_layers: {model.name} has only the layers 0 to {config.layers - 1}")

    listed = ", ".join(map(str, layers))
    monitor.note(f"The model starts from the layers {listed} of {model.name}, which has {config.layers}.")
    changed = [layer for place, layer in enumerate(layers) if config.radius(layer) != config.radius(place)]
    if changed:
        monitor.note(f"A layer's window follows from its place, so that of the layers {changed} changes.")

    params = without(model.params, "encoder.layers")
    for place, layer in enumerate(layers):
        prefix = f"encoder.layers.{layer}."
        for name, value in model.params.items():
            if name.startswith(prefix):
                params[f"encoder.layers.{place}.{name.removeprefix(prefix)}"] = value
    return replace(model, config=replace(config, layers=len(layers)), params=params)


def spaced_layers(config: ModelConfig, count: int) -> list[int]:
    """`count` layers at about equal distances. The last layer is among them, because the heads read its output."""
    layers: list[int] = []
    ideal_layers = np.linspace(0, config.layers - 1, count)
    for place in range(count - 1):
        lowest = layers[-1] + 1 if layers else 0
        later_places = count - 1 - place
        candidates = range(lowest, config.layers - later_places)
        # A layer keeps what it has learned only if its new place has the same window.
        same_window = [layer for layer in candidates if config.radius(layer) == config.radius(place)]
        choices = np.array(same_window or candidates)
        nearest = np.abs(choices - ideal_layers[place]).argmin()
        layers.append(int(choices[nearest]))
    return [*layers, config.layers - 1]


def initial_params(model: Pretrained, objective: Objective, shapes: Params, monitor: Monitor) -> Params:
    """The parameters among `shapes` that `model` supplies. Whole modules, such as a head, may be new."""
    params = objective.starting_params(model) | objective.teacher_params()
    for name in shapes.keys() & params.keys():
        given, needed = params[name].shape, shapes[name].shape
        if given != needed:
            raise InputError(f"{name} has shape {given} in init_from, but this run needs {needed}")

    missing = [name for name in without_fitted(objective, shapes) if name not in params and not name.endswith(ADAPTERS)]
    if missing:
        new_modules = ", ".join(sorted(_modules(missing)))
        monitor.note(f"These modules are not in {model.name}, so they start at random: {new_modules}.")
    unused_modules = ", ".join(sorted(_modules(list(params)) - _modules(list(shapes))))
    if unused_modules:
        monitor.note(f"These modules of {model.name} are not part of this run: {unused_modules}.")
    return {name: params[name] for name in shapes if name in params}


def without_fitted(objective: Objective, shapes: Params) -> Params:
    """`shapes` without a head that is fitted to the data if the starting model lacks it."""
    return without(shapes, "classifier") if isinstance(objective, Task) and objective.can_fit_head else shapes


def _modules(parameter_names: list[str]) -> set[str]:
    return {name.partition(".")[0] for name in parameter_names}
