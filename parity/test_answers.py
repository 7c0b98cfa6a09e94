"""Question answering against transformers: losses, gradients and spans."""

import jax
import numpy as np
import pytest
import torch
import transformers as hf

from jax_mlm import load
from jax_mlm.hub.families.base import FAMILIES
from jax_mlm.hub.importing import import_model
from jax_mlm.hub.weights import export_weights
from jax_mlm.models.pretrained import model_def_of
from jax_mlm.objectives import TaskSpec, objective_class
from jax_mlm.text.examples import DatasetStats, Question
from random_models import CASES, TOKENIZER, reloaded, saved

SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
FAMILY_CASES = ["bert", "distilbert", "roberta", "mpnet", "deberta v3", "electra discriminator", "modernbert"]
FILLER = "The committee read the letters, and agreed that the report was too long. "
STORY = "Zoë opened her café in Malmö in 1998.  It hasn't closed since, and it now employs 1,200 people. "


@pytest.mark.parametrize("case", FAMILY_CASES)
def test_the_loss_and_every_gradient_match_for_packed_windows(case, tmp_path):
    other, options = CASES[case]
    cls = getattr(hf, other.__name__.partition("For")[0] + "ForQuestionAnswering")
    theirs = saved(cls, options, tmp_path / "theirs")
    ours = import_model(str(tmp_path / "theirs"))
    kind = objective_class("qa")
    spec = TaskSpec(DatasetStats(), 3, ours.heads.classifier)
    task = kind(kind.Config(), ours.config, ours.tokenizer.vocabulary, 64, spec)
    ids = np.random.default_rng(0).integers(104, TOKENIZER.vocabulary.size, 100)
    examples = [
        Question([ids[:20], ids[90:95], ids[7:10]], ["7"]),
        Question([ids[20:35], ids[95:]]),
        Question([ids[:90], ids[90:94], ids[80:81]], ["80"]),  # Its three windows begin at 0, 28 and 33.
    ]
    sequences, arrays = task.encode(examples)
    assert arrays["target"].tolist() == [[14, 16], [0, 0], [0, 0], [58, 58], [53, 53]]

    expected = 0
    for sequence, (start, end) in zip(sequences, arrays["target"].tolist(), strict=True):
        inputs = {"input_ids": torch.tensor(sequence.ids[None]).long()}
        if ours.config.token_types > 1:
            inputs["token_type_ids"] = (torch.arange(len(sequence.ids))[None] >= sequence.second).long()
        ends = {"start_positions": torch.tensor([start]), "end_positions": torch.tensor([end])}
        expected += theirs(**inputs, **ends).loss / len(sequences)
    expected.backward()

    batch = task.collate(examples)
    assert len(batch["tokens"]) < len(sequences)

    def our_loss(params):
        model = model_def_of(ours.config, ours.heads).bind(params)
        return task.losses(model, batch, None, False)[0]["windows"] / batch["scored"].sum()

    loss, grads = jax.jit(jax.value_and_grad(our_loss))(ours.params)
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    found = export_weights(FAMILIES[ours.family], ours.config, ours.heads, grads)
    parameters = dict(theirs.named_parameters())
    assert found.keys() == parameters.keys()
    for name, gradient in found.items():
        np.testing.assert_allclose(gradient, parameters[name].grad.numpy(), atol=1e-4, err_msg=name)

    loaded = load(tmp_path / "theirs", dtype="float32")
    logits = loaded._runner.logits_at([sequence], [np.arange(len(sequence.ids))], 64, classify=True)
    np.testing.assert_allclose(logits[:, 1], theirs(**inputs).end_logits[0].detach(), atol=1e-4)
    loaded.export(tmp_path / "back")
    torch.testing.assert_close(reloaded(cls, tmp_path / "back")(**inputs).end_logits, theirs(**inputs).end_logits)


def plain_answer(model, tokenizer, question, context, length):
    """The best span of up to 30 tokens in any of the tokenizer's own overlapping windows."""
    overlap = (length - 3 - len(tokenizer.tokenize(question)) + 1) // 2
    options = {"return_overflowing_tokens": True, "return_offsets_mapping": True, "stride": overlap}
    windows = tokenizer(question, context, truncation="only_second", max_length=length, **options)
    spans = []
    for number, (ids, offsets) in enumerate(zip(windows["input_ids"], windows["offset_mapping"], strict=True)):
        with torch.no_grad():
            output = model(torch.tensor([ids]))
        starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
        inside = [place for place, text in enumerate(windows.sequence_ids(number)) if text == 1]
        spans += [
            (starts[a] + ends[b], offsets[a][0], offsets[b][1]) for a in inside for b in inside if 0 <= b - a < 30
        ]
    return max(spans)[1:]


def test_a_released_model_gives_the_spans_of_a_plain_decoding():
    ours = load(SQUAD, dtype="float32")
    ours.max_length = 64
    theirs = hf.AutoModelForQuestionAnswering.from_pretrained(SQUAD), hf.AutoTokenizer.from_pretrained(SQUAD)
    truth = {"Who opened the café?": "Zoë", "When did it open?": "1998", "How many people work there?": "1,200"}
    for context in (STORY, FILLER * 6 + STORY + FILLER * 3):
        found = ours.answer(list(truth), context)
        assert [answer.text for answer in found] == list(truth.values())
        assert [(x.start, x.end) for x in found] == [plain_answer(*theirs, x, context, 64) for x in truth]
