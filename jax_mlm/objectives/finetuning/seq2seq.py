"""Text to text, with an encoder-decoder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.intervals import Outcomes, means
from jax_mlm.losses import IGNORE_INDEX
from jax_mlm.models import EncoderDecoder, Pretrained
from jax_mlm.models.flops import TRAINING_PASSES, encoder_decoder_flops
from jax_mlm.objectives.base import Arrays, ObjectiveConfig
from jax_mlm.objectives.finetuning.task import Task
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.examples import EncodedSequence, Example, ExampleFormat, make_sequence
from jax_mlm.text.words import normalised
from jax_mlm.utils import require_at_least


@dataclass(frozen=True)
class Seq2SeqConfig(ObjectiveConfig):
    target_length: int = 64

    def __post_init__(self) -> None:
        require_at_least(self, 2, "target_length")


@register_objective("seq2seq")
class Seq2Seq(Task):
    """Each row holds one example, because the decoder cannot tell packed sources apart."""

    Config = Seq2SeqConfig
    needs_decoder = True
    needs_token = "eos"
    scored_term = "tokens"

    @classmethod
    def example_format(cls, config: Any) -> ExampleFormat:
        return ExampleFormat("seq2seq", range(2, 3), labelled=False)

    @classmethod
    def run_keys(cls) -> set[str]:
        return super().run_keys() - {"data.label"}

    def setup(self) -> None:
        self.vocabulary = replace(self.vocabulary, prefix=(), suffix=(self.vocabulary.eos or 0,))
        self.slots = 1
        self.target_length = self.config.target_length

    def encode(self, examples: Sequence[Example]) -> tuple[list[EncodedSequence], dict[str, np.ndarray]]:
        sequences = []
        target = np.full((len(examples), self.target_length), IGNORE_INDEX, np.int32)
        for row, example in zip(target, examples, strict=True):
            # A truncated target loses its end token. Keeping it would teach the model to stop in mid-sentence.
            ids = np.append(example.texts[1], self.vocabulary.suffix)
            row[: len(ids)] = ids[: len(row)]
            sequence = make_sequence(self.vocabulary, self.length, example.texts[0])
            sequences.append(sequence._replace(truncated=sequence.truncated or len(ids) > len(row)))
        return sequences, {"target": target, "scored": target != IGNORE_INDEX}

    def losses(self, model: EncoderDecoder, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        target = inputs["target"][:, 0]  # `[rows, target length]`, from each row's only slot.
        scored = inputs["scored"][:, 0]
        pad = self.vocabulary.pad
        # The decoder reads the target, shifted right by one position.
        previous = jnp.where(scored, target, pad)[:, :-1]
        previous = jnp.pad(previous, ((0, 0), (1, 0)), constant_values=pad)
        labels = jnp.where(scored, target, IGNORE_INDEX)
        scores = model.score(inputs | {"previous": previous}, labels, keys if training else None)
        return {"tokens": scores.total}, {"accuracy": scores.correct.sum()}

    def flops_per_row(self) -> float:
        return TRAINING_PASSES * encoder_decoder_flops(self.model, self.length, self.target_length)

    @classmethod
    def to_pretrained(cls, config: Seq2SeqConfig, model: Pretrained) -> Pretrained:
        return replace(model, target_length=config.target_length)

    @classmethod
    def can_evaluate(cls, model: Pretrained) -> bool:
        return bool(model.config.decoder_layers)

    @classmethod
    def evaluate(cls, model: Any, examples: Sequence[Example], path: str) -> Outcomes:
        sources, targets = zip(*(example.texts for example in examples), strict=True)
        longest = max(len(encoding) for encoding in model.tokenizer.encode_batch_fast(targets))
        outputs = model.generate(sources, longest + 1)
        matches = [
            normalised(output).split() == normalised(target).split()
            for output, target in zip(outputs, targets, strict=True)
        ]
        return means(["exact_match"], matches)
