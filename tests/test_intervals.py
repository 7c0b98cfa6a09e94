import numpy as np
import pytest
from scipy import stats

from jax_mlm.intervals import GroupOutcomes, means, with_bounds
from jax_mlm.metrics import class_outcomes, names_entities, score_outcomes, tag_outcomes, why_no_entities


@pytest.mark.parametrize(("count", "accuracy"), [(9, 0.9), (40, 0.7), (300, 0.95)])
def test_an_interval_covers_the_true_accuracy_about_95_times_in_100(count, accuracy):
    covered = np.random.default_rng(0).binomial(count, accuracy, 2000)
    intervals = {n: means(["accuracy"], np.arange(count) < n).with_intervals() for n in set(covered)}
    assert np.mean([intervals[n]["accuracy_low"] <= accuracy <= intervals[n]["accuracy_high"] for n in covered]) >= 0.92


def test_a_rare_class_is_judged_by_its_own_examples():
    truth = np.arange(1000) < 5
    found = class_outcomes(truth.astype(int), truth.astype(int), "ab").with_intervals()
    tags = [["B-X"]] * 5 + [["O"]] * 500
    entities = tag_outcomes(tags, (tag for [tag] in tags), ["B-X", "O"]).with_intervals()
    wilson = stats.binomtest(5, 5).proportion_ci(method="wilson").low
    assert found["f1_low"] == entities["entity_recall_low"] == pytest.approx(wilson, abs=1e-3)


def test_large_samples_give_scipys_intervals():
    random = np.random.default_rng(0)
    truth = random.integers(2, size=2000)
    found = class_outcomes(truth, truth ^ (random.random(2000) < 0.2), "ab").with_intervals()
    expected = stats.binomtest(round(found["accuracy"] * 2000), 2000).proportion_ci()
    assert (found["examples"], found["accuracy_low"], found["accuracy_high"]) == pytest.approx(
        (2000, *expected), abs=2e-3
    )
    x, noise = random.normal(size=(2, 1000))
    found = score_outcomes(x, x + noise).with_intervals()
    expected = stats.pearsonr(x, x + noise).confidence_interval()
    assert (found["pearson_low"], found["pearson_high"]) == pytest.approx(expected, abs=6e-3)
    assert found["spearman"] == pytest.approx(stats.spearmanr(x, x + noise)[0])


def by_group(losses):
    return GroupOutcomes({"loss": losses.mean()}, [{"loss": np.delete(losses, n).mean()} for n in range(len(losses))])


def test_a_paired_interval_is_that_of_the_paired_t_test():
    random = np.random.default_rng(0)
    a = random.uniform(0.2, 0.8, 2000)
    b = a + random.normal(0.005, 0.08, 2000)
    found = means(["ndcg"], b).gain_over(means(["ndcg"], a), "ndcg")
    assert found == pytest.approx(stats.ttest_rel(b, a).confidence_interval(), abs=4e-4)
    found = by_group(b[:8]).gain_over(by_group(a[:8]), "loss")
    assert found == pytest.approx(stats.ttest_rel(b[:8], a[:8]).confidence_interval())


@pytest.mark.parametrize("count", [3, 9, 20])
def test_two_equally_good_models_are_rarely_told_apart(count):
    wins, losses, _ = np.random.default_rng(0).multinomial(count, [0.15, 0.15, 0.7], 300).T
    places = np.arange(count)
    differs = {}
    for won, lost in set(zip(wins, losses, strict=True)):
        a = means(["accuracy"], places >= won)
        b = means(["accuracy"], places < count - lost)
        low, high = b.gain_over(a, "accuracy")
        differs[won, lost] = not low <= 0 <= high
    assert np.mean([differs[pair] for pair in zip(wins, losses, strict=True)]) <= 0.07


def test_the_jackknife_of_a_mean_is_students_interval():
    groups = np.random.default_rng(0).normal(5, 1, 8)
    found = by_group(groups).with_intervals()
    assert (found["loss_low"], found["loss_high"]) == pytest.approx(stats.ttest_1samp(groups, 0).confidence_interval())
    assert with_bounds({"n": 3, "f1": 0.5, "f1_low": 0.25, "f1_high": 0.75}) == {
        "n": "3",
        "f1": "0.5000 (0.2500 to 0.7500)",
    }


@pytest.mark.parametrize(
    "scheme",
    ["B-X I-X I-X B-X", "B-X M-X E-X S-X", "B-X I-X L-X U-X", "B_X M_X E_X W_X", "X-B X-I X-I X-B", "b-X i-X i-X b-X"],
)
def test_every_scheme_gives_the_same_entity_scores(scheme):
    truth = [*scheme.split(), "O"]
    found = tag_outcomes([truth], [*truth[:3], "O", "O"], truth).metrics
    assert (found["entity_precision"], found["entity_recall"]) == (1, 0.5) and not why_no_entities(truth)


def test_tags_that_give_no_entities_get_a_note_only_if_they_might():
    assert "'PER'" in why_no_entities(["O", "PER"])[0] and why_no_entities(["0", "1"])
    assert not names_entities(["NOUN", "VERB", "X"]) and not why_no_entities(["NOUN", "VERB", "X"])
