"""Masked language modelling in JAX. Names load on first use, so the masking functions stay light."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jax_mlm.errors import InputError, TrainingError, TruncationWarning
    from jax_mlm.losses import IGNORE_INDEX, masked_cross_entropy, replaced_token_loss
    from jax_mlm.masking.gather import gather_masked
    from jax_mlm.masking.replace import replace_tokens
    from jax_mlm.masking.spans import corrupt_spans, span_lengths
    from jax_mlm.masking.tokens import mask_tokens
    from jax_mlm.runs.loading import load
    from jax_mlm.runs.loop import train

_HOMES = {
    "IGNORE_INDEX": "losses",
    "InputError": "errors",
    "TrainingError": "errors",
    "TruncationWarning": "errors",
    "corrupt_spans": "masking.spans",
    "gather_masked": "masking.gather",
    "load": "runs.loading",
    "mask_tokens": "masking.tokens",
    "masked_cross_entropy": "losses",
    "replace_tokens": "masking.replace",
    "replaced_token_loss": "losses",
    "span_lengths": "masking.spans",
    "train": "runs.loop",
}

__all__ = [
    "IGNORE_INDEX",
    "InputError",
    "TrainingError",
    "TruncationWarning",
    "corrupt_spans",
    "gather_masked",
    "load",
    "mask_tokens",
    "masked_cross_entropy",
    "replace_tokens",
    "replaced_token_loss",
    "span_lengths",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jax_mlm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jax_mlm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
