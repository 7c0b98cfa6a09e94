"""Words and sentences in many scripts."""

import pytest

from jax_mlm.data.readers.cloze import cloze_pairs
from jax_mlm.text.words import folded, sentences_of, tagged_word_spans, words_of


@pytest.mark.parametrize(
    ("one", "other"),
    [("STRASSE", "Straße"), ("İzmir", "izmir"), ("ΟΔΟΣ", "οδος"), ("cafe\u0301", "café"), ("co\u00adop  ｘ", "coop x")],
)
def test_folding_joins_the_spellings_of_a_text(one, other):
    assert folded(one) == folded(other)


@pytest.mark.parametrize(
    "sentences",
    [
        ["It costs 3.5 euros. ", "Really? ", "Yes."],
        ["यह घर है। ", "वह कौन है?"],
        ["من أنت؟ ", "أنا هنا."],
        ["他说：「你好。」", "她笑了！", "真的"],
        ["วันนี้อากาศดีมากและท้องฟ้าแจ่มใส สมชาย ", "พรุ่งนี้เราจะไปเที่ยวทะเลด้วยกัน"],
    ],
)
def test_sentences(sentences):
    assert sentences_of("".join(sentences)) == [sentence.strip() for sentence in sentences]


def test_words_keep_their_marks_and_need_no_spaces():
    expected = ["Don't", ",", "हिन्दी", "😀", "ฉัน", "ชอบ", "กิน", "ข้าว", "我", "喜欢"]
    assert words_of("Don't, हिन्दी 😀 ฉันชอบกินข้าว 我喜欢") == expected
    text = "😀 U.S. 北京 ฉันชอบ हिन्दी"
    assert [text[slice(*span)] for span in tagged_word_spans(text)] == [*"😀U.S.北京", "ฉัน", "ชอบ", "हिन्दी"]


def test_a_lone_sentence_without_spaces_is_cut_into_a_pair():
    text = "他们昨天在北京的一家小饭馆里吃了很多好吃的东西"
    [(halves, _)] = cloze_pairs(text)
    assert "".join(halves) == text
    assert min(map(len, halves)) > 5
