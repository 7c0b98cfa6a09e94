"""Choosing the parameters that are trained. The others get no gradient and no optimizer state."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from jax_mlm.models import Params
from jax_mlm.optim.lora import ADAPTERS, HEADS
from jax_mlm.utils import require


def trainable_names(params: Params, freeze: Sequence[str], lora: bool) -> list[str]:
    """The names that no pattern in `freeze` matches. With `lora`, only adapters and heads are candidates.

    A pattern is a shell wildcard over dotted names. It also matches everything inside a module that it names.
    """
    names = [name for name in params if not lora or name.endswith(ADAPTERS) or name.partition(".")[0] in HEADS]
    for pattern in freeze:
        frozen = {name for name in params if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        modules = ", ".join(dict.fromkeys(re.sub(r"(\.\d+)\..*", r"\1.*", name) for name in params))
        require(frozen, f"train.freeze: {pattern!r} matches no parameter. This model has {modules}")
        names = [name for name in names if name not in frozen]
    require(names, "train.freeze matches every parameter, so there is nothing to train")
    return names
