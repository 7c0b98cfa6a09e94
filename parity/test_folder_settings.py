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
from sentence_transformers.sentence_transformer import modules as modules_of
from sentencepiece import SentencePieceTrainer
from tokenizers import ByteLevelBPETokenizer

from helpers import sentences
from jax_mlm import InputError, load, train
from jax_mlm.hub.configs import import_classifier, import_config
from jax_mlm.hub.families.base import FAMILIES
from jax_mlm.hub.settings import Settings
from jax_mlm.hub.tokenizer_files import OwningModel, read_tokenizer_files
from jax_mlm.search.scores import similarities
from jax_mlm.utils.storage import as_path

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
KINDS |= {"distilbert": "DistilBert", "mpnet": "MPNet", "camembert": "Camembert", "deberta-v2": "DebertaV2"}
DEBERTA = {
    "relative_attention": True,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "pos_att_type": "p2c|c2p",
    "position_buckets": 8,
}
TASKS = {"embed": "Model", "classify": "ForSequenceClassification", "rerank": "ForSequenceClassification"}
SIGMOID = "torch.nn.modules.activation.Sigmoid"
IDENTITY = "torch.nn.modules.linear.Identity"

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
    "split_by_punct": [True],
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
POOLING = {
    "pooling_mode": ["cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"],
    "include_prompt": [False],
}
SENTENCE = {
    "prompts": [
        {"query": "q: ", "document": ""},
        {"query": "q: ", "passage": "p: "},
        {"query": "", "document": "d: ", "sts": "s: "},
    ],
    "default_prompt_name": ["query", "document"],
    "similarity_fn_name": ["dot", "euclidean", "manhattan"],
    "truncate_dim": [6],
}
REFUSED = [
    ("tokenizer_config.json", "split_special_tokens", True),
    ("tokenizer_config.json", "padding_side", "left"),
    ("tokenizer_config.json", "auto_map", {"AutoTokenizer": ["mine.Tokenizer", None]}),
    ("config.json", "is_decoder", True),
    ("config.json", "a_key_of_the_future", 1),
    ("sentence_bert_config.json", "processor_kwargs", {"do_lower_case": False}),
    ("config_sentence_transformers.json", "a_key_of_the_future", 8),
]


def new_tokenizer(family, rng):
    pieces = [(x, -3.0) for x in ["▁", "▁red", *LETTERS]]
    if family in ("xlm-roberta", "camembert"):
        special = [
            (name, 0.0)
            for name in ("<s>", "<pad>", "</s>", "<unk>", "<mask>", "<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED")
        ]
        return getattr(hf, f"{KINDS[family]}Tokenizer")(vocab=special + pieces)
    if family == "deberta-v2":
        return hf.DebertaV2Tokenizer(vocab=[(f"[{name}]", 0.0) for name in ("PAD", "CLS", "SEP", "UNK")] + pieces)
    if family == "roberta":
        bpe = ByteLevelBPETokenizer()
        bpe.train_from_iterator(TEXTS, 290, 1, False, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
        model = json.loads(bpe.to_str())["model"]
        return hf.RobertaTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "café", *LETTERS, *(f"##{x}" for x in LETTERS)]
    if family == "mpnet":
        return hf.MPNetTokenizer(vocab={word: i for i, word in enumerate(["<s>", "<pad>", "</s>", "<mask>", *words])})
    return hf.BertTokenizer(vocab={word: i for i, word in enumerate(words)}, do_lower_case=rng.random() < 0.5)


def edit(path, changes):
    values = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ABSENT}))


def draw_folder(folder, seed):
    """Returns the task, and the key that may be refused."""
    rng = random.Random(seed)
    task = list(TASKS)[seed % 3]
    family = rng.choice(["bert", *KINDS])

    def some(options, share=0.35):
        return {key: rng.choice(values) for key, values in options.items() if rng.random() < share}

    tokenizer = new_tokenizer(family, rng)
    if rng.random() < 0.3:
        tokenizer.add_tokens(["covid19"])
    tokenizer.model_max_length = 40
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"vocab_size": 320, "max_position_embeddings": 48, "pad_token_id": tokenizer.pad_token_id}
    sizes |= dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2)
    sizes |= (
        DEBERTA
        if family == "deberta-v2"
        else {"hidden_dim": sizes.pop("intermediate_size")}
        if family == "distilbert"
        else {}
    )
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
        modes = rng.choice([["mean"], ["mean"], ["cls", "mean"], ["weightedmean", "max"]])
        theirs[1] = modules_of.Pooling(16, modes)
        for inputs in [16 * len(modes), 12][: rng.choice([0, 0, 1, 2])]:
            activation = rng.choice([torch.nn.Tanh(), torch.nn.Identity(), torch.nn.GELU()])
            theirs.append(modules_of.Dense(inputs, 12, rng.random() < 0.7, activation, use_residual=rng.random() < 0.4))
        if rng.random() < 0.5:
            theirs.append(modules_of.Normalize())
        theirs.save(str(folder), create_model_card=False)
        edit(folder / "sentence_bert_config.json", some(LENGTHS))
        edit(folder / "1_Pooling/config.json", some(POOLING, 0.5) if len(modes) == 1 else {})
        edit(folder / "config_sentence_transformers.json", some(SENTENCE, 0.6))
    elif modules:
        activation = rng.choice([torch.nn.Sigmoid(), torch.nn.Identity(), torch.nn.Tanh()])
        st.CrossEncoder(str(folder), activation_fn=activation).save(str(folder), create_model_card=False)
    else:
        edit(folder / "config.json", some(LABELS if task == "classify" else ACTIVATIONS, 0.6))
    edit(folder / "config.json", some(MODERN if family == "modernbert" else CONFIG if family != "distilbert" else {}))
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
        model = st.CrossEncoder(str(folder))
        pairs = [(TEXTS[1], text) for text in TEXTS]
        logits = model.predict(pairs, activation_fn=torch.nn.Identity())
        return {"ids": model.tokenizer(TEXTS).input_ids, "outputs": logits, "served": model.predict(pairs)}
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = tokenizer(TEXTS, TEXTS[::-1], padding=True, truncation=True, return_tensors="pt")
    logits = model(**inputs).logits.detach().numpy()
    problem = model.config.problem_type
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
    folder = tmp_path / "model"
    task, refusable = draw_folder(folder, seed)
    if refusable:
        with pytest.raises(InputError, match=refusable):
            our_results(load(folder), task)
        return
    ours = load(folder)
    expected = their_results(folder, task)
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


@pytest.mark.parametrize("family", ["xlm-roberta", "camembert", "deberta-v2", "t5"])
def test_a_folder_with_only_a_sentencepiece_model_gives_the_same_ids(family, tmp_path):
    special = {
        "pad_id": 0,
        "bos_id": 1,
        "eos_id": 2,
        "unk_id": 3,
        "pad_piece": "[PAD]",
        "bos_piece": "[CLS]",
        "eos_piece": "[SEP]",
        "unk_piece": "[UNK]",
    }
    special = {"deberta-v2": special, "t5": {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}}.get(family, {})
    with (tmp_path / FAMILIES[family].sentencepiece_file).open("wb") as file:
        lines = iter([*sentences(50), "Red café"])
        SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, vocab_size=60, hard_vocab_limit=False, minloglevel=2, **special
        )
    config = hf.AutoConfig.for_model(family, vocab_size=200)
    config.save_pretrained(tmp_path)
    ours, _ = read_tokenizer_files(
        as_path(tmp_path), OwningModel(FAMILIES[family], Settings("config.json", config.to_dict()))
    )
    texts = [*TEXTS, "The ﬁeld\tof <extra_id_0> Ａ"]
    assert [ours.backend.encode(text).ids for text in texts] == hf.AutoTokenizer.from_pretrained(tmp_path)(
        texts
    ).input_ids


@pytest.mark.parametrize("name", FAMILIES)
def test_every_key_of_a_default_config_is_known(name):
    """A new release of transformers must not add a key that refuses every model."""

    config = hf.AutoConfig.for_model(
        name, **{"deberta-v2": DEBERTA, "esm": {"position_embedding_type": "rotary"}}.get(name, {})
    )
    assert {field.name for field in dataclasses.fields(config)} <= config.to_dict().keys()
    theirs = Settings("config.json", json.loads(config.to_json_string(use_diff=False)))
    family, ours = import_config(theirs)
    import_classifier(family, ours, theirs, "", None)
    theirs.refuse_others(family.harmless)
