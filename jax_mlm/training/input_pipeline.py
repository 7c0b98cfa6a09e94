"""What the trainer needs from its data. Pre-training has a `DocumentPipeline`, and fine-tuning an `ExamplePipeline`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from jax_mlm.parallel.sharding import BatchPlacement
from jax_mlm.runs import Progress
from jax_mlm.text.batch import Batch
from jax_mlm.training.held_out import HeldOutSet


class InputPipeline(ABC):
    """Gives the batch of each step, and the held-out set."""

    placement: BatchPlacement
    steps: int  # `put_on_devices` sets it, because a budget in minutes needs batches to time.
    held_out: HeldOutSet | None = None
    held_out_by_source: Mapping[str, HeldOutSet] = {}
    unigram_losses: np.ndarray | None = None  # `[vocabulary]`: each token's loss under the training frequencies.
    token_vectors: np.ndarray | None = None  # `[vocabulary, width]`, if the embeddings start from the corpus's counts.

    def seek(self, progress: Progress) -> None:  # noqa: B027
        """Goes to the place in the data at which `progress` stands."""

    @abstractmethod
    def count_steps(self) -> int:
        """The length of a run that is given in steps, tokens or epochs."""

    @abstractmethod
    def batch(self, step: int) -> Batch:
        """`[microbatches, rows, ...]` arrays on the host. It may be called on another thread."""

    @abstractmethod
    def place(self, batch: Batch, step: int) -> tuple[Batch, int]:
        """The batch on the devices, and the number of its microbatches to run."""

    def place_with_votes(self, batch: Batch, step: int, stop: bool = False, save: bool = False) -> tuple[Batch, int]:
        """`place`, with this host's votes. Steps outside the run carry votes too, so that the step compiles once."""
        votes = np.broadcast_to(np.array([stop, save], np.int32), batch["index"].shape)  # `[microbatches, rows, 2]`.
        return self.place(batch | {"votes": votes}, step)

    @abstractmethod
    def describe(self) -> list[str]:
        """Lines that tell the user how much data there is, and how often the run reads it."""
