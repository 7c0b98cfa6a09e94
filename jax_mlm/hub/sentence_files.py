"""Reads the files that sentence-transformers adds to a model's folder."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from jax_mlm.hub.repository import NotCachedError, Repository
from jax_mlm.hub.settings import Settings
from jax_mlm.models import DOCUMENT_PROMPTS, SIMILARITIES, DenseConfig, Params, Pooling
from jax_mlm.utils import InputError, require

MODEL_FILE = "config_sentence_transformers.json"
# The first of these that exists holds the settings of the Transformer module.
TRANSFORMER_FILES = [
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_camembert_config.json",
    "sentence_albert_config.json",
    "sentence_xlm-roberta_config.json",
    "sentence_xlnet_config.json",
]
# Our names for their poolings. The older files have a flag for each, and concatenate in the order of the flags.
MODES = {
    "cls": "first",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "sqrt",
    "weightedmean": "weighted",
    "lasttoken": "last",
}
FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
ACTIVATIONS: dict[str | None, str] = {
    None: "linear.Identity",
    "tanh": "activation.Tanh",
    "relu": "activation.ReLU",
    "gelu": "activation.GELU",
    "silu": "activation.SiLU",
}
DENSE_WEIGHTS = {"linear.kernel": "linear.weight", "linear.bias": "linear.bias", "residual.kernel": "residual.weight"}
TOKEN_FEATURE = "token_embeddings"


@dataclass
class SentenceSettings:
    """What those files say. A reranker has no `pooling`, and only a reranker has an `activation`."""

    limit: int | None = None  # The most tokens that the model reads.
    lowercase: bool = False
    pooling: Pooling | None = None
    activation: str | None = None
    params: Params = field(default_factory=dict)  # The weights of the dense layers.
    notes: list[str] = field(default_factory=list)


def read_sentence_files(repository: Repository, classifier: bool, width: int) -> SentenceSettings:
    """An embedding model with a setting that is not implemented still opens, but refuses to embed and to export."""
    modules = repository.json("modules.json")
    if not modules:
        return SentenceSettings()
    valid = isinstance(modules, list) and all(isinstance(module, dict) and "type" in module for module in modules)
    require(valid, "modules.json must be a list of modules, each with a type")
    reader = _Reader(repository, modules, width)
    try:
        return reader.read(classifier)
    except InputError as error:
        if reader.model.get("model_type") == "CrossEncoder" or isinstance(error, NotCachedError):
            raise
        result = reader.result
        return replace(result, pooling=Pooling(lowercase=result.lowercase, refusal=str(error)), params={})


class _Reader:
    """Goes through a model's modules, and collects what their settings say in `result`."""

    def __init__(self, repository: Repository, modules: list[dict[str, Any]], width: int) -> None:
        self.repository = repository
        self.width = width
        self.kinds = [_kind(module) for module in modules]
        self.paths = [module.get("path") for module in modules]
        self.model = repository.settings(MODEL_FILE)
        self.transformer = _transformer_settings(repository)
        self.result = SentenceSettings(
            limit=self.transformer.typed("max_seq_length", int), lowercase=bool(self.transformer.get("do_lower_case"))
        )

    def read(self, classifier: bool) -> SentenceSettings:
        model_type = self.model.get("model_type")
        if classifier and model_type == "CrossEncoder":
            self.result.activation = self._reranker_activation()
        elif model_type == "SparseEncoder":
            self.result.pooling = self._sparse_pooling()
        elif model_type == "MultiVectorEncoder":
            self.result.pooling = self._token_pooling()
        else:
            self.result.pooling = self._dense_pooling()
        require(not self.paths[0], "modules.json puts the Transformer in a subfolder")
        self.transformer.refuse_others("unpad_inputs")
        self.model.refuse_others("__version__ requirements keep_in_fp32_modules")
        return self.result

    def _reranker_activation(self) -> str | None:
        self._check_modules("Transformer", "a reranker may have only a Transformer")
        self._read_transformer("sequence-classification", "logits", "scores")
        _, default_prompt = self._prompts()
        require(not default_prompt, f"{MODEL_FILE}: default_prompt_name is not implemented for a reranker")
        return self.model.typed("activation_fn", str)

    def _dense_pooling(self) -> Pooling:
        pattern = "Transformer Pooling( Dense| Dropout)*( Normalize)?"
        self._check_modules(pattern, "we implement Transformer, Pooling, Dense and Normalize")
        self.model.choice("model_type", "SentenceTransformer")
        self._read_transformer("feature-extraction", "last_hidden_state", TOKEN_FEATURE)
        settings = self._module_settings(1)
        mode = _pooling_mode(settings)
        include_prompt = settings.typed("include_prompt", bool, True)
        settings.refuse_others("(word_)?embedding_dimension")
        pooling = replace(
            self._text_settings(),
            mode=mode,
            include_prompt=include_prompt,
            truncate_dim=self.model.typed("truncate_dim", int),
            similarity=self.model.choice("similarity_fn_name", *SIMILARITIES),
        )
        for index in range(2, len(self.kinds)):
            pooling = self._with_module(pooling, index)
        return pooling

    def _sparse_pooling(self) -> Pooling:
        self._check_modules("(MLM)?Transformer SpladePooling", "we implement Transformer and SpladePooling")
        self._read_transformer("fill-mask", "logits", TOKEN_FEATURE)
        settings = self._module_settings(1)
        settings.choice("pooling_strategy", "max")
        settings.choice("activation_function", "relu")
        settings.refuse_others("(word_)?embedding_dimension chunk_size")
        similarity = self.model.choice("similarity_fn_name", "dot")
        return replace(self._text_settings(), form="sparse", similarity=similarity)

    def _token_pooling(self) -> Pooling:
        pattern = "Transformer( Dense)*( MultiVectorMask)? Normalize"
        self._check_modules(pattern, "we implement Dense, MultiVectorMask and Normalize")
        self._read_transformer("feature-extraction", "last_hidden_state", TOKEN_FEATURE)
        expansion = self.transformer.section("query_expansion")
        if expansion.values:
            expansion.choice("strategy", "min")
            require(expansion.get("attend"), f"{expansion.file}: attend=false is not supported, only true")
        padding = expansion.typed("length", int, 0)
        similarity = self.model.choice("similarity_fn_name", "maxsim")
        expansion.refuse_others()
        pooling = replace(self._text_settings(), form="tokens", similarity=similarity, query_padding=padding)
        for index in range(1, len(self.kinds)):
            pooling = self._with_module(pooling, index)
        return pooling

    def _check_modules(self, pattern: str, supported: str) -> None:
        require(re.fullmatch(pattern, " ".join(self.kinds)), f"its modules are {self.kinds}, and {supported}")

    def _module_settings(self, index: int) -> Settings:
        # The older Normalize has no settings, and asking for them would fail offline.
        return self.repository.settings(f"{self.paths[index]}/config.json", optional=self.kinds[index] == "Normalize")

    def _read_transformer(self, task: str, model_output: str, module_output: str) -> None:
        settings = self.transformer
        settings.choice("transformer_task", task)
        settings.choice("modality_config", {"text": {"method": "forward", "method_output_name": model_output}})
        settings.choice("module_output_name", module_output)
        for key in ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"):
            settings.section(key).refuse_others("trust_remote_code")
        processing = settings.section("processing_kwargs")
        text = processing.section("text")
        text.choice("truncation", "longest_first", True)
        if limit := text.typed("max_length", int):  # It overrides all other lengths.
            self.result.limit = limit
            settings.values |= {"query_length": None, "document_length": None}
        text.refuse_others("padding pad_to_multiple_of")
        processing.refuse_others("audio image video chat_template")

    def _prompts(self) -> tuple[dict[str, str], str]:
        """The prompts by name, and the text of the default one."""
        listed = self.model.section("prompts")
        prompts = {"query": "", "document": ""} | {name: listed.typed(name, str, "") for name in listed.values}
        default_name = self.model.choice("default_prompt_name", None, *prompts)
        return prompts, prompts.get(default_name, "")

    def _text_settings(self) -> Pooling:
        """What happens to a text before it is encoded: its prompt, its case and its length."""
        prompts, default_prompt = self._prompts()
        query_prefix = prompts.pop("query")
        document_prefix = prompts.pop("document")
        other_names = [name for name in DOCUMENT_PROMPTS if prompts.get(name)]
        if other_names and not document_prefix:
            self.result.notes.append(
                f"index and evaluate give documents the prompt {other_names[0]!r}. As in sentence-transformers, embed "
                "uses it only by that name, and training only as objective.document_prefix"
            )
        return Pooling(
            lowercase=self.result.lowercase,
            prompt=default_prompt,
            query_prefix=query_prefix,
            document_prefix=document_prefix,
            other_prompts=prompts,
            query_length=self.transformer.typed("query_length", int),
            document_length=self.transformer.typed("document_length", int),
        )

    def _with_module(self, pooling: Pooling, index: int) -> Pooling:
        """`pooling`, followed by one more module."""
        kind = self.kinds[index]
        if kind == "Dropout":
            return pooling
        settings = self._module_settings(index)
        if kind == "MultiVectorMask":
            settings.choice("skiplist_words", [])
            settings.refuse_others("skiplist_tasks")
            return pooling
        feature = TOKEN_FEATURE if pooling.form == "tokens" else "sentence_embedding"
        acts_on = settings.get("module_input_name") or "sentence_embedding"
        require(acts_on == feature, f"{settings.file}: module_input_name={acts_on} is not supported, only {feature}")
        settings.choice("module_output_name", feature)
        if kind == "Normalize":
            settings.refuse_others()
            return replace(pooling, normalize=True)
        # A dense layer reads the whole vector, because `truncate_dim` applies only at the end.
        dense = _dense_config(settings, inputs=replace(pooling, truncate_dim=None).size(self.width))
        self._read_dense_weights(dense, len(pooling.dense), f"{self.paths[index]}/")
        return replace(pooling, dense=(*pooling.dense, dense))

    def _read_dense_weights(self, dense: DenseConfig, number: int, folder: str) -> None:
        shapes: dict[str, tuple[int, ...]] = {"linear.weight": (dense.outputs, dense.inputs)}
        if dense.bias:
            shapes["linear.bias"] = (dense.outputs,)
        if dense.residual and dense.inputs != dense.outputs:
            shapes["residual.weight"] = (dense.outputs, dense.inputs)
        tensors = self.repository.weights(folder)
        stored_shapes = {name: tensor.shape for name, tensor in tensors.items()}
        require(stored_shapes == shapes, f"the weights in {folder} must be {shapes}")
        for ours, theirs in DENSE_WEIGHTS.items():
            if theirs in tensors:
                self.result.params[f"dense.{number}.{ours}"] = tensors[theirs].T


def _kind(module: dict[str, Any]) -> str:
    """The class's name, or the whole path of a class from another package, whose code may do anything."""
    path = str(module["type"])
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _transformer_settings(repository: Repository) -> Settings:
    for name in TRANSFORMER_FILES:
        settings = repository.settings(name)
        if settings.values:
            return settings
    return Settings("", {})


def _pooling_mode(settings: Settings) -> str:
    """Our name for the pooling, from the key `pooling_mode` or from the older flags."""
    flagged = [mode for flag, mode in FLAGS.items() if settings.get(flag)]
    stored = settings.typed("pooling_mode", str | list) or flagged or "mean"
    modes = [stored] if isinstance(stored, str) else [str(mode) for mode in stored]
    require(set(modes) <= MODES.keys(), f"{settings.file}: pooling_mode={modes} is not among {list(MODES)}")
    return "+".join(MODES[mode] for mode in modes)


def _dense_config(settings: Settings, inputs: int) -> DenseConfig:
    by_class = {theirs.partition(".")[2]: ours for ours, theirs in ACTIVATIONS.items()}
    activation = settings.typed("activation_function", str, "torch.nn.Tanh")
    class_name = activation.rpartition(".")[2]
    known = activation.startswith("torch.") and class_name in by_class
    require(known, f"{settings.file}: activation_function={activation} is not supported, only {', '.join(by_class)}")
    dense = DenseConfig(
        inputs=inputs,
        outputs=settings.typed("out_features", int, 0),
        bias=settings.typed("bias", bool, True),
        activation=by_class[class_name],
        residual=settings.typed("use_residual", bool, False),
    )
    settings.refuse_others("in_features")
    return dense
