"""Optimizers and learning-rate schedules.

AdamW is from Loshchilov and Hutter, 2019 (arXiv:1711.05101), Adafactor from Shazeer and Stern, 2018
(arXiv:1804.04235), and the warmup-stable-decay schedule from Hu et al., 2024 (arXiv:2404.06395).
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from jax_mlm.models import Params
from jax_mlm.optim.muon import muon
from jax_mlm.utils import require, require_at_least, require_share

BASE_WIDTH = 768  # The width at which `base_rate` is the learning rate.
TABLE = "embeddings.tokens"
LORA_FACTOR = 5  # A step on two small factors changes their product little, so LoRA needs a higher rate.


class TrainState(NamedTuple):
    params: Params
    optimizer: Any  # It has state only for the parameters that are trained.


@dataclass(frozen=True)
class OptimizerConfig:
    kind: Literal["adamw", "muon", "adafactor"] = "adamw"
    learning_rate: float = 1e-3
    base_rate: float | None = None
    embedding_factor: float = 1.0
    query_key_factor: float = 1.0
    schedule: Literal["linear", "cosine", "wsd", "wsd_sqrt", "rsqrt"] = "wsd"
    warmup_share: float = 0.05
    warmup_steps: int | None = None
    decay_share: float = 0.2
    beta1: float = 0.9
    beta2: float = 0.98
    eps: float = 1e-6
    weight_decay: float = 0.01
    clip_norm: float | None = 1.0

    def __post_init__(self) -> None:
        require_at_least(self, 0, "learning_rate", "base_rate", "warmup_steps", "weight_decay")
        require_at_least(self, 0, "embedding_factor", "query_key_factor")
        require_share(self, "warmup_share", "decay_share")
        require(0 <= self.beta1 < 1 and 0 <= self.beta2 < 1, "beta1 and beta2 must be at least 0 and below 1")
        require(self.eps > 0, "eps must be above 0")
        require(self.clip_norm is None or self.clip_norm > 0, "clip_norm must be above 0, or null for none")

    def for_width(self, width: int, lora: bool = False) -> "OptimizerConfig":
        """A copy in which `base_rate` has become a learning rate. Adam's best rate scales as 1 / width."""
        if self.base_rate is None:
            return self
        base_width = BASE_WIDTH * LORA_FACTOR if lora else BASE_WIDTH
        return replace(self, learning_rate=self.base_rate * base_width / width, base_rate=None)


class Scheduled(NamedTuple):
    """What changes over a run. The compiled step takes it as an argument, so it serves any length and any rate."""

    learning_rate: float
    progress: float  # It is 0 at the first step, and 1 at the last.


def scheduled(config: OptimizerConfig, step: int, steps: int) -> Scheduled:
    return Scheduled(float(learning_rate(config, step, steps)), step / max(steps - 1, 1))


def learning_rate(config: OptimizerConfig, step: Any, steps: int) -> Any:
    """The rate for `step` (from 0) of `steps`. It is above 0 at the first step and at the last."""
    warmup = round(config.warmup_share * steps) if config.warmup_steps is None else config.warmup_steps
    if config.schedule == "rsqrt":  # Its warm-up is flat, as in Raffel et al., 2020.
        flat_steps = max(warmup, 1)
        return config.learning_rate * np.sqrt(flat_steps / np.maximum(step + 1, flat_steps))

    decay_steps = round(config.decay_share * steps) if config.schedule in ("wsd", "wsd_sqrt") else steps - warmup
    falling = np.clip((steps - step) / max(decay_steps, 1), 0, 1)
    if config.schedule == "cosine":
        falling = (1 - np.cos(np.pi * falling)) / 2
    elif config.schedule == "wsd_sqrt":  # The decay of Hägele et al., 2024 (arXiv:2405.18392).
        falling = 1 - np.sqrt(1 - falling)
    rising = (step + 1) / max(warmup, 1)
    return config.learning_rate * np.minimum(rising, falling)


def make_optimizer(
    config: OptimizerConfig, hidden: Collection[str], dtype: Any, mesh: Mesh | None = None
) -> optax.GradientTransformation:
    """An optimizer without its learning rate, which the step applies. Muon updates the `hidden` matrices in `dtype`."""
    chain = []
    if config.clip_norm is not None:
        chain.append(optax.clip_by_global_norm(config.clip_norm))

    adam = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
    if config.kind == "adafactor":
        chain += [optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0), optax.scale_by_param_block_rms()]
    elif config.kind == "muon":
        chain.append(muon(hidden, adam, dtype, mesh))
    else:
        chain.append(adam)

    if config.query_key_factor != 1:
        # A head that attends to one token gives them almost no gradient, and a normalised update turns that into noise
        # of the full size, which can wreck the head. Their weight decay stays whole, and so bounds the scores.
        chain.append(optax.masked(optax.scale(config.query_key_factor), mask=_is_query_or_key))
    chain.append(optax.add_decayed_weights(config.weight_decay, mask=_is_matrix))
    if config.embedding_factor != 1:
        chain.append(optax.masked(optax.scale(config.embedding_factor), mask=_is_token_table))
    return optax.chain(*chain)


def _is_matrix(params: Any) -> Any:
    return jax.tree.map(lambda weight: weight.ndim > 1, params)


def _is_query_or_key(params: Any) -> Any:
    return {name: ".query." in name or ".key." in name for name in params}


def _is_token_table(params: Any) -> Any:
    return {name: name == TABLE for name in params}
