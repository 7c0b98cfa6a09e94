"""Next-token prediction with the same layers under a causal mask. It is the baseline for the other objectives."""

import jax.numpy as jnp
from jax import Array

from jax_mlm.losses import IGNORE_INDEX
from jax_mlm.models import Encoder
from jax_mlm.models.flops import TRAINING_PASSES, stack_flops, token_head_flops
from jax_mlm.objectives.base import Arrays, Objective
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import Batch


@register_objective("next_token")
class NextTokenObjective(Objective):
    causal = True

    def prepare(self, keys: Array, batch: Batch, progress: Array | None) -> tuple[Arrays, Arrays]:
        tokens, segments = batch["tokens"], batch["segments"]
        next_tokens = jnp.pad(tokens[:, 1:], ((0, 0), (0, 1)))
        next_segments = jnp.pad(segments[:, 1:], ((0, 0), (0, 1)))
        # Special tokens are not predicted. A closing token such as [SEP] usually marks a row's end, not a text's.
        special = jnp.isin(next_tokens, jnp.array(self.vocabulary.special, jnp.int32))
        scored = (segments > 0) & (next_segments == segments) & ~special
        labels = jnp.where(scored, next_tokens, IGNORE_INDEX)
        return {"tokens": tokens, "segments": segments, "text_labels": labels}, {"tokens": scored}

    def losses(self, model: Encoder, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        hidden = model(inputs["tokens"], inputs["segments"], keys=keys if training else None)
        scores = model.score(hidden, inputs["text_labels"])
        return {"tokens": scores.total}, {"accuracy": scores.correct.sum()}

    def flops_per_row(self) -> float:
        return TRAINING_PASSES * (stack_flops(self.model, self.length) + token_head_flops(self.model, self.length))
