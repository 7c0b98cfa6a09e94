"""The tables and the plot of study.py."""

from pathlib import Path

import numpy as np

from downstream import gain, score

BUDGETS = (1 / 16, 1 / 4, 1.0)  # Each is a quarter of the next, which is the ratio that ELECTRA's claim is about.
UNTRAINED = "Untrained"
# For each arm, budget and task: the learning rate, and the points `[seeds, examples, 2]`.
Results = dict[tuple[str, float, str], tuple[float, np.ndarray]]
# The first arm, the arm that it is compared with, and the first one's share of the other's budget.
COMPARISONS = [
    ("Masking", "Next token", 1),
    ("Masking", "Next token, tuned two-sided", 1),
    ("ELECTRA", "Masking", 1),
    ("ELECTRA", "Masking", 1 / 4),
    ("Next token, then masking", "Masking", 1),
    ("Masking", UNTRAINED, 1),
]


def write_report(results: Results, arms: list[str], tasks: list[str], flops: float, out: Path) -> str:
    """Writes `study.md` and `study.svg`, and returns the first one's text."""

    def of(arm: str, budget: float, task: str) -> tuple[float, np.ndarray]:
        return results[arm, 0 if arm == UNTRAINED else budget, task]

    models = [(UNTRAINED, 0.0), *((arm, budget) for arm in arms for budget in BUDGETS)]
    scores = [[arm, f"{budget * flops:.3g}", *(_cell(*of(arm, budget, x)) for x in tasks)] for arm, budget in models]
    gains = []
    for first, second, share in COMPARISONS:
        title = first if share == 1 else f"{first} at a quarter"
        for budget in BUDGETS:
            if share * budget in BUDGETS:
                cells = [gain(of(first, share * budget, task)[1], of(second, budget, task)[1]) for task in tasks]
                gains.append([title, second, f"{budget * flops:.3g}", *cells])
    text = f"{_table(['Pre-training', 'FLOPs', *tasks], scores)}\n{_table(['Gain of', 'Over', 'FLOPs', *tasks], gains)}"
    (out / "study.md").write_text(text)
    _plot(results, arms, tasks, flops, out / "study.svg")
    return text


def _cell(rate: float, runs: np.ndarray) -> str:
    each = [score(rows) for rows in runs]
    spread = f" ({min(each):.1f} to {max(each):.1f})" if len(each) > 1 else ""
    return f"{score(runs):.1f}{spread} at {rate:g}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _plot(results: Results, arms: list[str], tasks: list[str], flops: float, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((3.2 * len(tasks), 3.8), layout="constrained")
    spent = [flops * budget for budget in BUDGETS]
    for axes, task in zip(figure.subplots(1, len(tasks)), tasks, strict=True):
        for arm in arms:
            axes.semilogx(spent, [score(results[arm, budget, task][1]) for budget in BUDGETS], "o-", label=arm)
        axes.axhline(score(results[UNTRAINED, 0, task][1]), color="grey", linestyle="--", label=UNTRAINED)
        axes.set(title=task, xlabel="Pre-training FLOPs")
        axes.set_xticks(spent, [f"{x:.3g}" for x in spent])
        axes.minorticks_off()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
