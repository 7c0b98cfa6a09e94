"""`init_from`: what a new run takes over from a trained model."""

from dataclasses import replace

import numpy as np

from jax_mlm.errors import require
from jax_mlm.hub.pretrained import Pooling, Pretrained
from jax_mlm.models.heads import ClassifierConfig
from jax_mlm.models.params import Params, renamed
from jax_mlm.monitor import Monitor
from jax_mlm.objectives.registry import TASKS
from jax_mlm.runs.config import RunConfig
from jax_mlm.runs.folder import RunFolder
from jax_mlm.runs.loading import read_model
from jax_mlm.runs.parsing import Raw, as_settings, section, validate

# Options that leave every weight its shape and its meaning.
OVERRIDABLE = (
    *("rotary_base", "local_rotary_base", "window", "global_every", "causal", "relative_max_distance"),
    *("dropout", "attention_dropout", "norm_eps", "init"),
)


def read_origin(config: RunConfig, monitor: Monitor) -> Pretrained:
    assert config.init_from
    origin = read_model(config.init_from, config.init_step, monitor)
    if config.init_generator:
        origin = replace(origin, generator=read_model(config.init_generator, None, monitor))
    if generator := origin.generator:
        require(generator.heads.tokens, f"{generator.name} is no generator: it has no token head")
        require(
            generator.tokenizer.backend.get_vocab() == origin.tokenizer.backend.get_vocab(),
            f"{generator.name} and {origin.name} have different vocabularies",
        )
    return origin


def inherited(origin: Pretrained) -> Raw:
    """The `model` and `objective` sections that suit `origin`. A pre-training run hands on its objective."""
    objective: Raw = {"kind": "span_corruption" if origin.config.decoder_layers else "masked"}
    if (folder := RunFolder(origin.name)).is_run and not folder.config.is_task:
        objective = as_settings(folder.config.objective)
    if origin.generator is not None:
        sizes = {
            f"generator_{name}": getattr(origin.generator.config, name)
            for name in ("layers", "width", "heads", "mlp_width")
        }
        objective = (objective if objective["kind"] == "electra" else {"kind": "electra"}) | sizes
        # Towers whose embeddings differ keep both sets only if they are disentangled.
        own, shared = (renamed(tower.params, embeddings="embeddings") for tower in (origin, origin.generator))
        if not all(np.array_equal(own[name], shared.get(name, ())) for name in own):
            objective["disentangled"] = True
    return {"model": as_settings(origin.config), "objective": objective}


def with_pooling(settings: Raw, pooling: Pooling | None) -> Raw:
    """An embedding model that is trained further keeps its pooling and prefixes, unless `settings` name others."""
    objective = section(settings, "objective")
    if pooling is None or objective.get("kind") != "embed":
        return settings
    require(
        not pooling.refusal or "pooling" in objective,
        f"init_from cannot embed here as it is ({pooling.refusal}); objective.pooling trains it to",
    )
    prefixes = {name: getattr(pooling, name) or pooling.prompt for name in ("query_prefix", "document_prefix")}
    return settings | {"objective": {"pooling": pooling.mode} | prefixes | objective}


def resolve(settings: Raw, base: Raw) -> RunConfig:
    """The config in which `settings` are laid over the sections from `inherited`."""
    objective = section(settings, "objective")
    if objective.get("kind", base["objective"]["kind"]) == base["objective"]["kind"]:
        objective = base["objective"] | objective
    causal = {} if objective["kind"] in TASKS else {"causal": objective["kind"] == "next_token"}
    model = base["model"] | causal | section(settings, "model")
    config = validate(settings | {"model": model, "objective": objective})
    free = OVERRIDABLE + ("max_positions",) * (config.model.positions != "learned")
    for name, value in as_settings(config.model).items():
        require(
            name in free or value == base["model"][name],
            f"model.{name}={value} does not fit init_from, which has {base['model'][name]}; "
            f"only {', '.join(free)} can differ",
        )
    for name, value in base["objective"].items():
        wanted = getattr(config.objective, name, value)
        require(
            not name.startswith("generator_") or wanted == value,
            f"objective.{name}={wanted} does not fit init_from, which has {value}",
        )
    require(
        not config.init_generator or config.objective.kind == "electra", "init_generator needs objective.kind=electra"
    )
    return config


def initial_params(
    origin: Pretrained, shapes: Params, monitor: Monitor, head: ClassifierConfig | None = None
) -> Params:
    """The parameters among `shapes` that `origin` supplies. Whole heads, or a generator, may be new."""
    params = dict(origin.params) | ({} if head is None else _classifier_start(origin, head))
    if head is not None and (earlier := origin.heads.classifier) and not _same_outputs(earlier, head):
        params = {name: value for name, value in params.items() if not name.startswith("classifier.output.")}
    if any(name.startswith("generator.") for name in shapes):
        params = {name: value for name, value in params.items() if not name.startswith("token_head.")}
        if origin.generator is not None:
            params |= renamed(origin.generator.params, encoder="generator", token_head="token_head")
            if any(name.startswith("embedding_delta.") for name in shapes):
                own, shared = (renamed(tower.params, embeddings="embeddings") for tower in (origin, origin.generator))
                fit = {name: x.shape for name, x in own.items()} == {name: x.shape for name, x in shared.items()}
                require(fit, "the generator's embeddings must have the shapes of the discriminator's")
                delta = {name: own[name] - shared[name] for name in own}
                params |= shared | renamed(delta, embeddings="embedding_delta")
    for name in shapes.keys() & params.keys():
        require(
            params[name].shape == shapes[name].shape,
            f"{name} has shape {params[name].shape} in init_from, but this run needs {shapes[name].shape}",
        )
    if new := sorted({name.partition(".")[0] for name in shapes.keys() - params.keys()}):
        monitor.note(f"Not in {origin.name}, so trained from the start: {', '.join(new)}.")
    if unused := sorted({name.partition(".")[0] for name in params.keys() - shapes.keys()}):
        monitor.note(f"In {origin.name}, but not part of this run: {', '.join(unused)}.")
    return {name: params[name] for name in shapes if name in params}


def _same_outputs(own: ClassifierConfig, head: ClassifierConfig) -> bool:
    same_labels = own.labels == head.labels or len(own.labels) == len(head.labels) == 1
    return same_labels and own.pooling == head.pooling


def _classifier_start(origin: Pretrained, head: ClassifierConfig) -> Params:
    """As in transformers, a new classifier's hidden layer is BERT's pooler or ModernBERT's token transform."""
    if not head.norm:
        return origin.spare if head.activation else {}
    shared = renamed(origin.params, token_head="classifier") if origin.config.table_width == origin.config.width else {}
    return {name: value for name, value in shared.items() if name != "classifier.bias"}
