"""`mask_tokens` beside transformers' `torch_mask_tokens` on 256 x 512 tokens, both given the special positions.

python benchmarks/masking.py
"""

import numpy as np

from harness import Figures, compare, median_seconds, parser_for

VOCAB, MASK = 30_522, 103
TOKENS = np.random.default_rng(0).integers(1000, VOCAB, (256, 512), np.int32)
SPECIAL = np.broadcast_to(np.isin(np.arange(512), (0, 511)), TOKENS.shape).copy()


def ours() -> Figures:
    import jax

    from jax_mlm import mask_tokens

    mask = jax.jit(lambda key, tokens, special: mask_tokens(key, tokens, MASK, VOCAB, special=special))
    inputs = jax.random.key(0), jax.device_put(TOKENS), jax.device_put(SPECIAL)
    return {"calls/s": 1 / median_seconds(lambda: jax.block_until_ready(mask(*inputs)), 2)}


def theirs() -> Figures:
    import torch
    import transformers as hf

    collator = hf.DataCollatorForLanguageModeling(hf.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased"))
    tokens, special = torch.tensor(TOKENS).long(), torch.tensor(SPECIAL)
    return {"calls/s": 1 / median_seconds(lambda: collator.torch_mask_tokens(tokens, special), 2)}


if __name__ == "__main__":
    compare(parser_for(__doc__).parse_args(), {"jax_mlm": ours, "transformers": theirs}, 3)
