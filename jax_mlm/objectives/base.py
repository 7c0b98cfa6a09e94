"""The base class of all objectives. Other packages use only the base classes, and never name an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from flax import nnx
from jax import Array

from jax_mlm.metrics import ratio
from jax_mlm.models import Builder, Encoder, EncoderDecoder, Heads, ModelConfig, xla_attention
from jax_mlm.models.flops import TRAINING_PASSES, global_attention_flops, stack_flops
from jax_mlm.models.model_def import Params, without
from jax_mlm.models.pretrained import TEACHER, Pretrained
from jax_mlm.text.batch import Batch, RowLayout, Vocabulary
from jax_mlm.text.examples import ExampleFormat
from jax_mlm.utils import require

Arrays = dict[str, Array]
Totals = dict[str, Any]  # Sums over rows: "loss/TERM", "weight/TERM", and "sum/NAME" for each statistic.
# Two models that differ only in these keys can use the same attention kernels.
_NOT_ATTENTION = ("layers", "vocab_size", "mlp_width", "dropout", "attention_dropout", "init")
_TOKEN_NAMES = {"mask": "a mask token ([MASK] or <mask>)", "eos": "an end-of-sequence token (</s> or [SEP])"}


@dataclass(frozen=True)
class ObjectiveConfig:
    """The `objective` section of a config. Each field of a subclass becomes a key."""

    kind: str = field(default="", kw_only=True)


class Objective(ABC):
    """A pre-training objective. A subclass needs only `prepare` and `losses`.

    The loss is a sum of terms. Each term is its summed loss divided by its total weight in the global batch,
    times its coefficient. `finetuning.task.Task` is the subclass for objectives that learn from examples.

    Attributes:
        Config: the dataclass of the objective's own keys.
        token_head: whether the model has the head that predicts tokens.
        causal: the value of `model.causal` that the objective needs. None accepts both.
        needs_decoder: whether the model is an encoder-decoder.
        needs_token: "mask" or "eos", if the tokenizer must have that token.
        coefficients: the factor of each term in the loss. A term that is not listed has the coefficient 1.
        scored_term: the term whose weights count the scored positions. With several terms, it must be set.
        text_loss: the metric to compare with the unigram loss.
        metric: the validation metric whose highest value picks the best checkpoint. With None, the newest is used.
        fewest_epochs: how often a run whose length is derived reads even a large corpus.
        size_keys: the keys of `Config` that set the shapes of weights. `init_from` decides their values.
        takes_teacher: whether `Config.teacher` names a model to learn from. It is `teacher` here, and the frozen module
            `model.teacher` in `losses`.
    """

    kind: ClassVar[str]
    Config: ClassVar[Any] = ObjectiveConfig
    token_head = True
    causal: bool | None = None
    needs_decoder = False
    needs_token: str | None = None
    coefficients: Mapping[str, float] = {}
    scored_term: str | None = None
    text_loss = "loss"
    metric: str | None = None
    fewest_epochs = 1
    size_keys: tuple[str, ...] = ()
    takes_teacher = False
    teacher: Pretrained | None = None

    def __init__(
        self, config: Any, model: ModelConfig, vocabulary: Vocabulary, length: int, teacher: Pretrained | None = None
    ) -> None:
        self.config = config
        self.model = model
        self.vocabulary = vocabulary
        self.length = length
        self.teacher = teacher
        self._check_model_and_tokenizer()
        self.heads = Heads(tokens=self.token_head, custom=partial(self.make_head, config))
        self.layout = RowLayout(length, vocabulary.pad, vocabulary.prefix, vocabulary.suffix)
        self.setup()

    def _check_model_and_tokenizer(self) -> None:
        name = f"objective.kind={self.kind}"
        encoder_decoder = "an encoder-decoder (model.decoder_layers above 0)"
        if self.needs_decoder:
            require(self.model.decoder_layers, f"{name} needs {encoder_decoder}")
        else:
            require(not self.model.decoder_layers, f"{name} needs an encoder, and this is {encoder_decoder}")
        if self.causal is not None:
            require(self.model.causal == self.causal, f"{name} needs model.causal={str(self.causal).lower()}")
        if self.needs_token:
            token = getattr(self.vocabulary, self.needs_token)
            require(token is not None, f"{name} needs {_TOKEN_NAMES[self.needs_token]} in the tokenizer")

    def setup(self) -> None:  # noqa: B027
        """Runs at the end of `__init__`. A subclass checks its settings and sets its own attributes here."""

    # The training step.

    @abstractmethod
    def prepare(self, keys: Array, batch: Batch, progress: Array | None) -> tuple[Arrays, Arrays]:
        """Corrupts the rows. It runs inside `jit`, and does not see the model.

        Args:
            keys: `[rows]` PRNG keys.
            batch: "tokens", "segments" and "word_starts", each `[rows, length]`.
            progress: the share of training that is done; None in evaluation.

        Returns:
            The inputs of `losses`, and the weights of each term, all `[rows, ...]`. If an input is named
            "text_labels", validation also reports the unigram loss of those tokens.
        """

    @abstractmethod
    def losses(self, model: Any, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        """Each term's loss, summed with its weights, and any statistics, also as sums. `keys` is `[rows]`."""

    @classmethod
    def make_head(cls, config: Any, model: ModelConfig, rngs: nnx.Rngs) -> nnx.Module | None:
        """A module of the objective's own, which `losses` finds as `model.head`."""
        return None

    def build(self, build: Builder) -> nnx.Module:
        """The model to train."""
        return EncoderDecoder(build) if self.needs_decoder else Encoder(build, self.heads)

    def flops_per_row(self) -> float:
        """The FLOPs of training on one row. The default leaves the heads out."""
        return TRAINING_PASSES * stack_flops(self.model, self.length) + self.teacher_flops()

    def attention_flops_per_row(self) -> float:
        """The part of `flops_per_row` that global attention has. It is for one document, and packed ones need less."""
        return TRAINING_PASSES * global_attention_flops(self.model, self.length)

    def metrics(self, totals: Totals) -> dict[str, float]:
        """The metrics besides the loss. By default, each statistic is divided by the scored positions."""
        metrics = {}
        for name, total in totals.items():
            if name.startswith("sum/") and np.ndim(total) == 0:
                metrics[name.removeprefix("sum/")] = ratio(total, self.scored_count(totals))
        return metrics

    @classmethod
    def text_loss_name(cls, config: Any) -> str:
        """`text_loss`, for an objective in which it depends on the config."""
        return cls.text_loss

    def scored_count(self, totals: Totals) -> Any:
        """The number of scored positions."""
        term = self.scored_term or terms_of(totals)[0]
        return totals[f"weight/{term}"]

    # Distillation.

    @classmethod
    def can_learn_from(cls, teacher: Pretrained) -> bool:
        """Whether `teacher` does what this objective trains."""
        return False

    def with_teacher(self, make: Callable[[Builder], nnx.Module]) -> Callable[[Builder], nnx.Module]:
        """Adds the teacher to the model that `make` builds. It is sharded and saved with the model, but not trained."""
        teacher = self.teacher
        if teacher is None:
            return make

        def make_both(build: Builder) -> nnx.Module:
            model = make(build)
            # The kernels were tried on the student's attention, so a teacher whose attention differs does not use them.
            execution = build.execution
            if not _same_attention(teacher.config, self.model):
                execution = replace(execution, attention=xla_attention)
            teacher_build = replace(build, config=teacher.config, execution=execution)
            setattr(model, TEACHER, Encoder(teacher_build, teacher.heads))
            return model

        return make_both

    def teacher_params(self) -> Params:
        """The teacher's parameters, under their names in the model of `with_teacher`."""
        if self.teacher is None:
            return {}
        return {f"{TEACHER}.{name}": value for name, value in self.teacher.params.items()}

    def teacher_flops(self) -> float:
        """The FLOPs of the teacher's layers on one row."""
        return stack_flops(self.teacher.config, self.length) if self.teacher else 0.0

    # The data and the config.

    @classmethod
    def example_format(cls, config: Any) -> ExampleFormat | None:
        """The examples that the objective reads. None means documents, which are packed as `layout` says."""
        return None

    @classmethod
    def run_keys(cls) -> set[str]:
        """Some keys of other sections apply to only some objectives. This returns those that apply to this one."""
        keys = {
            "data.temperature",
            "data.dedup",
            "data.cluster_identity",
            "data.filters",
            "data.exclude",
            "prepare.executor",
            "prepare.workers",
            "train.ramp_steps",
            "init_optimizer",
        }
        if cls.token_head:
            keys |= {"train.unigram_start", "train.cooccurrence_start"}
        return keys

    # Starting from a trained model, and converting a finished run to one.

    @classmethod
    def continues(cls, model: Pretrained) -> bool:
        """Whether this objective can go on pre-training all of `model`."""
        return cls.needs_decoder == bool(model.config.decoder_layers) and model.generator is None

    @classmethod
    def inherited_settings(cls, model: Pretrained, given: Mapping[str, Any]) -> dict[str, Any]:
        """Defaults for the objective's keys in a run that starts from `model`. The user has set the `given` ones."""
        settings = dict(model.objective) if model.objective.get("kind") == cls.kind else {}
        if cls.takes_teacher:
            settings["teacher"] = None  # A new run must name its own teacher.
        return settings

    def starting_params(self, model: Pretrained) -> Params:
        """The parameters to take from `model`, under this run's names. Another objective's own head is left out."""
        if model.objective.get("kind") == self.kind:
            return dict(model.params)
        return without(model.params, "head")

    def record(self) -> dict[str, Any]:
        """What `run.json` must keep so that the model is used as it was trained."""
        return {}

    @classmethod
    def to_pretrained(cls, config: Any, model: Pretrained) -> Pretrained:
        """Turns a run's stored parameters into the model that `load` and `export` use."""
        return model


def _same_attention(teacher: ModelConfig, student: ModelConfig) -> bool:
    other_keys = {key: getattr(student, key) for key in _NOT_ATTENTION}
    return replace(teacher, **other_keys) == student


def terms_of(totals: Totals) -> list[str]:
    """The names of the loss's terms, in sorted order."""
    return sorted(name.removeprefix("weight/") for name in totals if name.startswith("weight/"))
