"""Compiles the decoding step and the LoRA step of a model of Llama 3 8B's shape, for eight simulated devices.

python benchmarks/llama_compile.py
"""

from compiling import decoding_bytes

import transformer
from transformer.config.resolving import resolve
from transformer.experiments.chips import find_target
from transformer.experiments.planning import plan
from transformer.pretrained.families.llama import LLAMA
from transformer.sharding.mesh import make_mesh

SHAPE = {"num_decoder_layers": 32, "d_model": 4096, "d_ff": 14336, "num_heads": 32, "num_kv_heads": 8, "tie": "inputs"}
MODEL = LLAMA.fixed | SHAPE | {"qk_norm": False, "lora_rank": 16}
SETTINGS = {f"model.{key}": value for key, value in MODEL.items()} | {
    "data.vocab_size": 128_256,
    "data.max_length": 2048,
    "train.batch_tokens": 16_384,
    "train.frozen_dtype": "bfloat16",
    "train.microbatches": 4,
    "train.remat": True,
    "optimizer.name": "adam",
    "mesh.tensor": 8,
}

config = resolve(transformer.load_config("pretrain", SETTINGS))
result = plan(config, "v5e:8")
print(f"{result['parameters']:,} parameters, of which {result['trained_parameters']:,} are trained.")
print(
    f"The LoRA step, with 8 rows of 2,048 tokens in 4 microbatches: {result['bytes_per_device'] / 1e9:.2f} GB a device",
    flush=True,
)
needed = decoding_bytes(config, make_mesh(config, find_target("v5e:8").devices), rows=16, given=512, slots=2048)
print(f"Decoding 16 prompts of 512 tokens, with room for 2,048: {needed / 1e9:.2f} GB a device")
