"""Choosing the parameters that are trained. The others get no gradient and no optimizer state."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from jax_mlm.models import Params
from jax_mlm.optim.lora import trained_under_lora
from jax_mlm.utils import require


def trainable_names(params: Params, freeze: Sequence[str], lora: bool) -> list[str]:
    """The names that no pattern in `freeze` matches. With `lora`, only adapters and heads are candidates.

    A pattern is a shell wildcard over dotted names. It also matches everything inside a module that it names.
    """
    names = list(params)
    if lora:
        names = [name for name in names if trained_under_lora(name)]
    for pattern in freeze:
        frozen = {name for name in params if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        require(frozen, f"train.freeze: {pattern!r} matches no parameter. This model has {_outline(params)}")
        names = [name for name in names if name not in frozen]
    require(names, "train.freeze matches every parameter, so there is nothing to train")
    return names


def _outline(params: Params) -> str:
    """The parameters' names, with one entry such as "encoder.layers.0.*" for each numbered layer."""
    shortened = [re.sub(r"(\.\d+)\..*", r"\1.*", name) for name in params]
    return ", ".join(dict.fromkeys(shortened))
