"""Tokenizers, and the batches and examples that the data, the models and the objectives share."""

from jax_mlm.text.batch import AXES, Batch, RowLayout, Vocabulary, fold, row_keys, segment_positions
from jax_mlm.text.examples import (
    MANY_TEXTS,
    SURROGATE,
    DatasetStats,
    EncodedSequence,
    Example,
    ExampleFormat,
    SequencePacker,
    make_sequence,
    slot_order,
    token_positions,
    word_windows,
)
