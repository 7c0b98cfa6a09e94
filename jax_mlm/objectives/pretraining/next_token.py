"""Next-token prediction with the same layers under a causal mask. It is the baseline for the other objectives."""

import jax.numpy as jnp
from jax import Array

from jax_mlm.losses import IGNORE_INDEX
from jax_mlm.models import Encoder, stack_flops, token_head_flops
from jax_mlm.objectives.base import Arrays, Objective
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import Batch


@register_objective("next_token")
class NextTokenObjective(Objective):
    causal = True

    def prepare(self, keys: Array, batch: Batch, progress: Array | None) -> tuple[Arrays, Arrays]:
        tokens, segments = batch["tokens"], batch["segments"]
        following, its_segment = (jnp.pad(x[:, 1:], ((0, 0), (0, 1))) for x in (tokens, segments))
        # Special tokens are not predicted. A closing token such as [SEP] usually marks a row's end, not a text's.
        special = jnp.isin(following, jnp.array(self.vocabulary.special, jnp.int32))
        scored = (segments > 0) & (its_segment == segments) & ~special
        labels = jnp.where(scored, following, IGNORE_INDEX)
        return {"tokens": tokens, "segments": segments, "text_labels": labels}, {"tokens": scored}

    def losses(self, model: Encoder, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        hidden = model(inputs["tokens"], inputs["segments"], keys=keys if training else None)
        scores = model.score(hidden, inputs["text_labels"])
        return {"tokens": scores.total}, {"accuracy": scores.correct.sum()}

    def flops_per_row(self) -> float:
        return 3 * (stack_flops(self.model, self.length) + token_head_flops(self.model, self.length))
