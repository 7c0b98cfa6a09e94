"""T5 (Raffel et al., 2020, arXiv:1910.10683), with the gated MLP and untied output of its version 1.1."""

import tokenizers

from jax_mlm.hub.families.base import HARMLESS, THEIR_ACTIVATIONS, Family, Options, Pieces
from jax_mlm.hub.families.sentencepiece import rebuild_sentencepiece
from jax_mlm.hub.settings import Settings
from jax_mlm.models import Heads, ModelConfig
from jax_mlm.text.batch import Vocabulary
from jax_mlm.text.tokenizer import pair_template
from jax_mlm.utils import require

_ATTENTION = {"query": "q", "key": "k", "value": "v", "output": "o"}
_MLP = {"gate": "wi_0", "up": "wi_1", "down": "wo"}


def _stack(stack: str, branches: dict[str, str]) -> dict[str, str]:
    """The table of weights for the "encoder" or the "decoder". `branches` maps our parts of a layer to theirs."""
    names = {}
    for number, (branch, their_branch) in enumerate(branches.items()):
        ours = f"{stack}.layers.{{}}.{branch}"
        theirs = f"{stack}.block.{{}}.layer.{number}"
        linears = _MLP if branch == "mlp" else _ATTENTION
        for linear, their_linear in linears.items():
            names[f"{ours}.{linear}"] = f"{theirs}.{their_branch}.{their_linear}"
        names[f"{ours}_norm"] = f"{theirs}.layer_norm"
    names[f"{stack}.relative_bias"] = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    names[f"{stack}.final_norm"] = f"{stack}.final_layer_norm"
    return names


class T5(Family):
    name = "t5"
    prefix = "T5"
    trunk = ""
    init = "fan_in"
    fixed = {
        "positions": "relative",
        "norm": "rms",
        "norm_placement": "pre",
        "bias": False,
        "token_types": 0,
        "embedding_norm": False,
        "dropped_token": None,
        "scale_attention": False,
        "window": None,
        "causal": False,
    }
    keys = {
        "vocab_size": ("vocab_size", 32128),
        "layers": ("num_layers", 6),
        "decoder_layers": ("num_decoder_layers", None),
        "width": ("d_model", 512),
        "heads": ("num_heads", 8),
        "head_size": ("d_kv", 64),
        "mlp_width": ("d_ff", 2048),
        "norm_eps": ("layer_norm_epsilon", 1e-6),
        "relative_buckets": ("relative_attention_num_buckets", 32),
        "relative_max_distance": ("relative_attention_max_distance", 128),
        "dropout": ("dropout_rate", 0.1),
        "tied_output": ("tie_word_embeddings", True),
    }
    assumed = {"is_encoder_decoder": True, "is_decoder": False, "add_cross_attention": False, "pruned_heads": {}}
    harmless = HARMLESS + " n_positions"
    tokenizer_classes = ("T5Tokenizer",)
    tokenizer_model = tokenizers.models.Unigram
    sentencepiece_file = "spiece.model"
    special_tokens = {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}
    body = {"embeddings.tokens": "shared.weight", "output": "lm_head.weight"}
    body |= _stack("encoder", {"attention": "SelfAttention", "mlp": "DenseReluDense"})
    body |= _stack("decoder", {"attention": "SelfAttention", "cross": "EncDecAttention", "mlp": "DenseReluDense"})
    tied = {f"{name}.weight": "shared.weight" for name in ("encoder.embed_tokens", "decoder.embed_tokens", "lm_head")}
    unused = r".*EncDecAttention\.relative_attention_bias\.weight"

    def is_nearest(self, config: ModelConfig, heads: Heads) -> bool:
        return bool(config.decoder_layers)

    def sentencepiece_vocabulary(self, pieces: Pieces, settings: Settings) -> Pieces:
        sentinels = [f"<extra_id_{n}>" for n in range(settings.typed("extra_ids", int, 100))]
        settings.values.setdefault("additional_special_tokens", sentinels)
        return pieces + [(name, 0.0) for name in reversed(sentinels)]

    def rebuild_tokenizer(self, backend: tokenizers.Tokenizer, settings: Settings, roles: dict[str, str]) -> None:
        rebuild_sentencepiece(backend, prefix_space=True)
        backend.post_processor = pair_template(backend, f"$A {roles['eos']}", f"$B {roles['eos']}")

    def check_vocabulary(self, theirs: Settings, vocabulary: Vocabulary) -> None:
        theirs.choice("decoder_start_token_id", vocabulary.pad)

    def import_options(self, theirs: Settings, ours: Options) -> Options:
        mlp = theirs.typed("feed_forward_proj", str, "relu")
        activation = "gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-")
        # Our tied output is always scaled. So one that is tied but not scaled is imported as a copy of the embeddings.
        scaled = theirs.choice("scale_decoder_outputs", ours["tied_output"], False)
        return {
            "gated_mlp": theirs.typed("is_gated_act", bool, mlp.startswith("gated-")),
            "activation": theirs.typed("dense_act_fn", str, activation),
            "decoder_layers": ours["decoder_layers"] or ours["layers"],
            "tied_output": ours["tied_output"] and scaled,
            "attention_dropout": ours["dropout"],
        }

    def export_options(self, config: ModelConfig, heads: Heads, vocabulary: Vocabulary, theirs: Options) -> Options:
        activation = THEIR_ACTIVATIONS[config.activation]
        require(not config.gated_mlp or activation != "gelu", "model.activation=gelu has no equivalent in a gated T5")
        mlp = "gated-" + activation.removesuffix("_new") if config.gated_mlp else activation
        return {
            "feed_forward_proj": mlp,
            "is_encoder_decoder": True,
            "decoder_start_token_id": vocabulary.pad,
            "bos_token_id": None,
            "eos_token_id": vocabulary.eos,
        }

    def class_suffix(self, heads: Heads) -> str:
        return "ForConditionalGeneration"

    def weight_name(self, config: ModelConfig, name: str) -> str:
        return name if config.gated_mlp else name.replace(".wi_1", ".wi")
