"""What is left out of a run's training sources: what cleaning removes, and the copies of held-out text."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from jax_mlm.data import DataConfig, OpenSource, cleaning_jobs, excluded_sources, held_out_part, without_copies
from jax_mlm.data.held_out import as_whole_files
from jax_mlm.runs import migrations
from jax_mlm.training.setup.opening import SourceOpener
from jax_mlm.utils.storage import digest

# A source of up to this size may hold out a document whose hash does not say so, to have any held-out text at all.
SMALL_SOURCE_BYTES = 16 << 20


class Removal:
    """`later_data` is that of the run's later stages. Their held-out text must not be trained on either."""

    def __init__(self, opener: SourceOpener, later_data: Sequence[DataConfig]) -> None:
        self.opener = opener
        self.data = opener.data
        self.is_pre_training = opener.hooks.config.example_format is None
        # A stage with the same settings holds out the same text as this one.
        self.later_data = [data for data in later_data if _split_settings(data) != _split_settings(self.data)]
        # A run that began with the copies of held-out text in its training data must resume with them.
        self.keeps_copies = opener.resumed is not None and migrations.keeps_held_out_copies(opener.resumed)

    @property
    def later_stages_digest(self) -> str:
        """It changes whenever the later stages would remove other text."""
        return digest([_split_settings(data) for data in self.later_data])

    def applied_to(self, number: int, source: OpenSource) -> OpenSource:
        """What remains of the training source with this `number`."""
        if self.is_pre_training and self.data.cleaning_stages:
            source = self._cleaned_sources[number]
        # A single source holds out all copies of a document by itself, because they have the same hash.
        has_other_sources = self.data.validation or self.later_data or len(self.data.train) > 1
        if self.keeps_copies or not has_other_sources:
            return source
        held_out = self._validated_on.union(*self._held_out_against_hash)
        return without_copies(source, held_out - self._held_out_against_hash[number])

    @cached_property
    def _cleaned_sources(self) -> list[OpenSource]:
        """What cleaning removes from one source can depend on the others, so all are cleaned together."""
        sources = [self.opener.open(number) for number in range(len(self.data.sources))]
        excluded = [self.opener.open_as_text(source) for source in excluded_sources(self.data)]
        held_out_later = [] if self.keeps_copies else self._held_out_by_later_stages(beyond=0.0)
        jobs = cleaning_jobs(self.data, sources, excluded, held_out_later, self.opener.builder.root)
        return [source for job in jobs for source in job.cleaned()]

    @cached_property
    def _validated_on(self) -> set[int]:
        """The identities of the records of the validation sources, and of those that later stages hold out."""
        numbers = range(len(self.data.train), len(self.data.sources))
        sources = [self.opener.open(number, mine=False) for number in numbers]
        sources += self._held_out_by_later_stages(beyond=self.data.holdout_share)
        if self.is_pre_training:
            for data in (self.data, *self.later_data):
                named = [data.with_defaults(source) for source in data.validation]
                sources += [self.opener.open_as_text(source) for source in as_whole_files(named)]
        return self._identities(sources)

    @cached_property
    def _held_out_against_hash(self) -> list[set[int]]:
        """For each training source, the identities of the records that it holds out only to have any held-out text.

        Their hashes are not within the share (see `are_held_out`), so another source would train on their copies.
        """
        share = self.data.holdout_share
        sources = [self.opener.open(number, mine=False) for number in range(len(self.data.train))]
        return [self._identities(_held_out_parts([source], share, beyond=share)) for source in sources]

    def _held_out_by_later_stages(self, beyond: float) -> list[OpenSource]:
        """Their held-out text, without what the share `beyond` holds out in any case."""
        held_out = []
        for data in self.later_data:
            is_training = not data.validation  # Without validation sources, a part of the training ones is held out.
            named = [data.with_defaults(source) for source in data.validation or data.train]
            sources = [self.opener.open_like_ours(source, is_training) for source in named]
            held_out += _held_out_parts(sources, data.holdout, beyond) if is_training else sources
        return held_out

    def _identities(self, sources: Sequence[OpenSource]) -> set[int]:
        identities: set[int] = set()
        for source in sources:
            identities |= self.opener.builder.identities(source)
        return identities


def _split_settings(data: DataConfig) -> list[Any]:
    """The settings that decide which text a stage holds out."""
    paths = [[source.path for source in sources] for sources in (data.train, data.validation, data.exclude)]
    return [paths, data.holdout_share, data.training_filters, data.dedup]


def _held_out_parts(sources: Sequence[OpenSource], share: float, beyond: float) -> list[OpenSource]:
    """What `share` holds out of the `sources`, beyond what the share `beyond` does."""
    if not share:
        return []
    if share <= beyond:  # Only a small source can hold anything more out, so a large one is not read.
        sources = [source for source in sources if sum(part.size for part in source.parts) <= SMALL_SOURCE_BYTES]
    return [held_out_part(source, share, beyond) for source in sources]
