"""Keys that have an effect only beside other settings. Without those, they are refused and not passed over."""

from collections.abc import Callable, Collection

from jax_mlm.config.checking import as_settings
from jax_mlm.config.schema import RunConfig
from jax_mlm.config.settings import flattened
from jax_mlm.utils import InputError

_BUCKETED = ("relative", "disentangled")
# The keys, what they need in words, and the test for it.
_NEEDS: list[tuple[tuple[str, ...], str, Callable[[RunConfig], object]]] = [
    (
        ("optimizer.beta1", "optimizer.beta2", "optimizer.eps"),
        "optimizer.kind=adamw or muon",
        lambda config: config.optimizer.kind != "adafactor",
    ),
    (
        ("optimizer.decay_share",),
        "optimizer.schedule=wsd or wsd_sqrt",
        lambda config: config.optimizer.schedule in ("wsd", "wsd_sqrt"),
    ),
    (
        ("model.rotary_base", "model.local_rotary_base"),
        "model.positions=rotary",
        lambda config: config.model.encoder or config.model.positions == "rotary",
    ),
    (
        ("model.global_every", "model.local_rotary_base"),
        "model.window",
        lambda config: config.model.encoder or config.model.window,
    ),
    (
        ("model.relative_buckets", "model.relative_max_distance"),
        "model.positions=relative or disentangled",
        lambda config: config.model.encoder or config.model.positions in _BUCKETED,
    ),
    (("model.position_offset",), "learned positions", lambda config: config.model.has_position_table),
    (("model.tied_output",), "model.decoder_layers", lambda config: config.model.decoder_layers),
    (("data.negatives",), "data.negatives_from", lambda config: config.data.negatives_from),
    (
        ("data.label_separator",),
        "objective.kind=classify",
        lambda config: config.example_format and config.example_format.multi_label,
    ),
    (("data.skip_labels",), "a fine-tuning objective", lambda config: config.example_format),
]
CONDITIONAL_KEYS = {key for keys, _, _ in _NEEDS for key in keys}


def refuse_idle_keys(config: RunConfig, written: Collection[str]) -> None:
    """Raises an `InputError` if the user has `written` a value, other than the default, that would change nothing."""
    given, usual = (dict(flattened(as_settings(side))) for side in (config, RunConfig("unused")))
    for keys, needed, holds in _NEEDS:
        for key in keys:
            if key in written and given[key] != usual[key] and not holds(config):
                raise InputError(f"{key} has no effect without {needed}. Set that too, or leave {key} out")
    if config.optimizer.kind == "muon" and (config.train.lora_rank or config.model.encoder):
        reason = "LoRA freezes them" if config.train.lora_rank else "model.encoder replaces them"
        raise InputError(f"optimizer.kind=muon updates the layers' matrices, and {reason}. Set optimizer.kind=adamw")
