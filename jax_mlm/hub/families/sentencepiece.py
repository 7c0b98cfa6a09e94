"""What the families with a SentencePiece vocabulary share."""

import base64
import json

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers


def stored_table(backend: tokenizers.Tokenizer) -> normalizers.Normalizer | None:
    """The step of the normalizer that holds SentencePiece's own table of replacements."""
    stored = json.loads(backend.to_str())["normalizer"] or {}
    for step in stored.get("normalizers", [stored]):
        if table := step.get("precompiled_charsmap"):
            return normalizers.Precompiled(base64.b64decode(table))
    return None


def rebuild_sentencepiece(backend: tokenizers.Tokenizer, prefix_space: bool) -> None:
    """Keeps only SentencePiece's own table of the normalizer, and splits at whitespace, as transformers does."""
    backend.normalizer = stored_table(backend)
    scheme = "always" if prefix_space else "never"
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
