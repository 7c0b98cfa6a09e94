"""Masked language modelling in JAX. Each name is imported on first use, so the masking functions stay light."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "evaluation.compare": ["compare"],
    "evaluation.evaluate": ["evaluate"],
    "inference.load": ["build_encoder", "load"],
    "losses": ["IGNORE_INDEX", "masked_cross_entropy", "replaced_token_loss"],
    "masking.gather": ["gather_masked"],
    "masking.replace": ["replace_tokens"],
    "masking.spans": ["corrupt_spans", "span_lengths"],
    "masking.tokens": ["mask_tokens"],
    "models": ["ModelConfig", "register_encoder"],
    "objectives": ["Objective", "ObjectiveConfig", "register_objective"],
    "preflight.check": ["check"],
    "preflight.plan": ["plan"],
    "reports.report": ["report"],
    "search.index": ["open_index"],
    "search.indexing": ["build_index"],
    "training.prepare": ["prepare"],
    "training.train": ["train"],
    "utils.errors": ["InputError", "TrainingError", "TruncationWarning"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULES)

if TYPE_CHECKING:  # Editors and type checkers cannot follow `__getattr__`.
    from jax_mlm.evaluation.compare import compare
    from jax_mlm.evaluation.evaluate import evaluate
    from jax_mlm.inference.load import build_encoder, load
    from jax_mlm.losses import IGNORE_INDEX, masked_cross_entropy, replaced_token_loss
    from jax_mlm.masking.gather import gather_masked
    from jax_mlm.masking.replace import replace_tokens
    from jax_mlm.masking.spans import corrupt_spans, span_lengths
    from jax_mlm.masking.tokens import mask_tokens
    from jax_mlm.models import ModelConfig, register_encoder
    from jax_mlm.objectives import Objective, ObjectiveConfig, register_objective
    from jax_mlm.preflight.check import check
    from jax_mlm.preflight.plan import plan
    from jax_mlm.reports.report import report
    from jax_mlm.search.index import open_index
    from jax_mlm.search.indexing import build_index
    from jax_mlm.training.prepare import prepare
    from jax_mlm.training.train import train
    from jax_mlm.utils.errors import InputError, TrainingError, TruncationWarning


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jax_mlm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jax_mlm.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
