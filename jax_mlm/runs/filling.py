"""Filling gaps: an encoder's masks, and an encoder-decoder's sentinels and free output."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_mlm.errors import require
from jax_mlm.hub.pretrained import Pretrained
from jax_mlm.models.params import Blueprint, Params
from jax_mlm.runs.inference import bucket

GENERATION_ROWS = 16
MAX_SPAN = 12


@dataclass(frozen=True)
class Candidate:
    """A token for a gap, with its probability.

    `text` is all that fills the gap: the token, and for an encoder-decoder the rest of its greedy span.
    """

    token_id: int
    token: str
    score: float
    text: str


def visible(text: str) -> str:
    """For display, where white space alone would show as nothing."""
    return text if text.strip() else repr(text)


class Filler:
    def __init__(self, pretrained: Pretrained, blueprint: Blueprint, params: Params) -> None:
        self.pretrained, self.params, self.tokenizer = pretrained, params, pretrained.tokenizer
        vocabulary = self.vocabulary = pretrained.tokenizer.vocabulary

        def at_masks(params: Params, tokens: jax.Array, segments: jax.Array, keep: jax.Array) -> jax.Array:
            module = blueprint.bind(params)
            return jax.nn.softmax(module.logits(module(tokens, segments, keep=keep)))[0]

        def after(params: Params, tokens: jax.Array, segments: jax.Array, previous: jax.Array, at: int) -> jax.Array:
            module = blueprint.bind(params)
            return jax.nn.softmax(module.logits(module.decode(module(tokens, segments), segments, previous)[0, at]))

        def generate(params: Params, tokens: jax.Array, segments: jax.Array, forced: jax.Array) -> jax.Array:
            return blueprint.bind(params).generate(tokens, segments, forced, vocabulary.pad, vocabulary.eos)

        self._at_masks, self._after, self._generate = jax.jit(at_masks), jax.jit(after), jax.jit(generate)

    def fill(self, text: str, top_k: int) -> list[list[Candidate]]:
        config, name = self.pretrained.config, self.pretrained.name
        require(top_k >= 1, f"top_k must be at least 1, got {top_k}")
        require(not config.causal, f"{name} predicts next tokens, so it cannot fill masks")
        require(
            config.decoder_layers or self.pretrained.heads.tokens,
            f"{name} has no masked-token head, so it cannot fill masks",
        )
        ids = self.tokenizer.backend.encode(self._own_masks(text)).ids
        gaps = self.vocabulary.sentinels if config.decoder_layers else [self.vocabulary.mask]
        places = [place for place, token in enumerate(ids) if token in gaps]
        require(places, "the text has nothing to fill: write [MASK] where a word is missing")
        require(
            len(ids) <= config.max_positions,
            f"the text has {len(ids):,} tokens, and the model takes {config.max_positions:,}",
        )
        if config.decoder_layers:
            return self._fill_spans(ids, [ids[place] for place in places], top_k)
        keep = _padded([places], bucket(len(places)), -1)
        chances = np.asarray(self._at_masks(self.params, *self._rows([ids]), keep))[: len(places)]
        return [[self._candidate([token], row) for token in self._best(row, top_k)] for row in chances]

    def _own_masks(self, text: str) -> str:
        """Writes either usual mask as this model's own, or as sentinels that the text has not used."""
        sentinels = (name for n in itertools.count() if (name := f"<extra_id_{n}>") not in text)
        own = (
            sentinels
            if self.pretrained.config.decoder_layers
            else itertools.repeat(self.tokenizer.roles.get("mask", ""))
        )
        text = re.sub(r"\[MASK\]|<mask>", lambda _: next(own), text)
        return re.sub(r"\s+(?=<extra_id_\d+>)", "", text)  # Some tokenizers would make a token of that space.

    def _best(self, chances: np.ndarray, count: int) -> list[int]:
        order = np.argsort(-chances[: self.vocabulary.size], kind="stable")
        return order[~np.isin(order, self.vocabulary.sentinels)][:count].tolist()

    def _candidate(self, span: list[int], chances: np.ndarray) -> Candidate:
        token, text = (self.tokenizer.decode(ids) for ids in (span[:1], span))
        return Candidate(span[0], token.strip() or token, float(chances[span[0]]), text.strip() or text)

    def _rows(self, texts: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        length = bucket(max(map(len, texts)), self.pretrained.config.max_positions)
        return _padded(texts, length, self.vocabulary.pad), _padded([[1] * len(ids) for ids in texts], length, 0)

    def _fill_spans(self, ids: list[int], sentinels: list[int], top_k: int) -> list[list[Candidate]]:
        """Each gap is filled after the best spans of the gaps before it."""
        pad, written, results = self.vocabulary.pad, [], []
        steps = bucket(len(sentinels) * (MAX_SPAN + 1) + 1)
        for sentinel in sentinels:
            written.append(sentinel)
            previous = _padded([[pad, *written]], steps, pad)
            chances = np.asarray(self._after(self.params, *self._rows([ids]), previous, len(written)))
            forced = _padded([[*written, first] for first in self._best(chances, top_k)], steps, -1)
            forced[:, len(written) + MAX_SPAN] = self.vocabulary.eos
            outputs = np.asarray(self._generate(self.params, *self._rows([ids] * len(forced)), forced))
            spans = [
                [first, *itertools.takewhile(lambda token: token not in self.vocabulary.special, rest)]
                for first, *rest in outputs[:, len(written) :].tolist()
            ]
            results.append([self._candidate(span, chances) for span in spans])
            written += [token for token in spans[0] if token not in self.vocabulary.special]
        return results

    def generate(self, texts: Sequence[Any], max_tokens: int) -> list[str]:
        order, outputs = sorted(range(len(texts)), key=lambda i: len(texts[i])), [""] * len(texts)
        rows = 1 if len(texts) == 1 else GENERATION_ROWS
        for start in range(0, len(order), rows):
            chosen = order[start : start + rows]
            inputs = self._rows([texts[i] for i in chosen] + [[]] * (rows - len(chosen)))
            generated = np.asarray(self._generate(self.params, *inputs, np.full((rows, max_tokens), -1, np.int32)))
            for i, ids in zip(chosen, generated.tolist(), strict=False):
                outputs[i] = self.tokenizer.decode(
                    t for t in ids if t not in (self.vocabulary.pad, self.vocabulary.eos)
                ).strip()
        return outputs


def _padded(rows: Sequence[Any], length: int, fill: int) -> np.ndarray:
    return np.array([[*row, *[fill] * (length - len(row))] for row in rows], np.int32)
