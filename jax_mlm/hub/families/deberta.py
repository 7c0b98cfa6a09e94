"""DeBERTa-v2 and v3 (He et al., 2021, arXiv:2006.03654 and arXiv:2111.09543), which share one architecture."""

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from jax_mlm.hub.families.base import THEIR_ACTIVATIONS, Options
from jax_mlm.hub.families.bert import Bert
from jax_mlm.hub.families.sentencepiece import stored_table
from jax_mlm.hub.settings import Settings
from jax_mlm.models import Heads, ModelConfig, Params
from jax_mlm.text.batch import Vocabulary
from jax_mlm.text.tokenizer import pair_template
from jax_mlm.utils import require

# All released models have these settings, but they are not transformers' defaults.
_DISENTANGLED = {"relative_attention": True, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
# With legacy=false, the token head's weights have other names. This maps their beginnings to the usual ones.
_NEW_HEAD = {
    "lm_predictions.lm_head.bias": "cls.predictions.bias",
    "lm_predictions.lm_head.": "cls.predictions.transform.",
}


class Deberta(Bert):
    name = "deberta-v2"
    prefix = "DebertaV2"
    trunk = "deberta"
    classifier_activation = "gelu"
    pooler = False
    fixed = {name: value for name, value in Bert.fixed.items() if name not in ("convolution", "learned_positions")}
    fixed |= {"positions": "disentangled"}
    keys = Bert.keys | {
        "layers": ("num_hidden_layers", 24),
        "width": ("hidden_size", 1536),
        "heads": ("num_attention_heads", 24),
        "mlp_width": ("intermediate_size", 6144),
        "vocab_size": ("vocab_size", 128100),
        "token_types": ("type_vocab_size", 0),
        "norm_eps": ("layer_norm_eps", 1e-7),
        "learned_positions": ("position_biased_input", True),
        "relative_buckets": ("position_buckets", -1),
        "relative_max_distance": ("max_relative_positions", -1),
        "convolution": ("conv_kernel_size", 0),
    }
    assumed = Bert.assumed | {"pooler_hidden_act": "gelu", "conv_groups": 1, "z_steps": 0}
    harmless = Bert.harmless + " cls_dropout attention_head_size"  # The weights' shapes show a wrong size.
    tokenizer_classes = ("DebertaV2Tokenizer",)
    tokenizer_model = models.Unigram
    sentencepiece_file = "spm.model"
    special_tokens = {"bos": "[CLS]", "eos": "[SEP]"} | Bert.special_tokens
    body = Bert.body | {
        "encoder.relative_states": "encoder.rel_embeddings.weight",
        "encoder.relative_norm": "encoder.LayerNorm",
        "encoder.convolution.filter": "encoder.conv.conv.weight",
        "encoder.convolution.bias": "encoder.conv.conv.bias",
        "encoder.convolution.norm": "encoder.conv.LayerNorm",
        "encoder.layers.{}.attention.query": "encoder.layer.{}.attention.self.query_proj",
        "encoder.layers.{}.attention.key": "encoder.layer.{}.attention.self.key_proj",
        "encoder.layers.{}.attention.value": "encoder.layer.{}.attention.self.value_proj",
    }
    sequence = {"classifier.dense": "pooler.dense", "classifier.output": "classifier"}
    # The released files also hold pre-training's heads and position table, which transformers does not use.
    unused = r"pooler\..*|(lm|mask)_predictions\..*|embeddings\.(position_embeddings\._?|word_embeddings\._)weight"

    def is_nearest(self, config: ModelConfig, heads: Heads) -> bool:
        return config.positions == "disentangled"

    def import_options(self, theirs: Settings, ours: Options) -> Options:
        for key, value in _DISENTANGLED.items():
            require(theirs.get(key) == value, f"{theirs.file}: only {key}={value} is supported")
        terms = theirs.typed("pos_att_type", str | list, [])
        if isinstance(terms, str):
            terms = terms.lower().split("|")
        terms = sorted(str(term).strip() for term in terms)
        require(terms == ["c2p", "p2c"], f"{theirs.file}: only pos_att_type=p2c|c2p is supported")
        require(ours["relative_buckets"] > 0, f"{theirs.file}: position_buckets must be above 0")
        convolution_activation = theirs.get("conv_act", "tanh")
        if ours["convolution"]:
            require(convolution_activation == ours["activation"], f"{theirs.file}: conv_act must equal hidden_act")
        theirs.typed("legacy", bool)  # Reading it keeps it from being refused. `import_tensors` honours it later.
        return {"relative_max_distance": ours["max_positions"]} if ours["relative_max_distance"] < 1 else {}

    def import_tensors(self, theirs: Settings, tensors: Params) -> Params:
        if theirs.typed("legacy", bool, True):
            return tensors

        def renamed(name: str) -> str:
            for new, old in _NEW_HEAD.items():
                if name.startswith(new):
                    return name.replace(new, old)
            return name

        return {renamed(name): tensor for name, tensor in tensors.items()}

    def export_options(self, config: ModelConfig, heads: Heads, vocabulary: Vocabulary, theirs: Options) -> Options:
        return _DISENTANGLED | {"pos_att_type": ["p2c", "c2p"], "conv_act": THEIR_ACTIVATIONS[config.activation]}

    def rebuild_tokenizer(self, backend: tokenizers.Tokenizer, settings: Settings, roles: dict[str, str]) -> None:
        steps: list = []
        if settings.typed("do_lower_case", bool, False):
            steps.append(normalizers.Lowercase())
        strip = normalizers.Strip(left=False)
        if table := stored_table(backend):
            steps += [table, strip, normalizers.Replace(Regex(" {2,}"), " ")]
        else:
            steps += [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
        backend.normalizer = normalizers.Sequence(steps)

        scheme = "always" if settings.typed("add_prefix_space", bool, True) else "first"
        splits: list = []
        if settings.typed("split_by_punct", bool, False):
            splits.append(pre_tokenizers.Punctuation("isolated"))
        splits.append(pre_tokenizers.Metaspace(prepend_scheme=scheme))
        backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
        backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
        backend.post_processor = pair_template(backend, f"{roles['cls']} $A {roles['sep']}", f"$B:1 {roles['sep']}:1")
