"""`init_from`: what a new run takes over from a trained model."""

from dataclasses import replace

import numpy as np

from jax_mlm.config.checking import as_settings, validate
from jax_mlm.config.schema import RunConfig
from jax_mlm.config.settings import Settings, section
from jax_mlm.inference.load import read_model
from jax_mlm.models import ModelConfig, Params, Pretrained, without
from jax_mlm.objectives import Objective, default_objective, objective_class
from jax_mlm.optim.lora import ADAPTERS
from jax_mlm.runs import RunDir
from jax_mlm.utils import InputError, Monitor, require

# These options change neither the shape nor the meaning of any weight.
OVERRIDABLE = (
    *("rotary_base", "local_rotary_base", "window", "global_every", "causal", "relative_max_distance"),
    *("dropout", "attention_dropout", "norm_eps", "init"),
)


def read_init_model(config: RunConfig, monitor: Monitor, model: Pretrained | None = None) -> Pretrained | None:
    """What `init_from` names, with the layers of `init_layers`. It is `model`, if the caller has that already."""
    if not config.init_from:
        return None
    model = model or read_model(config.init_from, config.init_step, monitor)
    generator = read_model(config.init_generator, None, monitor) if config.init_generator else model.generator
    model = replace(model, generator=generator)
    return model if config.init_layers is None else _with_layers(model, config.init_layers, monitor)


def _with_layers(model: Pretrained, wanted: tuple[int, ...] | float, monitor: Monitor) -> Pretrained:
    """`model` with only some of its encoder's layers: those that are listed, or an evenly spaced share."""
    config, count = model.config, model.config.layers
    require(not config.encoder, "init_layers needs the built-in encoder")
    layers = list(wanted) if isinstance(wanted, tuple) else _spaced_layers(config, max(round(wanted * count), 1))
    require(layers[-1] < count, f"init_layers: {model.name} has only the layers 0 to {count - 1}")
    monitor.note(f"The model starts from the layers {', '.join(map(str, layers))} of {model.name}, which has {count}.")
    if moved := [layer for place, layer in enumerate(layers) if config.radius(layer) != config.radius(place)]:
        monitor.note(f"A layer's window follows from its place, so that of the layers {moved} changes.")
    params = without(model.params, "encoder.layers")
    for place, layer in enumerate(layers):
        own = {name: x for name, x in model.params.items() if name.startswith(f"encoder.layers.{layer}.")}
        params |= {name.replace(f".{layer}.", f".{place}.", 1): x for name, x in own.items()}
    return replace(model, config=replace(config, layers=len(layers)), params=params)


def _spaced_layers(config: ModelConfig, count: int) -> list[int]:
    """The last layer is always among them, because the heads read its output. Each other place takes the nearest
    layer that has the window of that place."""
    layers = list[int]()
    for place, ideal in enumerate(np.linspace(0, config.layers - 1, count)[:-1]):
        free = range(layers[-1] + 1 if layers else 0, config.layers - (count - 1 - place))
        layers.append(min((config.radius(n) != config.radius(place), abs(n - ideal), n) for n in free)[2])
    return [*layers, config.layers - 1]


def config_from_model(settings: Settings, model: Pretrained) -> RunConfig:
    """The config of a new run that starts from `model`."""
    given = section(settings, "objective")
    cls = objective_class(str(given["kind"])) if "kind" in given else default_objective(model)
    return _merged(settings, as_settings(model.config), cls.inherited_settings(model, given) | {"kind": cls.kind})


def config_from_run(settings: Settings, init_from: str, resumed: RunDir) -> RunConfig:
    """The config of a resumed run. It has stored what it inherited, so `init_from` need not exist any more."""
    stored = resumed.config
    require(init_from == stored.init_from, resumed.mismatch(f"init_from is {stored.init_from} there, not {init_from}"))
    kind = section(settings, "objective").get("kind", stored.objective.kind)
    objective = as_settings(stored.objective) if kind == stored.objective.kind else {"kind": kind}
    return _merged(settings, as_settings(stored.model), objective)


def _merged(settings: Settings, model: Settings, objective: Settings) -> RunConfig:
    """Lays `settings` over the inherited sections, and checks that the weights still fit."""
    cls = objective_class(objective["kind"])
    causal = {} if cls.causal is None else {"causal": cls.causal}
    sections, data = {"model": model | causal | section(settings, "model")}, section(settings, "data")
    if data.get("tokenizer") or data.get("add_tokens"):  # The tokenizer decides the size.
        sections["model"]["vocab_size"] = model["vocab_size"]
    config = validate(settings | sections | {"objective": objective | section(settings, "objective")})
    free = OVERRIDABLE + ("max_positions",) * (not config.model.has_position_table)
    for name, value in as_settings(config.model).items():
        # A custom encoder's own keys may differ. If one changes a shape, `initial_params` refuses it.
        if hasattr(ModelConfig, name) and name not in free and value != model[name]:
            problem = f"model.{name}={value} does not fit init_from, which has {model[name]}"
            advice = ". For a student of your own sizes, set init_layers=null" * (config.init_layers is not None)
            raise InputError(f"{problem}. Only {', '.join(free)} can differ{advice}")
    for name in objective.keys() & cls.size_keys:
        wanted, value = getattr(config.objective, name), objective[name]
        require(wanted == value, f"objective.{name}={wanted} does not fit init_from, which has {value}")
    return config


def initial_params(model: Pretrained, objective: Objective, shapes: Params, monitor: Monitor) -> Params:
    """The parameters among `shapes` that `model` supplies. Whole modules, such as a head, may be new."""
    params = objective.starting_params(model) | objective.teacher_params()
    for name in shapes.keys() & params.keys():
        if (found := params[name].shape) != shapes[name].shape:
            raise InputError(f"{name} has shape {found} in init_from, but this run needs {shapes[name].shape}")
    if new := sorted({name.partition(".")[0] for name in shapes.keys() - params.keys() if not name.endswith(ADAPTERS)}):
        monitor.note(f"These modules are not in {model.name}, so they start at random: {', '.join(new)}.")
    if unused := sorted({name.partition(".")[0] for name in params} - {name.partition(".")[0] for name in shapes}):
        monitor.note(f"These modules of {model.name} are not part of this run: {', '.join(unused)}.")
    return {name: params[name] for name in shapes if name in params}
