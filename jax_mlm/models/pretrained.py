"""A trained model in memory, whether it comes from a run or from Hugging Face's format."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from jax_mlm.models.config import Execution, ModelConfig
from jax_mlm.models.encoder import Encoder, Heads
from jax_mlm.models.encoder_decoder import EncoderDecoder
from jax_mlm.models.heads import DenseConfig
from jax_mlm.models.model_def import ModelDef, Params

if TYPE_CHECKING:
    from jax_mlm.text.tokenizer import Tokenizer

TEACHER = "teacher"  # In distillation, the module of a run's model that holds the frozen teacher.
DOCUMENT_PROMPTS = ("passage", "corpus")  # What some models call their prompt for documents.
SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")


@dataclass(frozen=True)
class Pooling:
    """How a text becomes a vector. If the model needs a step that is not implemented, `refusal` names that step."""

    mode: str = "mean"  # As for `pooled`.
    normalize: bool = False
    lowercase: bool = False
    prompt: str = ""  # The prefix of a text that has no role.
    refusal: str | None = None
    query_prefix: str = ""
    document_prefix: str = ""
    other_prompts: dict[str, str] = field(default_factory=dict)  # By name, as `embed`'s `prompt_name` takes it.
    query_length: int | None = None  # If it is set, it replaces the model's length limit for queries.
    document_length: int | None = None
    similarity: str = "cosine"  # How two vectors are compared: one of `SIMILARITIES`, or "maxsim".
    include_prompt: bool = True  # Whether a prefix's own tokens are pooled.
    dense: tuple[DenseConfig, ...] = ()  # These layers come before the normalisation.
    truncate_dim: int | None = None  # After the normalisation, only this many entries are kept.
    # A text gives one "dense" vector, "sparse" weights for the vocabulary's terms, or vectors for all its "tokens".
    form: str = "dense"
    query_padding: int = 0  # A query with fewer tokens than this is filled up with mask tokens.

    @classmethod
    def from_record(cls, record: dict[str, Any] | None) -> "Pooling | None":
        """The inverse of `asdict`."""
        if not record:
            return None
        dense = tuple(DenseConfig(**layer) for layer in record.get("dense", ()))
        return replace(cls(**record), dense=dense)

    def size(self, width: int) -> int:
        """The length of a vector, for an encoder of this `width`."""
        whole = self.dense[-1].outputs if self.dense else width * len(self.mode.split("+"))
        return min(self.truncate_dim or whole, whole)


@dataclass(frozen=True)
class Pretrained:
    """A trained model with all that is needed to run it, to train it further and to export it."""

    name: str
    config: ModelConfig
    heads: Heads
    params: Params
    tokenizer: "Tokenizer"
    max_length: int
    pooling: Pooling | None = None
    family: str | None = None  # Its Hugging Face model type, if that is known.
    generator: "Pretrained | None" = None  # The small model that was trained beside a replaced-token detector.
    pooler: Params = field(default_factory=dict)  # Weights that no head uses, but that a new classifier starts from.
    texts: int | None = None  # How many texts a classifier was trained to read at once, if that is known.
    base_model: str | None = None  # The model on the Hub that it is, or that it was trained from.
    history: Callable[[], dict[str, Any]] = dict  # For one of our runs, it reads what the model card says of the run.
    notes: tuple[str, ...] = ()  # What the user should know about how the model's files were read.
    target_length: int = 64  # The most tokens that a decoder was trained to write.
    objective: dict[str, Any] = field(default_factory=dict)  # For one of our runs, its config's `objective` section.

    @property
    def predicts_tokens(self) -> bool:
        return bool(self.heads.tokens or self.config.decoder_layers or self.generator)

    @property
    def input_names(self) -> list[str]:
        """The model's inputs, as transformers names them."""
        if self.config.token_types > 1 and self.tokenizer.usage.token_types:
            return ["input_ids", "token_type_ids", "attention_mask"]
        return ["input_ids", "attention_mask"]

    def model_def(self, execution: Execution) -> ModelDef:
        return model_def_of(self.config, self.heads, execution)


def model_def_of(config: ModelConfig, heads: Heads, execution: Execution = Execution()) -> ModelDef:  # noqa: B008
    if config.decoder_layers:
        return ModelDef(EncoderDecoder, config, execution)
    return ModelDef(lambda build: Encoder(build, heads), config, execution)
