"""Which objective a config's `objective.kind` names."""

from collections.abc import Callable

from jax_mlm.batch import Vocabulary
from jax_mlm.errors import require
from jax_mlm.models.config import ModelConfig
from jax_mlm.objectives.base import Objective
from jax_mlm.objectives.electra import ElectraConfig, ElectraObjective
from jax_mlm.objectives.masked import MaskedConfig, MaskedObjective
from jax_mlm.objectives.next_token import NextTokenConfig, NextTokenObjective
from jax_mlm.objectives.span_corruption import SpanCorruptionConfig, SpanCorruptionObjective

ObjectiveConfig = MaskedConfig | ElectraConfig | SpanCorruptionConfig | NextTokenConfig

_MASK = ("mask", "a mask token ([MASK] or <mask>)")
_EOS = ("eos", "an end-of-sequence token (</s> or [SEP])")
_KINDS: dict[str, tuple[Callable[..., Objective], list[tuple[str, str]]]] = {
    "masked": (MaskedObjective, [_MASK]),
    "electra": (ElectraObjective, [_MASK]),
    "span_corruption": (SpanCorruptionObjective, [_EOS]),
    "next_token": (NextTokenObjective, []),
}


def make_objective(config: ObjectiveConfig, model: ModelConfig, vocabulary: Vocabulary, length: int) -> Objective:
    make, needs = _KINDS[config.kind]
    for role, description in needs:
        require(
            getattr(vocabulary, role) is not None,
            f"objective.kind={config.kind} needs {description}, and the tokenizer has none",
        )
    return make(config, model, vocabulary, length)
