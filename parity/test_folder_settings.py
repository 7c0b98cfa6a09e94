"""Folders with random settings. Each agrees with transformers and sentence-transformers, or is refused by name."""

import dataclasses
import json
import random

import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers as hf
from scipy.special import expit, softmax
from tokenizers import ByteLevelBPETokenizer

from jax_mlm import InputError, load, train
from jax_mlm.hub.configs import import_classifier, import_config
from jax_mlm.hub.families.base import FAMILIES
from jax_mlm.hub.settings import Settings
from jax_mlm.search.retrieval import similarities

pytestmark = pytest.mark.filterwarnings("ignore:.*cut off")
TEXTS = [
    "Red Cat",
    "red [SEP] cat </s> café",
    "我们 Café  Ünd covid19 <e1>dog ",
    " a [MASK] b <mask>.",
    "The old dog. " * 9 + "End",
]
LETTERS = sorted({*"".join(TEXTS).lower(), *"".join(TEXTS), *"qupsy:u"} - {" "})
ABSENT = object()
KINDS = {
    "bert": "Bert",
    "electra": "Electra",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "modernbert": "ModernBert",
}
TASKS = {"embed": "Model", "classify": "ForSequenceClassification", "rerank": "ForSequenceClassification"}
SIGMOID, IDENTITY = "torch.nn.modules.activation.Sigmoid", "torch.nn.modules.linear.Identity"

# The values that each file's keys may get. Those under "refused" may be refused, and no others.
TOKENIZER = {
    "do_lower_case": [True, False, ABSENT],
    "strip_accents": [True, False],
    "tokenize_chinese_chars": [False],
    "add_prefix_space": [True, False],
    "tokenizer_class": ["PreTrainedTokenizerFast", ABSENT],
    "model_max_length": [12, 20],
    "truncation_side": ["left"],
    "model_input_names": [["input_ids", "attention_mask"]],
    "extra_special_tokens": [["<e1>"]],
    "do_basic_tokenize": [False],
    "never_split": [["Café"]],
    "add_eos_token": [False],
}
CONFIG = {
    "hidden_act": ["relu", "gelu_new"],
    "layer_norm_eps": [0.01],
    "classifier_dropout": [0.3],
    "finetuning_task": ["x"],
}
MODERN = {"norm_eps": [0.01], "classifier_pooling": ["mean"], "local_attention": [4], "sparse_prediction": [True]}
LABELS = {
    "problem_type": ["regression", "multi_label_classification", "single_label_classification"],
    "id2label": [{"0": "c", "1": "a", "2": "b"}],
}
ACTIVATIONS = {
    "sbert_ce_default_activation_function": [SIGMOID, IDENTITY],
    "sentence_transformers": [{"activation_fn": IDENTITY}],
}
TRANSFORMER = {"do_lower_case": [True], "max_seq_length": [10, 16], "processing_kwargs": [{"text": {"max_length": 9}}]}
LENGTHS = {"query_length": [5, 8], "document_length": [14]}
POOLING = {"pooling_mode": ["cls", "max"]}
SENTENCE = {
    "prompts": [
        {"query": "q: ", "document": ""},
        {"query": "q: ", "passage": "p: "},
        {"query": "", "document": "d: ", "sts": "s: "},
    ],
    "default_prompt_name": ["query", "document"],
    "similarity_fn_name": ["dot", "euclidean", "manhattan"],
}
REFUSED = [
    ("tokenizer_config.json", "split_special_tokens", True),
    ("tokenizer_config.json", "padding_side", "left"),
    ("tokenizer_config.json", "auto_map", {"AutoTokenizer": ["mine.Tokenizer", None]}),
    ("config.json", "is_decoder", True),
    ("config.json", "a_key_of_the_future", 1),
    ("sentence_bert_config.json", "processor_kwargs", {"do_lower_case": False}),
    ("config_sentence_transformers.json", "truncate_dim", 8),
]


def new_tokenizer(family, rng):
    if family == "xlm-roberta":
        pieces = [(name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>")] + [
            (x, -3.0) for x in ["▁", "▁red", *LETTERS]
        ]
        return hf.XLMRobertaTokenizer(vocab=[*pieces, ("<mask>", 0.0)])
    if family == "roberta":
        bpe = ByteLevelBPETokenizer()
        bpe.train_from_iterator(TEXTS, 290, 1, False, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
        model = json.loads(bpe.to_str())["model"]
        return hf.RobertaTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "café", *LETTERS, *(f"##{x}" for x in LETTERS)]
    return hf.BertTokenizer(vocab={word: i for i, word in enumerate(words)}, do_lower_case=rng.random() < 0.5)


def edit(path, changes):
    values = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ABSENT}))


def draw_folder(folder, seed):
    """Returns the task, and the key that may be refused."""
    rng, task = random.Random(seed), list(TASKS)[seed % 3]
    family = rng.choice(["bert", *KINDS])

    def some(options, share=0.35):
        return {key: rng.choice(values) for key, values in options.items() if rng.random() < share}

    tokenizer = new_tokenizer(family, rng)
    tokenizer.add_tokens(["covid19"] * (rng.random() < 0.3))
    tokenizer.model_max_length = 40
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"vocab_size": 320, "max_position_embeddings": 48, "pad_token_id": tokenizer.pad_token_id}
    sizes |= dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2)
    cls = getattr(hf, KINDS[family] + TASKS[task])
    torch.manual_seed(seed)
    model = cls(cls.config_class(**sizes, num_labels=1 if task == "rerank" else 3))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    modules = task == "embed" or (task == "rerank" and rng.random() < 0.5)
    if task == "embed":
        theirs = st.SentenceTransformer(str(folder))
        if rng.random() < 0.5:
            theirs.append(st.sentence_transformer.modules.Normalize())
        theirs.save(str(folder), create_model_card=False)
        edit(folder / "sentence_bert_config.json", some(LENGTHS))
        edit(folder / "1_Pooling/config.json", some(POOLING))
        edit(folder / "config_sentence_transformers.json", some(SENTENCE, 0.6))
    elif modules:
        activation = rng.choice([torch.nn.Sigmoid(), torch.nn.Identity(), torch.nn.Tanh()])
        st.CrossEncoder(str(folder), activation_fn=activation).save(str(folder), create_model_card=False)
    else:
        edit(folder / "config.json", some(LABELS if task == "classify" else ACTIVATIONS, 0.6))
    edit(folder / "config.json", some(MODERN if family == "modernbert" else CONFIG))
    edit(folder / "tokenizer_config.json", some(TOKENIZER, 0.3))
    if modules:
        edit(folder / "sentence_bert_config.json", some(TRANSFORMER))
    file, key, value = rng.choice(REFUSED[: None if task == "embed" else 5]) if rng.random() < 0.15 else [None] * 3
    if key:
        edit(folder / file, {key: value})
    if modules and rng.random() < 0.3:
        (folder / "sentence_bert_config.json").rename(folder / "sentence_roberta_config.json")
    return task, key


def their_results(folder, task):
    if task == "embed":
        model = st.SentenceTransformer(str(folder))
        vectors = [encode(TEXTS) for encode in (model.encode, model.encode_query, model.encode_document)]
        return {"ids": model.tokenizer(TEXTS).input_ids, "outputs": vectors, "served": model.similarity(*vectors[1:])}
    if task == "rerank":
        model, pairs = st.CrossEncoder(str(folder)), [(TEXTS[1], text) for text in TEXTS]
        logits = model.predict(pairs, activation_fn=torch.nn.Identity())
        return {"ids": model.tokenizer(TEXTS).input_ids, "outputs": logits, "served": model.predict(pairs)}
    tokenizer, model = (
        hf.AutoTokenizer.from_pretrained(folder),
        hf.AutoModelForSequenceClassification.from_pretrained(folder),
    )
    inputs = tokenizer(TEXTS, TEXTS[::-1], padding=True, truncation=True, return_tensors="pt")
    logits, problem = model(**inputs).logits.detach().numpy(), model.config.problem_type
    outputs = logits if problem == "regression" else expit(logits) if "multi" in str(problem) else softmax(logits, -1)
    return {"ids": tokenizer(TEXTS).input_ids, "outputs": outputs, "labels": list(model.config.id2label.values())}


def our_results(model, task):
    results = {"ids": [model.tokenizer.encode(text).ids for text in TEXTS]}
    if task == "embed":
        vectors = [model.embed(TEXTS, role=role) for role in (None, "query", "document")]
        return results | {"outputs": vectors, "served": similarities(*vectors[1:], model.similarity)}
    if task == "rerank":
        ranked = sorted(model.rerank(TEXTS[1], TEXTS), key=lambda item: item.index)
        return results | {"outputs": [item.score for item in ranked]}
    predictions = model.predict(list(zip(TEXTS, TEXTS[::-1], strict=True)))
    return results | {"outputs": [list(x.probabilities.values()) for x in predictions], "labels": list(model.labels)}


def assert_agree(found, expected):
    for name, value in found.items():
        if name in ("ids", "labels"):
            assert value == expected[name]
        else:
            np.testing.assert_allclose(value, expected[name], atol=1e-4, rtol=1e-4, err_msg=name)


def tuned_at_rate_zero(folder, task, labels, scratch):
    names = labels if task == "classify" else ["1", "0" if task == "rerank" else "1"]
    rows = [{"query": f"red {n}", "passage": f"cat {n}", "label": name} for n, name in enumerate(list(names) * 2)]
    (scratch / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    request = {"init_from": folder, "run_dir": scratch / "run", "data.train": scratch / "data.jsonl", "data.holdout": 0}
    request |= {"train.steps": 1, "train.batch_size": 4, "optimizer.learning_rate": 0, "compute.dtype": "float32"}
    return load(train(task, request | {"data.length": load(folder).max_length}))


def test_a_folder_agrees_directly_and_after_fine_tuning_and_export(seed, tmp_path):
    task, refusable = draw_folder(folder := tmp_path / "model", seed)
    if refusable:
        with pytest.raises(InputError, match=refusable):
            our_results(load(folder), task)
        return
    ours, expected = load(folder), their_results(folder, task)
    assert_agree(our_results(ours, task), expected)
    if seed % 4 == 0:  # Training takes most of the time, so the other draws are exported as they are.
        try:
            ours = tuned_at_rate_zero(folder, task, ours.labels, tmp_path)
        except InputError as error:
            assert f"similarity_fn_name={ours.similarity}" in str(error) and ours.similarity not in ("cosine", "dot")
        assert_agree(our_results(ours, task), expected)
    ours.export(tmp_path / "out")
    assert_agree(their_results(tmp_path / "out", task), expected)
    assert_agree(our_results(load(tmp_path / "out"), task), expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_key_of_a_default_config_is_known(name):
    """A new release of transformers must not add a key that refuses every model."""

    config = hf.AutoConfig.for_model(name)
    assert {field.name for field in dataclasses.fields(config)} <= config.to_dict().keys()
    family, ours = import_config(theirs := Settings("config.json", json.loads(config.to_json_string(use_diff=False))))
    import_classifier(family, ours, theirs, "", None)
    theirs.refuse_others(family.harmless)
