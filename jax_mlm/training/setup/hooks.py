"""The points at which a feature that is built on training can change how a run is set up."""

from typing import TYPE_CHECKING

from jax_mlm.config.schema import RunConfig
from jax_mlm.data import CacheBuilder, Mining, OpenSource, Source, open_examples
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.training.hooks import Hook, Validator
from jax_mlm.utils import Monitor

if TYPE_CHECKING:
    from jax_mlm.training.setup.job import Job


class SetupHooks:
    """These defaults give an ordinary run. A subclass checks its own settings when it is made, before any long work."""

    holds_out_data = True  # If False, the run's `validator` reads `data.validation` by itself.

    def __init__(self, config: RunConfig, monitor: Monitor) -> None:
        self.config = config
        self.monitor = monitor
        self.for_the_loop: list[Hook] = []  # These are added to the hooks that the trainer calls.

    def open(self, builder: CacheBuilder, source: Source, splits: tuple[str, ...], mine: bool) -> OpenSource:
        """The documents of a source, or in fine-tuning its examples.

        Args:
            splits: the splits to look for in a data set that has several, the best first.
            mine: False if the examples are only compared with others, and so need no mined negatives.
        """
        example_format = self.config.example_format
        if example_format is None:
            return builder.open(source)
        return open_examples(source, example_format, splits, self.mining() if mine else None)

    def mining(self) -> Mining | None:
        """How to find wrong documents for a query."""
        return None

    def to_train_on(self, source: OpenSource, tokenizer: Tokenizer) -> OpenSource:
        """What is tokenized in place of an open source."""
        return source

    def validator(self, job: "Job") -> Validator | None:
        """What to use in place of the scores on held-out data."""
        return None
