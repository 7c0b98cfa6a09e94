"""Fills in the settings whose value is "auto", each as soon as what decides it has been read."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np

from jax_mlm.config import recipe, sizing
from jax_mlm.config.checking import with_values
from jax_mlm.config.schema import RunConfig
from jax_mlm.config.settings import SIZE_KEYS, Settings, auto_keys
from jax_mlm.data import Corpus
from jax_mlm.data.config import CHARACTERS
from jax_mlm.models import Pretrained
from jax_mlm.parallel.devices import compute_dtype, peak_flops_of_all
from jax_mlm.text.batch import Vocabulary
from jax_mlm.training.setup.fine_tuning import TrainingLabels
from jax_mlm.training.setup.opening import SourceOpener
from jax_mlm.training.setup.start import Start
from jax_mlm.utils import Hosts, require


class Derivation:
    """Each method returns its `config` with more values filled in. A resumed run keeps its stored ones."""

    def __init__(self, start: Start, hosts: Hosts) -> None:
        self.values: Settings = {}  # Those that have been derived so far.
        self.most_rows = math.inf  # That a budget in minutes may take.
        self._keys = set() if start.resumed else set(auto_keys(start.request.settings))  # Those still to derive.
        self._sizes_the_model = not self._keys.isdisjoint(SIZE_KEYS)
        if start.tokenizer or start.config.data.tokenizer == CHARACTERS:
            self._keys.discard("model.vocab_size")
        self._peak_flops = start.peak_flops
        self._hosts = hosts
        self._classes = 2
        is_task = start.config.example_format is not None
        for key in self._keys & {*SIZE_KEYS, "data.length"}:
            require(not is_task, f"{key}=auto is only for pre-training")

    def peak_flops(self, config: RunConfig) -> float:
        """Of all devices. It is measured only if it is needed, and all hosts take the first one's figure."""
        if self._peak_flops is None:
            measured = peak_flops_of_all(compute_dtype(config.compute.dtype, jax.local_devices()[0]))
            self._peak_flops = self._hosts.number_on_main("peak", measured)
        return self._peak_flops

    def corpus_tokens(self, config: RunConfig, opener: SourceOpener) -> float:
        """An estimate from before tokenizing. It is infinite if the corpus is large, or if nothing depends on it."""
        if "model.vocab_size" not in self._keys:
            return math.inf
        sources = [opener.open(number) for number in range(len(config.data.train))]
        characters = sum(opener.builder.characters(source, sizing.COUNTED_CHARACTERS) for source in sources)
        return characters / sizing.CHARACTERS_PER_TOKEN if characters < sizing.COUNTED_CHARACTERS else math.inf

    def with_vocabulary(self, config: RunConfig, corpus_tokens: float) -> RunConfig:
        if "model.vocab_size" not in self._keys:
            return config
        return self._with(config, "model.vocab_size", self._sizes(config, corpus_tokens)["model.vocab_size"])

    def with_sizes(self, config: RunConfig, corpus_tokens: float) -> RunConfig:
        """A new model, and the rows, the batch and the rate that suit it."""
        return self._with_all(config, self._sizes(config, corpus_tokens)) if self._sizes_the_model else config

    def _sizes(self, config: RunConfig, corpus_tokens: float) -> Settings:
        sizes_at = partial(sizing.sizes, given_length=None if "data.length" in self._keys else config.data.length)

        def config_of(width: int) -> RunConfig:
            return with_values(config, self._still_open(sizes_at(width)))

        if "model.width" not in self._keys:
            return sizes_at(config.model.width)
        return sizes_at(sizing.best_width(config_of, partial(self.peak_flops, config), max(corpus_tokens, 1)))

    def with_split(self, config: RunConfig, opener: SourceOpener) -> RunConfig:
        """How a task is scored. This comes before tokenizing, which sets the held-out examples apart."""
        needs_a_split = config.example_format and opener.hooks.holds_out_data and not config.data.validation
        if "data.holdout" not in self._keys or not needs_a_split or config.evaluation.folds:
            return config
        sources = [opener.open(number, mine=False) for number in range(len(config.data.train))]
        examples = sum(opener.builder.count(source, recipe.ENOUGH_EXAMPLES) for source in sources)
        config = self._with(config, "data.holdout", recipe.holdout(examples))
        return config if config.data.holdout else self._with(config, "evaluation.folds", recipe.folds(examples))

    def for_examples(self, config: RunConfig, labels: TrainingLabels) -> RunConfig:
        self._classes = labels.task_class.classes(labels.stats)
        config = self._with(config, "train.batch_size", recipe.fine_tuning_batch_size(labels.examples))
        steps = recipe.fine_tuning_steps(labels.examples, self._classes, config.model)
        return self._with_steps(config, steps, fewest_rows=labels.task_class.fewest_epochs * labels.examples)

    def with_length(self, config: RunConfig, corpus: Corpus, vocabulary: Vocabulary) -> RunConfig:
        if "data.length" not in self._keys:  # Measuring the documents reads them.
            return config
        lengths = corpus.document_lengths() + len(vocabulary.prefix) + len(vocabulary.suffix)
        return self._with(config, "data.length", recipe.row_length(lengths, config.model))

    def for_text(self, config: RunConfig, rows: int) -> RunConfig:
        if self._sizes_the_model:
            self.most_rows = sizing.MOST_EPOCHS * rows
        config = self._with(config, "train.batch_size", recipe.continuing_batch_size(rows))
        is_new_family = config.data.cluster_identity and not config.init_from
        rule = recipe.family_steps if is_new_family else recipe.continuing_steps
        return self._with_steps(config, rule(rows, config.train.batch_size), fewest_rows=rows)

    def steps_for(self, config: RunConfig, rows: float) -> int:
        """The steps of a budget in minutes, in which there is time for so many `rows`."""
        schedule = config.train.schedule(config.data.length)
        self.values["train.steps"] = max(schedule.steps_to_take(min(rows, self.most_rows)), 1)
        return self.values["train.steps"]

    def with_rate(self, config: RunConfig, start: Pretrained | None, steps: int) -> RunConfig:
        """This comes last, because a later stage has no starting weights until the stage before it has ended."""
        if "optimizer.learning_rate" not in self._keys:  # Measuring the weights reads all of them.
            return config
        lora = bool(config.train.lora_rank)
        if config.example_format:
            rate = recipe.fine_tuning_rate(config.model, _weight_size(start), lora, self._classes, steps)
        else:
            rate = recipe.continuing_rate(config.model, _weight_size(start), lora)
        return self._with(config, "optimizer.learning_rate", rate)

    def description(self) -> str:
        listed = " ".join(f"{key}={value:.10g}" for key, value in self.values.items())
        return f"Derived from the data and the model: {listed}"

    def _with_steps(self, config: RunConfig, steps: int, fewest_rows: int) -> RunConfig:
        return self._with(config, "train.steps", max(steps, math.ceil(fewest_rows / config.train.batch_size)))

    def _with(self, config: RunConfig, key: str, value: Any) -> RunConfig:
        return self._with_all(config, {key: value})

    def _with_all(self, config: RunConfig, values: Settings) -> RunConfig:
        values = self._still_open(values)
        self.values |= values
        self._keys -= values.keys()
        return with_values(config, values)

    def _still_open(self, values: Settings) -> Settings:
        return {key: value for key, value in values.items() if key in self._keys}


def _weight_size(model: Pretrained | None) -> float | None:
    """The median of the root mean squares of the encoder's matrices. It is None for a random start."""
    if model is None:
        return None
    matrices = [array for name, array in model.params.items() if name.startswith("encoder.") and array.ndim == 2]
    sizes = [np.linalg.norm(matrix) / math.sqrt(matrix.size) for matrix in matrices]
    return float(np.median(sizes)) if sizes else None
