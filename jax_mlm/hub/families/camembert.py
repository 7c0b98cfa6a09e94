"""CamemBERT (Martin et al., 2020, arXiv:1911.03894). It is RoBERTa with its own order of special tokens."""

from jax_mlm.hub.families.base import Pieces
from jax_mlm.hub.families.roberta import XlmRoberta
from jax_mlm.hub.settings import Settings


class Camembert(XlmRoberta):
    name = "camembert"
    prefix = "Camembert"
    tokenizer_classes = ("CamembertTokenizer",)

    def sentencepiece_vocabulary(self, pieces: Pieces, settings: Settings) -> Pieces:
        first = [(name, 0.0) for name in ("<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>")]
        return [*first, ("<unk>NOTUSED", -100.0), *pieces[1:], ("<mask>", 0.0)]
