"""The base class of the model families, and their registry."""

from typing import Any

import tokenizers

from jax_mlm.hub.settings import Settings
from jax_mlm.models import ClassifierConfig, Heads, ModelConfig, Params, Pretrained
from jax_mlm.text.batch import Vocabulary
from jax_mlm.utils import InputError

Options = dict[str, Any]
Pieces = list[tuple[str, float]]  # Tokens with their scores.
FAMILIES: dict[str, "Family"] = {}
THEIR_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu": "relu", "silu": "silu"}
# What the encoder-only families have in common.
ENCODER: Options = {
    "decoder_layers": 0,
    "causal": False,
    "head_size": None,
    "norm": "layer",
    "embedding_norm": True,
    "dropped_token": None,
    "rotary_float16": False,
    "scale_attention": True,
    "tied_output": True,
    "embedding_width": None,
    "convolution": 0,
    "learned_positions": False,
}
SIZE_KEYS: Options = {
    "layers": ("num_hidden_layers", 12),
    "width": ("hidden_size", 768),
    "heads": ("num_attention_heads", 12),
    "mlp_width": ("intermediate_size", 3072),
}
# Keys of any config.json that change no output: bookkeeping, what to return, how to initialise and to save memory,
# the rates of dropouts that we do not have, ids that the tokenizer gives too, and options for generating text.
HARMLESS = r"""
    _.* name_or_path .*_version transformers\.js_config finetuning_task task_specific_params label2id (torch_)?dtype
    use_bfloat16 torchscript tf_legacy_loss attn_implementation output_.* return_dict.* use_cache gradient_checkpointing
    chunk_size_feed_forward initializer_.* .*dropout(_prob)? .*_token_ids? tie_encoder_decoder prefix
    (max|min)_length do_sample early_stopping num_beams num_beam_groups .*_penalty temperature top_[kp] typical_p
    .*no_repeat_ngram_size bad_words_ids num_return_sequences remove_invalid_values .*suppress_tokens
    name language xla_device total_flos
"""


class Family:
    """How one architecture's config and weights map to ours. The tables serve both import and export.

    A subclass registers itself under its `name`, which is the `model_type` in config.json. In the tables of weights,
    "{}" stands for the layer's number, and "#n/m" for the nth of m blocks in a fused matrix.
    """

    name: str
    prefix: str  # How transformers' class names begin.
    trunk: str  # The attribute under which a model with a head keeps its body.
    fixed: Options  # The values of our options that the architecture does not let vary.
    keys: Options  # Maps our option to (their key, their default).
    assumed: Options = {}  # Their config keys for which we support only one value, with that value.
    harmless = HARMLESS  # Patterns for their config keys that change no output. Any other unread key is refused.
    body: dict[str, str]  # Maps our modules and parameters to theirs. The next five tables do so for each head.
    tokens: dict[str, str] = {}  # The head that predicts masked tokens.
    detector: dict[str, str] = {}  # The head that detects replaced tokens.
    sequence: dict[str, str] = {}  # The classifier of whole sequences.
    tagger: dict[str, str] = {}  # The classifier of each token.
    answerer = {"classifier.output": "qa_outputs"}  # The head that finds answers. It is empty if transformers has none.
    tied: dict[str, str] = {}  # Maps the name of each of their tied weights to the weight that it copies.
    unused = r"pooler\..*"  # A pattern for their weights that we ignore, because no output depends on them.
    init = "fixed"  # An imported model's `model.init`, by which new weights are drawn. It is unrelated to `fixed`.
    poolings: tuple[str, ...] = ("first",)  # How a sequence classifier can pool. The first is the usual one.
    mean_pooling: str | None = None  # The one of them that reads the mean of the tokens, if there is one.
    classifier_activation = "tanh"
    token_activation: str | None = None  # The token head's activation, if the family fixes it.
    pooler = False  # Whether transformers' model without a head has a pooler.
    export_notes: tuple[str, ...] = ()  # What the user should know about any export.
    tokenizer_classes: tuple[str, ...] = ()  # transformers' classes that build a tokenizer as `rebuild_tokenizer` does.
    tokenizer_model: Any = ()  # Their algorithm, as a class in `tokenizers.models`.
    sentencepiece_file = ""  # The name of their SentencePiece model, which serves if there is no tokenizer.json.
    special_tokens: dict[str, str] = {}  # Their default tokens, by role.
    inputs: tuple[str, ...] = ()  # What they give the model besides ids and a mask.

    def __init_subclass__(cls) -> None:
        FAMILIES[cls.name] = cls()

    def is_nearest(self, config: ModelConfig, heads: Heads) -> bool:
        """Whether a model that was trained from scratch is exported as this family. Exactly one family says yes."""
        return False

    def import_options(self, theirs: Settings, ours: Options) -> Options:
        """Our options that the `keys` table cannot express. `ours` holds what the table gave."""
        return {}

    def export_options(self, config: ModelConfig, heads: Heads, vocabulary: Vocabulary, theirs: Options) -> Options:
        """Their keys that the `keys` table cannot express. `theirs` holds what the table gave."""
        return {}

    def rebuild_tokenizer(self, backend: tokenizers.Tokenizer, settings: Settings, roles: dict[str, str]) -> None:
        """Sets the steps of `backend` that `tokenizer_classes` build themselves."""

    def sentencepiece_vocabulary(self, pieces: Pieces, settings: Settings) -> Pieces:
        """The vocabulary that `tokenizer_classes` make of a SentencePiece model's pieces."""
        return pieces

    def import_tensors(self, theirs: Settings, tensors: Params) -> Params:
        """Renames weights that a config key gives other names than the tables have."""
        return tensors

    def import_stored_options(self, config: ModelConfig, tensors: Params) -> Options:
        """Our options that only the weights show."""
        return {}

    def check_vocabulary(self, theirs: Settings, vocabulary: Vocabulary) -> None:
        """Raises an `InputError` if the config needs other special tokens than the tokenizer has."""

    def import_pooler(self, tensors: Params) -> Params:
        """The weights that a new classifier starts from, under its names."""
        return {}

    def check_heads(self, config: ModelConfig, heads: Heads) -> None:
        """Raises an `InputError` if this family would compute the token head differently."""
        if heads.tokens and self.token_activation not in (None, config.activation):
            raise InputError(f"{self.name}'s token head has {self.token_activation}, not {config.activation}")

    def classifier(self, config: ModelConfig, labels: tuple[str, ...], pooling: Any) -> ClassifierConfig:
        """The head that transformers puts on this family. With no `pooling`, it is the head that labels tokens."""
        activation = self.classifier_activation if pooling else None
        return ClassifierConfig(labels, pooling, activation, norm=False)

    def stored_pooling(self, theirs: Settings) -> str:
        """How the sequence classifier of a config.json pools."""
        return "first"

    def class_suffix(self, heads: Heads) -> str:
        if heads.classifier and heads.classifier.finds_answers:
            return "ForQuestionAnswering"
        if heads.classifier:
            return "ForSequenceClassification" if heads.classifier.pooling else "ForTokenClassification"
        if heads.tokens:
            return "ForMaskedLM"
        return "ForPreTraining" if heads.detector else "Model"

    def weight_name(self, config: ModelConfig, name: str) -> str:
        """Corrects a name from the tables, where it depends on the config."""
        return name

    def export_params(self, model: Pretrained) -> Params:
        return model.params

    def export_buffers(self, model: Pretrained) -> Params:
        """Their tensors that are not among our parameters, by their full names."""
        return {}

    def export_files(self, model: Pretrained) -> dict[str, str]:
        """The text of more files that transformers' classes need, by name."""
        return {}


def family_of(config: ModelConfig, heads: Heads, known: str | None = None) -> Family:
    """The `known` family that a model came from, or the nearest one. `export_config` checks that it really fits."""
    nearest = next(family for family in FAMILIES.values() if family.is_nearest(config, heads))
    if known is None:
        return nearest
    # Only ELECTRA can keep a detector, so it replaces the known family. But it cannot hold a model without token types.
    if heads.detector and nearest.detector and config.token_types:
        return nearest
    return FAMILIES[known]
