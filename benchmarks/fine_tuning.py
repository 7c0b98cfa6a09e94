"""Fine-tuning a small BERT at batch 32, beside a plain transformers loop with dynamic padding and fused AdamW.

    python benchmarks/fine_tuning.py classify SST2_TRAIN SST2_DEV     # 1 epoch at 2e-4
    python benchmarks/fine_tuning.py tag EWT_TRAIN EWT_DEV            # 2 epochs at 3e-4

The clock runs from after the imports to the last validation, over loading, tokenizing and compiling. Ours also
validates six times and writes checkpoints; the peer validates once and writes nothing.
"""

import argparse
import tempfile
import time
from functools import partial
from typing import Any

from harness import Figures, compare, parser_for, torch_update

MODEL, BATCH = "google/bert_uncased_L-2_H-128_A-2", 32
RECIPES = {"classify": (1, 2e-4), "tag": (2, 3e-4)}


def ours(args: argparse.Namespace) -> Figures:
    import tensorboardX  # noqa: F401  It imports PyTorch, which is here only for the peer.

    from jax_mlm import train

    (epochs, rate), start = RECIPES[args.task], time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        files = {"train": args.train, "validation": args.validation, "cache_dir": f"{folder}/cache"}
        recipe = {"train.epochs": epochs, "optimizer.learning_rate": rate}
        run = train(args.task, {"run_dir": f"{folder}/run", "init_from": MODEL, "data": files} | recipe)
    return {"seconds": time.perf_counter() - start, "accuracy": run.metrics["accuracy"]}


def theirs(args: argparse.Namespace) -> Figures:
    import torch
    from transformers import AutoTokenizer, BertForSequenceClassification, BertForTokenClassification
    from transformers import get_linear_schedule_with_warmup as linear

    from jax_mlm.data.config import Source
    from jax_mlm.data.readers.streams import ReadStats
    from jax_mlm.data.sources.examples import open_examples
    from jax_mlm.objectives.registry import objective_class

    (epochs, rate), tagging, start = RECIPES[args.task], args.task == "tag", time.perf_counter()
    torch.manual_seed(0)
    sources = (
        open_examples(Source(path), objective_class(args.task).example_format(None), ())
        for path in (args.train, args.validation)
    )
    training, validation = ([e for part in source.parts for e in part.read(ReadStats())] for source in sources)
    numbers = {name: n for n, name in enumerate(sorted({label for e in training for label in e.labels}))}
    cls = BertForTokenClassification if tagging else BertForSequenceClassification
    model, tokenizer = cls.from_pretrained(MODEL, num_labels=len(numbers)), AutoTokenizer.from_pretrained(MODEL)

    def collate(examples: list[Any]) -> dict[str, Any]:
        texts = [example.texts if tagging else example.texts[0] for example in examples]
        batch = tokenizer(texts, is_split_into_words=tagging, padding=True, return_tensors="pt")
        labels: Any = [numbers[example.labels[0]] for example in examples]
        if tagging:
            words = map(batch.word_ids, range(len(examples)))
            labels = [
                [
                    -100 if w in (None, before) else numbers[e.labels[w]]
                    for before, w in zip([None, *ids], ids, strict=False)
                ]
                for e, ids in zip(examples, words, strict=True)
            ]
        return {**batch, "labels": torch.tensor(labels)}

    loader, parameters = (
        torch.utils.data.DataLoader(training, BATCH, True, collate_fn=collate),
        list(model.parameters()),
    )
    optimizer, steps = torch.optim.AdamW(parameters, rate, fused=True), epochs * len(loader)
    schedule = linear(optimizer, round(0.06 * steps), steps)
    model.train()
    for batch in (batch for _ in range(epochs) for batch in loader):
        torch_update(optimizer, parameters, model(**batch).loss)
        schedule.step()
    model.eval()
    with torch.no_grad():
        batches = torch.utils.data.DataLoader(validation, BATCH, collate_fn=collate)
        right = torch.cat([(model(**b).logits.argmax(-1) == b["labels"])[b["labels"] >= 0] for b in batches])
    return {"seconds": time.perf_counter() - start, "accuracy": right.float().mean().item()}


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("task", choices=list(RECIPES))
    parser.add_argument("train")
    parser.add_argument("validation")
    args = parser.parse_args()
    compare(args, {"jax_mlm": partial(ours, args), "transformers": partial(theirs, args)}, 1)
