"""The `train` section of a config: how long a run is, which rows each step takes, and what is trained."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

from jax_mlm.utils.errors import require, require_at_least

LENGTH_KEYS = ("steps", "tokens", "epochs")


@dataclass(frozen=True)
class TrainConfig:
    steps: int | None = None
    tokens: int | None = None
    epochs: float | None = None
    batch_size: int = 16
    microbatches: int = 1
    device_tokens: int | None = None
    ramp_steps: int = 0
    unigram_start: bool = False
    log_every: int = 50
    profile_steps: tuple[int, int] | None = None
    freeze: tuple[str, ...] = ()
    lora_rank: int | None = None

    def __post_init__(self) -> None:
        given = [name for name in LENGTH_KEYS if getattr(self, name) is not None]
        require(len(given) == 1, f"give exactly one of steps, tokens and epochs, not {given or 'none'}")
        require(0 < getattr(self, given[0]) < math.inf, f"{given[0]} must be above 0")
        require_at_least(self, 1, "batch_size", "microbatches", "device_tokens", "log_every", "lora_rank")
        require(self.microbatches == 1 or not self.device_tokens, "give microbatches or device_tokens, not both")
        require_at_least(self, 0, "ramp_steps")
        require(
            not self.ramp_steps or self.microbatches > 1 or self.device_tokens,
            "ramp_steps adds microbatches one by one, so it needs several",
        )
        first, last = self.profile_steps or (1, 1)
        require(1 <= first <= last, "profile_steps must be [first, last], counted from 1")

    def on(self, devices: int, length: int) -> "TrainConfig":
        """A copy in which `device_tokens` has become a number of microbatches. A microbatch has at least one row."""
        if self.device_tokens is None:
            return self
        rows = max(self.batch_size // devices, 1)
        at_once = max(n for n in range(1, rows + 1) if rows % n == 0 and (n == 1 or n * length <= self.device_tokens))
        ramp_steps = self.ramp_steps if at_once < rows else 0
        return replace(self, microbatches=rows // at_once, device_tokens=None, ramp_steps=ramp_steps)

    def active(self, step: int) -> int:
        """How many microbatches `step` (from 0) has: one at first, and all of them from `ramp_steps` on."""
        return self.microbatches if step >= self.ramp_steps else 1 + step * (self.microbatches - 1) // self.ramp_steps

    def rows_before(self, step: int) -> int:
        """How many rows the steps before `step` take in all."""
        joined = (-(-n * self.ramp_steps // max(self.microbatches - 1, 1)) for n in range(self.microbatches))
        return sum(max(step - start, 0) for start in joined) * (self.batch_size // self.microbatches)

    def total_steps(self, row_length: int, rows_per_epoch: int) -> int:
        """Epochs are rounded up, so that every row is seen. Tokens are rounded down, so that a budget is kept."""
        if self.steps is not None:
            return self.steps
        if self.tokens is not None:
            return max(1, bisect_left(range(1 << 40), self.tokens // row_length + 1, key=self.rows_before) - 1)
        return bisect_left(range(1 << 40), (self.epochs or 0) * rows_per_epoch, key=self.rows_before)
