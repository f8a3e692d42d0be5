"""Fine-tuning steps at the shapes of large published models, as overrides of `base`. They need no download."""

from transformer.pretrained.families.bart import M2M100
from transformer.pretrained.families.t5 import T5

_STEP = {"mesh.fsdp": 16, "train.remat": True, "train.batch_tokens": 16_384, "optimizer.clip_norm": 1.0}
_BOTH = {"num_encoder_layers": 24, "num_decoder_layers": 24, "d_model": 2048}
_T5_XL = T5.fixed | {"d_ff": 5120, "num_heads": 32, "gated": True, "activation": "gelu", "tie": "inputs"}
_NLLB = M2M100.fixed | {"d_ff": 8192, "num_heads": 16, "position_offset": 2, "attention_dropout": 0.1}

SHAPES = {
    name: _STEP | {"data.vocab_size": tokens} | {f"model.{key}": value for key, value in (_BOTH | model).items()}
    for name, model, tokens in [("T5-XL", _T5_XL, 32_128), ("NLLB-3.3B", _NLLB, 256_206)]
}
