"""Fills in the settings whose value is "auto", each as soon as what decides it has been read."""

import math
from typing import Any

import numpy as np

from jax_mlm.config import recipe
from jax_mlm.config.checking import with_values
from jax_mlm.config.schema import RunConfig
from jax_mlm.config.settings import Settings, auto_keys
from jax_mlm.data import Corpus
from jax_mlm.models import Pretrained
from jax_mlm.text.batch import Vocabulary
from jax_mlm.training.setup.fine_tuning import TrainingLabels
from jax_mlm.training.setup.opening import SourceOpener
from jax_mlm.training.setup.start import Start
from jax_mlm.utils import require


class Derivation:
    """Each method returns its `config` with more values filled in. A resumed run keeps its stored ones."""

    def __init__(self, start: Start) -> None:
        self.values: Settings = {}  # Those that have been derived so far.
        self._keys = [] if start.resumed else auto_keys(start.request.settings)
        self._classes = 2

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
        require("data.length" not in self._keys, "data.length=auto is only for pre-training")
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
        config = self._with(config, "train.batch_size", recipe.continuing_batch_size(rows))
        is_new_family = config.data.cluster_identity and not config.init_from
        rule = recipe.family_steps if is_new_family else recipe.continuing_steps
        return self._with_steps(config, rule(rows, config.train.batch_size), fewest_rows=rows)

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
        if key not in self._keys:
            return config
        self.values[key] = value
        return with_values(config, {key: value})


def _weight_size(model: Pretrained | None) -> float | None:
    """The median of the root mean squares of the encoder's matrices. It is None for a random start."""
    if model is None:
        return None
    matrices = [array for name, array in model.params.items() if name.startswith("encoder.") and array.ndim == 2]
    sizes = [np.linalg.norm(matrix) / math.sqrt(matrix.size) for matrix in matrices]
    return float(np.median(sizes)) if sizes else None
