import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from helpers import pieces, sentences, settings, tokenizer_of, weights
from jax_mlm import InputError, load, train
from jax_mlm.text.new_tokens import with_new_tokens
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.training.setup.new_vocabulary import old_spellings
from jax_mlm.utils.storage import as_path

OLD_TEXT = [*sentences(50), "abcdefghijklmnopqrstuvwxyz ABC zyxwvutsrqponmlkjihgfedcba"]
NEW_TEXT = ["The cat has hepatitis and the owl has nephritis."] * 5 + ["The dog has hepatitis."] * 5
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]


def old_tokenizer(kind):
    """Its mask token lies past the model's own table, as in several released tokenizers."""
    if kind == "BPE":
        return tokenizer_of(OLD_TEXT, 420)
    backend = tokenizers.Tokenizer(models.WordPiece() if kind == "WordPiece" else models.Unigram())
    if kind == "WordPiece":
        backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.BertPreTokenizer()
        backend.decoder, trainer = (
            decoders.WordPiece(),
            trainers.WordPieceTrainer(special_tokens=SPECIAL, vocab_size=110),
        )
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.UnigramTrainer(special_tokens=SPECIAL, unk_token="[UNK]")
    backend.train_from_iterator(OLD_TEXT, trainer)
    backend.add_special_tokens(["[MASK]"])
    return Tokenizer(backend)


@pytest.mark.parametrize("kind", ["BPE", "WordPiece", "Unigram"])
def test_new_tokens_shorten_the_text_and_change_no_old_id(kind):
    old = old_tokenizer(kind)
    new, text = with_new_tokens(old, pieces(NEW_TEXT), 5), "the cow has hepatitis"
    assert old.backend.get_vocab().items() < new.backend.get_vocab().items()
    assert (new.vocabulary.size, new.vocabulary.mask) == (old.vocabulary.size + 5, old.vocabulary.mask)
    [before], [after] = old.encode([text]), new.encode([text])
    assert len(after) < len(before) and new.decode(after) == old.decode(before)
    spellings = old_spellings(old, new)
    assert all(spellings[number] == [number] for number in range(old.vocabulary.size))
    assert old.decode([piece for number in after for piece in spellings[number]]) == old.decode(before)
    from_one_word = with_new_tokens(old, pieces(["hepatitis"]), 5)
    assert from_one_word.vocabulary.size == old.vocabulary.size


@pytest.mark.parametrize(("source", "target"), [("BPE", "WordPiece"), ("WordPiece", "BPE"), ("WordPiece", "Unigram")])
def test_another_tokenizers_tokens_are_spelled_with_the_old_ones(source, target):
    old, new = old_tokenizer(source), old_tokenizer(target)
    spellings = old_spellings(old, new)
    [ids] = new.encode(["the cat purrs in the kitchens"])
    spelled = old.decode([piece for number in ids for piece in spellings.get(number, ())])  # A lone space has none.
    assert spelled.replace("#", "").replace(" ", "") == "thecatpurrsinthekitchens"
    assert spellings[new.vocabulary.mask] == [old.vocabulary.mask] and spellings[new.vocabulary.pad] == [0]


def test_a_cased_model_spells_a_new_token_with_its_capitals():
    old = tokenizer_of(["tiger tiger"] * 5, 420)
    new = with_new_tokens(old, pieces(["Tiger"] * 5), 9)
    assert old.decode(old_spellings(old, new)[new.id("Tiger")]) == "Tiger"


@pytest.mark.long
def test_a_run_adds_tokens_resumes_and_moves_to_another_tokenizer(finished, tmp_path, run_json):
    (tmp_path / "new.txt").write_text("\n".join(f"{text} {n}" for n, text in enumerate(NEW_TEXT * 3)))
    start = {"init_from": finished.folder, "optimizer__learning_rate": 0, "train__steps": 1, "data__holdout": 0}
    overrides = settings(tmp_path / "new.txt", tmp_path / "run", data__add_tokens=20, **start)
    run = train("continue", overrides | {"train.device_tokens": 512})
    old, new = load(finished).tokenizer, load(run).tokenizer
    [word], pieces = (side.encode(" hepatitis", add_special_tokens=False).ids for side in (new, old))
    before, after = weights(finished), weights(run)
    for name in ("embeddings.tokens", "token_head.bias"):
        np.testing.assert_array_equal(after[name][: old.get_vocab_size()], before[name][: old.get_vocab_size()])
        np.testing.assert_allclose(after[name][word], before[name][pieces].mean(0), atol=1e-6)
    assert train("continue", overrides | {"train.device_tokens": 512}).step == 1
    run_json("export", run.folder, tmp_path / "out")
    assert load(tmp_path / "out").tokenizer.get_vocab() == new.get_vocab()

    old_tokenizer("WordPiece").save(as_path(tmp_path / "other"))
    moved = train(
        "continue", settings(tmp_path / "new.txt", tmp_path / "moved", data__tokenizer=tmp_path / "other", **start)
    )
    rows = [weights(run)["embeddings.tokens"][load(run).tokenizer.encode("a cat").ids[-2]] for run in (moved, finished)]
    np.testing.assert_array_equal(*rows)
    with pytest.raises(InputError, match="extends the tokenizer of init_from"):
        train(None, settings(tmp_path / "new.txt", tmp_path / "none", data__add_tokens=3))
