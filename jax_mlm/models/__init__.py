"""Flax NNX models. Their options name mechanisms, and no code here knows a model family."""

from jax_mlm.models.attention import MASK_VALUE, Attend, AttentionMask, dense_attention, xla_attention
from jax_mlm.models.config import Execution, ModelConfig
from jax_mlm.models.custom import ENCODERS, make_stack, register_encoder
from jax_mlm.models.encoder import Encoder, Heads
from jax_mlm.models.encoder_decoder import EncoderDecoder
from jax_mlm.models.flops import encoder_decoder_flops, global_attention_flops, stack_flops, token_head_flops
from jax_mlm.models.heads import (
    ANSWER_ENDS,
    MEAN_GAIN,
    MULTI_LABEL,
    NORMED_MEAN,
    RAW_SCORES,
    USUAL_LONGEST_ANSWER,
    ClassifierConfig,
    ClassifierHead,
    DenseConfig,
    DetectorHead,
    TokenHead,
    embedded,
    pooled,
    pooled_states,
    states,
    text_members,
    through_dense,
    token_vectors,
    unit,
)
from jax_mlm.models.layers import Builder, Layer, Linear, take
from jax_mlm.models.matmuls import matmul
from jax_mlm.models.model_def import ModelDef, Params, parameter_count, renamed, without
from jax_mlm.models.positions import disentangled_rows, relative_bias, rotate, rotate_by_product
from jax_mlm.models.pretrained import DOCUMENT_PROMPTS, SIMILARITIES, TEACHER, Pooling, Pretrained, model_def_of
from jax_mlm.models.projection import Projection, in_chunks
from jax_mlm.models.sparse import term_weights
from jax_mlm.models.stack import KEPT_IN_TRAINING, Embeddings
