"""Text to text, with an encoder-decoder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_mlm.batch import Vocabulary
from jax_mlm.errors import require, require_at_least
from jax_mlm.examples import Example, Piece, framed
from jax_mlm.losses import IGNORE_INDEX
from jax_mlm.models.config import ModelConfig
from jax_mlm.models.flops import seq2seq_flops
from jax_mlm.models.layers import Builder
from jax_mlm.models.seq2seq import EncoderDecoder
from jax_mlm.objectives.base import Arrays
from jax_mlm.objectives.task import Brief, Task
from jax_mlm.scoring import ratio


@dataclass(frozen=True)
class Seq2SeqConfig:
    kind: Literal["seq2seq"] = "seq2seq"
    target_length: int = 64

    def __post_init__(self) -> None:
        require_at_least(self, 2, "target_length")


class Seq2Seq(Task):
    """A row holds one example, as the encoder-decoder needs."""

    scored_term = "tokens"

    def __init__(
        self, config: Seq2SeqConfig, model: ModelConfig, vocabulary: Vocabulary, length: int, brief: Brief
    ) -> None:
        require(model.decoder_layers, "seq2seq needs an encoder-decoder, such as init_from=google-t5/t5-small")
        super().__init__(model, replace(vocabulary, prefix=(), suffix=(vocabulary.eos or 0,)), length)
        self.slots, self.target_length = 1, config.target_length

    def build(self, build: Builder) -> EncoderDecoder:
        return EncoderDecoder(build)

    def pieces(self, examples: Sequence[Example]) -> tuple[list[Piece], dict[str, np.ndarray]]:
        pieces, target = [], np.full((len(examples), self.target_length), IGNORE_INDEX, np.int32)
        for row, example in zip(target, examples, strict=True):
            # A target that is cut off gets no end token, which would teach the model to stop in mid-sentence.
            ids = np.append(example.texts[1], self.vocabulary.suffix)
            row[: len(ids)] = ids[: len(row)]
            piece = framed(self.vocabulary, self.length, example.texts[0])
            pieces.append(piece._replace(cut=piece.cut or len(ids) > len(row)))
        return pieces, {"target": target, "scored": target != IGNORE_INDEX}

    def losses(self, model: EncoderDecoder, inputs: Arrays, keys: jax.Array, training: bool) -> tuple[Arrays, Arrays]:
        dropout_keys, pad = keys if training else None, self.vocabulary.pad
        target, scored = inputs["target"][:, 0], inputs["scored"][:, 0]
        previous = jnp.pad(jnp.where(scored, target, pad)[:, :-1], ((0, 0), (1, 0)), constant_values=pad)
        encoded = model(inputs["tokens"], inputs["segments"], keys=dropout_keys)
        hidden = model.decode(encoded, inputs["segments"], previous, keys=dropout_keys)
        total, _, right = model.projection().score(hidden, jnp.where(scored, target, IGNORE_INDEX))
        return {"tokens": total}, {"right": right.sum()}

    def flops_per_row(self) -> float:
        return 3 * seq2seq_flops(self.model, self.length, self.target_length)

    def summarise(self, totals: dict[str, Any]) -> dict[str, float]:
        return {"accuracy": ratio(totals["right"], totals["weight/tokens"])}
