"""Scores substitutions by masked marginals (Meier et al., 2021, doi:10.1101/2021.07.09.450648).

With its site masked, a substitution scores log p(mutant) - log p(wild type). Several substitutions score their sum.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.inference.scoring import check_predicts_tokens, masked_window
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils import InputError, require

SITES_AT_ONCE = 1024
AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"
BASES = "ACGTU"
_SUBSTITUTION = re.compile(r"([A-Z])(-?[0-9]{1,9})([A-Z])")
_SEPARATOR = re.compile(r"[:;,/+\s]+")


class Substitution(NamedTuple):
    site: int  # From 0.
    mutant: int  # A token's id.


def score_mutations(
    runner: InferenceRunner, sequence: str, mutations: Sequence[str], first: int, limit: int
) -> list[float]:
    """Each site takes one forward pass, in which the model reads at most `limit` tokens around it."""
    model = runner.model
    check_predicts_tokens(model)
    tokenizer = model.tokenizer
    is_suitable = tokenizer.is_character_level and not model.config.causal
    require(is_suitable, f"{model.name} is not a masked model with one token for each residue")
    residues = residues_of(sequence)
    ids = np.array(
        [
            _id_of(tokenizer, residue, f"the sequence has {residue!r} at {number}")
            for number, residue in enumerate(residues, first)
        ]
    )
    parsed = [_substitutions(tokenizer, mutation, residues, first) for mutation in mutations]

    sites = sorted({site for substitutions in parsed for site, _ in substitutions})
    logits: dict[int, np.ndarray] = {}
    for start in range(0, len(sites), SITES_AT_ONCE):
        chunk = sites[start : start + SITES_AT_ONCE]
        copies, positions = zip(
            *(masked_window(tokenizer.vocabulary, limit, ids, site, site + 1) for site in chunk), strict=True
        )
        logits.update(zip(chunk, runner.logits_at(copies, positions, limit, classify=False), strict=True))
    # The softmax's denominator cancels, so the logits serve as log-probabilities.
    return [float(sum(logits[site][mutant] - logits[site][ids[site]] for site, mutant in own)) for own in parsed]


def residues_of(sequence: str) -> str:
    """A sequence as it may be pasted: in any case, and with spaces or line breaks."""
    residues = "".join(sequence.split()).upper()
    require(residues, "the sequence is empty")
    require(not residues.startswith(">"), "give the sequence alone, without its FASTA header")
    require(not {"-", "."} & set(residues), "the sequence has gaps. Remove them, and number the residues that remain")
    return residues


def is_mutation(text: str) -> bool:
    return all(map(_SUBSTITUTION.fullmatch, _parts(text)))


def single_substitutions(tokenizer: Tokenizer, sequence: str, first: int) -> list[str]:
    """Each residue's change to each other amino acid or base that the model knows."""
    is_of_proteins = tokenizer.id("L") is not None  # The commonest amino acid, and no code for a base.
    letters = [letter for letter in (AMINO_ACIDS if is_of_proteins else BASES) if tokenizer.id(letter) is not None]
    numbered = enumerate(residues_of(sequence), first)
    return [f"{residue}{number}{letter}" for number, residue in numbered for letter in letters if letter != residue]


def _parts(mutation: str) -> list[str]:
    return _SEPARATOR.split(mutation.strip().upper())


def _substitutions(tokenizer: Tokenizer, mutation: str, residues: str, first: int) -> list[Substitution]:
    last = first + len(residues) - 1
    substitutions = []
    for part in _parts(mutation):
        match = _SUBSTITUTION.fullmatch(part)
        if not match:
            raise InputError(
                f"the mutation {mutation[:100]!r} is not a substitution such as H24C, or several as in H24C:P25A"
            )
        wild_type, number, mutant = match[1], int(match[2]), match[3]
        advice = f"Its residues are numbered from {first} to {last}; set --first (`first` in Python) if that is wrong"
        require(first <= number <= last, f"the mutation {mutation} is outside the sequence. {advice}")
        found = residues[number - first]
        require(
            found == wild_type,
            f"the mutation {mutation} does not match the sequence, which has {found} at {number}. {advice}",
        )
        substitutions.append(
            Substitution(number - first, _id_of(tokenizer, mutant, f"the mutation {mutation} has {mutant!r}"))
        )
    is_distinct = len({site for site, _ in substitutions}) == len(substitutions)
    require(is_distinct, f"the mutation {mutation} changes one site twice")
    return substitutions


def _id_of(tokenizer: Tokenizer, symbol: str, where: str) -> int:
    number = tokenizer.id(symbol)
    if number is None:
        raise InputError(f"{where}, which the model does not know")
    return number
