"""A trained model in memory, whether it comes from a run or from Hugging Face's format."""

from dataclasses import dataclass, field
from typing import Literal

from jax_mlm.models.config import Execution, ModelConfig
from jax_mlm.models.encoder import Encoder, Heads
from jax_mlm.models.params import Blueprint, Params
from jax_mlm.models.seq2seq import EncoderDecoder
from jax_mlm.tokenizer import Tokenizer


@dataclass(frozen=True)
class Pooling:
    """How a text becomes a vector. `refusal` says why it cannot, for a model whose recipe we lack."""

    mode: Literal["first", "mean", "max"] = "mean"
    normalize: bool = False
    lowercase: bool = False
    prompt: str = ""
    refusal: str | None = None
    query_prefix: str = ""
    document_prefix: str = ""


@dataclass(frozen=True)
class Pretrained:
    """Attributes:
    family: a Hugging Face model type, where one is known.
    generator: ELECTRA's other tower.
    spare: weights that no head uses, but that a new classifier starts from (BERT's pooler).
    texts: how many texts a classifier was trained to read at once, where that is known.
    multi_label: whether a classifier's labels each have a probability of their own.
    target_length: the most tokens that a T5 was trained to write.
    """

    name: str
    config: ModelConfig
    heads: Heads
    params: Params
    tokenizer: Tokenizer
    max_length: int
    pooling: Pooling | None = None
    family: str | None = None
    generator: "Pretrained | None" = None
    spare: Params = field(default_factory=dict)
    texts: int | None = None
    multi_label: bool = False
    target_length: int = 64


def blueprint_of(config: ModelConfig, heads: Heads, execution: Execution = Execution()) -> Blueprint:  # noqa: B008
    make = EncoderDecoder if config.decoder_layers else lambda build: Encoder(build, heads)
    return Blueprint(make, config, execution)
