"""What the families with a SentencePiece vocabulary share."""

import base64
import json

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers


def rebuild_sentencepiece(backend: tokenizers.Tokenizer, prefix_space: bool) -> None:
    """Keeps only SentencePiece's own table of the normalizer, and splits at whitespace, as transformers does."""
    stored = json.loads(backend.to_str())["normalizer"] or {}
    tables = [
        step["precompiled_charsmap"] for step in stored.get("normalizers", [stored]) if "precompiled_charsmap" in step
    ]
    backend.normalizer = normalizers.Precompiled(base64.b64decode(tables[0])) if tables else None
    scheme = "always" if prefix_space else "never"
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.Metaspace(prepend_scheme=scheme)
