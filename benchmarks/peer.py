"""transformers' twin of one of our masked models, on PyTorch with fused AdamW."""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

from harness import torch_update

PAD, CLS, SEP, MASK = range(4)


def masked_model(model: dict[str, Any], attention: str = "sdpa") -> Any:
    """From the `model` section of a config: a BERT if its positions are learned, or else a ModernBERT."""
    sizes = {"vocab_size": model["vocab_size"], "num_hidden_layers": model["layers"], "hidden_size": model["width"]}
    sizes |= {"num_attention_heads": model["heads"], "intermediate_size": model["mlp_width"], "pad_token_id": PAD}
    sizes |= {"attn_implementation": attention}
    if model.get("positions") == "learned":
        dropout = {"hidden_dropout_prob": model.get("dropout", 0.0), "attention_probs_dropout_prob": 0.0}
        return hf.BertForMaskedLM(hf.BertConfig(**sizes, **dropout))
    ids = {"bos_token_id": CLS, "cls_token_id": CLS, "eos_token_id": SEP, "sep_token_id": SEP}
    config = hf.ModernBertConfig(**sizes, **ids, local_attention=model["window"], sparse_prediction=True)
    return hf.ModernBertForMaskedLM(config)


def training_step(
    config: dict[str, Any],
    rows: int,
    length: int,
    rate: float,
    device: str = "cpu",
    autocast: bool = False,
    attention: str = "sdpa",
    microbatches: int = 1,
) -> Callable[[], Any]:
    """Masks `microbatches` times `rows` full rows of random tokens and trains on them. On a GPU it is compiled."""
    model, vocab = masked_model(config, attention).to(device), config["vocab_size"]
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
    tokens = torch.randint(4, vocab, (rows, length), device=device)
    tokens[:, 0], tokens[:, -1] = CLS, SEP
    forward = model if device == "cpu" else torch.compile(model)

    def loss() -> Any:
        draw, action = torch.rand((2, rows, length), device=device)
        selected = (draw < rate) & (tokens > MASK)
        hidden = torch.where(action < 0.9, torch.randint_like(tokens, 4, vocab), tokens).masked_fill(action < 0.8, MASK)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return forward(torch.where(selected, hidden, tokens), labels=tokens.masked_fill(~selected, -100)).loss

    def step() -> Any:
        for _ in range(microbatches - 1):
            loss().backward()
        return torch_update(optimizer, parameters, loss())

    return step
