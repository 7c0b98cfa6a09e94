"""Made-up sequences."""

AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"


def random_sequence(rng, length, alphabet=AMINO_ACIDS):
    return "".join(rng.choices(alphabet, k=length))


def mutated(rng, sequence, share, alphabet=AMINO_ACIDS):
    """`sequence` with that share of its positions changed."""
    symbols = list(sequence)
    for place in rng.sample(range(len(symbols)), round(share * len(symbols))):
        symbols[place] = rng.choice(alphabet.replace(symbols[place], ""))
    return "".join(symbols)


def write_fasta(path, sequences):
    path.write_text("".join(f">s{number}\n{sequence}\n" for number, sequence in enumerate(sequences)))
    return str(path)
