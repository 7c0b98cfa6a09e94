"""RoBERTa (Liu et al., 2019, arXiv:1907.11692) and XLM-RoBERTa (Conneau et al., 2020, arXiv:1911.02116)."""

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from jax_mlm.hub.families.base import Options, Pieces
from jax_mlm.hub.families.bert import Bert
from jax_mlm.hub.families.sentencepiece import rebuild_sentencepiece
from jax_mlm.hub.settings import Settings
from jax_mlm.models import Heads, ModelConfig, Params, Pretrained
from jax_mlm.text.batch import Vocabulary
from jax_mlm.text.tokenizer import pair_template
from jax_mlm.utils import require


def roberta_template(
    backend: tokenizers.Tokenizer, roles: dict[str, str], trim_offsets: bool, add_prefix_space: bool
) -> processors.PostProcessor:
    """The step that puts the special tokens around a text or a pair."""
    ids = backend.get_vocab()
    sep, cls = roles["sep"], roles["cls"]
    return processors.RobertaProcessing((sep, ids[sep]), (cls, ids[cls]), trim_offsets, add_prefix_space)


class Roberta(Bert):
    """RoBERTa's position table begins with unused rows: the first position is the padding id plus 1."""

    name = "roberta"
    prefix = "Roberta"
    trunk = "roberta"
    token_activation = "gelu"
    fixed = {name: value for name, value in Bert.fixed.items() if name != "position_offset"}
    tokens = {
        "token_head.dense": "lm_head.dense",
        "token_head.norm": "lm_head.layer_norm",
        "token_head.bias": "lm_head.bias",
    }
    sequence = {"classifier.dense": "classifier.dense", "classifier.output": "classifier.out_proj"}
    tied = {"lm_head.decoder.weight": "embeddings.word_embeddings.weight", "lm_head.decoder.bias": "lm_head.bias"}
    tokenizer_classes = ("RobertaTokenizer",)
    inputs = ()
    tokenizer_model: type = models.BPE
    special_tokens = {
        "bos": "<s>",
        "eos": "</s>",
        "unk": "<unk>",
        "sep": "</s>",
        "pad": "<pad>",
        "cls": "<s>",
        "mask": "<mask>",
    }

    def rebuild_tokenizer(self, backend: tokenizers.Tokenizer, settings: Settings, roles: dict[str, str]) -> None:
        add_prefix_space = settings.typed("add_prefix_space", bool, False)
        trim_offsets = settings.typed("trim_offsets", bool, True)
        backend.normalizer = None
        backend.model.dropout = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
        backend.decoder = decoders.ByteLevel()
        backend.post_processor = roberta_template(backend, roles, trim_offsets, add_prefix_space)

    def is_nearest(self, config: ModelConfig, heads: Heads) -> bool:
        return type(self) is Roberta and self.is_plain(config, heads) and config.position_offset > 0

    def check_vocabulary(self, theirs: Settings, vocabulary: Vocabulary) -> None:
        """transformers gives no position to a token with the id `pad_token_id`, and we give every token one."""
        pad = theirs.typed("pad_token_id", int, 1)
        require(pad == vocabulary.pad, f"{theirs.file}: pad_token_id is {pad}, but the tokenizer's is {vocabulary.pad}")

    def import_options(self, theirs: Settings, ours: Options) -> Options:
        offset = theirs.typed("pad_token_id", int, 1) + 1
        return {"position_offset": offset, "max_positions": ours["max_positions"] - offset}

    def export_options(self, config: ModelConfig, heads: Heads, vocabulary: Vocabulary, theirs: Options) -> Options:
        return {"max_position_embeddings": config.max_positions + vocabulary.pad + 1}

    def export_params(self, model: Pretrained) -> Params:
        """Moves the position table, so that its first used row is the padding id plus 1."""
        shift = model.tokenizer.vocabulary.pad + 1 - model.config.position_offset
        table = model.params["embeddings.positions"]
        table = np.pad(table, ((shift, 0), (0, 0))) if shift > 0 else table[-shift:]
        return model.params | {"embeddings.positions": table}


class XlmRoberta(Roberta):
    name = "xlm-roberta"
    prefix = "XLMRoberta"
    tokenizer_classes = ("XLMRobertaTokenizer",)
    tokenizer_model = models.Unigram
    sentencepiece_file = "sentencepiece.bpe.model"

    def sentencepiece_vocabulary(self, pieces: Pieces, settings: Settings) -> Pieces:
        first = [(name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>")]
        return [*first, *pieces[3:], ("<mask>", 0.0)]  # SentencePiece's first three are <unk>, <s> and </s>.

    def rebuild_tokenizer(self, backend: tokenizers.Tokenizer, settings: Settings, roles: dict[str, str]) -> None:
        rebuild_sentencepiece(backend, settings.typed("add_prefix_space", bool, True))
        bos, eos = roles["bos"], roles["eos"]
        backend.post_processor = pair_template(backend, f"{bos} $A {eos}", f"{eos} $B {eos}")
