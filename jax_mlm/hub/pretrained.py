"""A trained model in memory, whether it comes from a run or from Hugging Face's format."""

from dataclasses import dataclass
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


@dataclass(frozen=True)
class Pretrained:
    """`family` is a Hugging Face model type, where one is known; `generator` is ELECTRA's other tower."""

    name: str
    config: ModelConfig
    heads: Heads
    params: Params
    tokenizer: Tokenizer
    max_length: int
    pooling: Pooling | None = None
    family: str | None = None
    generator: "Pretrained | None" = None


def blueprint_of(config: ModelConfig, heads: Heads, execution: Execution = Execution()) -> Blueprint:  # noqa: B008
    make = EncoderDecoder if config.decoder_layers else lambda build: Encoder(build, heads)
    return Blueprint(make, config, execution)
