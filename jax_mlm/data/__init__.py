"""Text to batches."""

from jax_mlm.data.cache.builder import CacheBuilder, NotPreparedError
from jax_mlm.data.cache.format import Cache
from jax_mlm.data.cache.sampling import sampled_parts
from jax_mlm.data.cleaning.job import cleaning_jobs, excluded_sources
from jax_mlm.data.config import BUILTIN, DataConfig, Source
from jax_mlm.data.corpus import Corpus, label_counts, stats_of
from jax_mlm.data.held_out import held_out_part, without_copies
from jax_mlm.data.pipeline.packing import empty_rows
from jax_mlm.data.pipeline.rows import CachedBlock, ListedExamples, MixedRows, Rows, assemble, batches, block_rows
from jax_mlm.data.readers.beir import Beir
from jax_mlm.data.readers.columns import WORD_NAMES
from jax_mlm.data.readers.conll import is_conll
from jax_mlm.data.readers.fields import lookup
from jax_mlm.data.readers.streams import File, ReadStats
from jax_mlm.data.sources.base import MissingSourceError, OpenSource, open_files, open_source
from jax_mlm.data.sources.examples import Mining, check_one_split, open_examples
from jax_mlm.data.sources.hub_datasets import HUB_PREFIX
from jax_mlm.data.sources.tfds import TFDS_PREFIX, names_tfds
