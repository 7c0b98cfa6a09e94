"""Which objective a config's `objective.kind` names."""

from collections.abc import Callable

from jax_mlm.batch import Vocabulary
from jax_mlm.errors import require
from jax_mlm.models.config import ModelConfig
from jax_mlm.objectives.base import Objective
from jax_mlm.objectives.classify import ClassifyConfig, classification
from jax_mlm.objectives.electra import ElectraConfig, ElectraObjective
from jax_mlm.objectives.embed import Embed, EmbedConfig
from jax_mlm.objectives.masked import MaskedConfig, MaskedObjective
from jax_mlm.objectives.next_token import NextTokenConfig, NextTokenObjective
from jax_mlm.objectives.rerank import RerankConfig, reranking
from jax_mlm.objectives.seq2seq import Seq2Seq, Seq2SeqConfig
from jax_mlm.objectives.span_corruption import SpanCorruptionConfig, SpanCorruptionObjective
from jax_mlm.objectives.tag import Tag, TagConfig
from jax_mlm.objectives.task import Brief

ObjectiveConfig = (
    MaskedConfig
    | ElectraConfig
    | SpanCorruptionConfig
    | NextTokenConfig
    | ClassifyConfig
    | TagConfig
    | EmbedConfig
    | RerankConfig
    | Seq2SeqConfig
)

PRETRAINING: dict[str, Callable[..., Objective]] = {
    "masked": MaskedObjective,
    "electra": ElectraObjective,
    "span_corruption": SpanCorruptionObjective,
    "next_token": NextTokenObjective,
}
TASKS: dict[str, Callable[..., Objective]] = {
    "classify": classification,
    "tag": Tag,
    "embed": Embed,
    "rerank": reranking,
    "seq2seq": Seq2Seq,
}
_MASK = ("mask", "a mask token ([MASK] or <mask>)")
_EOS = ("eos", "an end-of-sequence token (</s> or [SEP])")
_NEEDS = {"masked": _MASK, "electra": _MASK, "span_corruption": _EOS, "seq2seq": _EOS}


def make_objective(
    config: ObjectiveConfig, model: ModelConfig, vocabulary: Vocabulary, length: int, brief: Brief | None = None
) -> Objective:
    """A task needs a `brief`."""
    kind = config.kind
    if kind in _NEEDS:
        role, description = _NEEDS[kind]
        known = getattr(vocabulary, role) is not None
        require(known, f"objective.kind={kind} needs {description}, and the tokenizer has none")
    if kind in PRETRAINING:
        return PRETRAINING[kind](config, model, vocabulary, length)
    require(kind == "seq2seq" or not model.decoder_layers, f"{kind} needs an encoder; for a T5, use seq2seq")
    return TASKS[kind](config, model, vocabulary, length, brief)
