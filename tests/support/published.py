"""Tiny folders of every published family, with Transformers' own configs and tokenizers. They need no PyTorch."""

import io
import json
import string
import zlib
from pathlib import Path

import numpy as np
import sentencepiece
from safetensors.numpy import save_file
from tokenizers.pre_tokenizers import ByteLevel

from transformer.corpora.languages import Languages
from transformer.corpora.toy import read_toy
from transformer.tokenizers.huggingface import import_transformers

RECORDED = Path(__file__).parents[1] / "pretrained/transformers_outputs.npz"
SIZE = 400
SOURCES, TARGETS = [[5, 9, 7, 11, 30, 8, 6], [12, 6]], [[2, 8, 14], [2, 21, 5, 5, 17, 40]]
PAIRS = read_toy("test", Languages("en", "de"))

_T5 = {"d_model": 16, "d_ff": 24, "d_kv": 6, "num_heads": 2, "num_layers": 2, "num_decoder_layers": 1}
_T5 |= {"decoder_start_token_id": 0, "relative_attention_num_buckets": 4, "relative_attention_max_distance": 5}
_BART = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 1, "max_position_embeddings": 96}
_BART |= {
    f"{stack}_{key}": n for stack in ("encoder", "decoder") for key, n in (("ffn_dim", 24), ("attention_heads", 2))
}
_MARIAN = {"pad_token_id": 1, "decoder_start_token_id": 1, "activation_function": "swish", "scale_embedding": True}
CONFIGS = {
    "t5": _T5 | {"model_type": "t5"},
    "flan": _T5 | {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "mt5": _T5 | {"model_type": "mt5", "tie_word_embeddings": False},
    "bart": _BART | {"model_type": "bart", "forced_bos_token_id": 0, "forced_eos_token_id": 2},
    "mbart": _BART | {"model_type": "mbart", "scale_embedding": True},
    "mbart50": _BART | {"model_type": "mbart", "decoder_start_token_id": 2, "activation_function": "relu"},
    "marian": _BART | _MARIAN | {"model_type": "marian", "bad_words_ids": [[1]]},
    "m2m100": _BART | {"model_type": "m2m_100"},
    "nllb": _BART | {"model_type": "m2m_100", "scale_embedding": False},
    "gpt2": {"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 96}
    | {"bos_token_id": 0, "eos_token_id": 0},
}

# The settings of each real repository, at a small size. Windows are shorter than the test's sequences.
_SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "max_position_embeddings": 512}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}
_LLAMA_3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GEMMA = _SMALL | {
    "head_dim": 8,
    "sliding_window": 3,
    "hidden_activation": "gelu_pytorch_tanh",
    "cache_implementation": "hybrid",
}
_GEMMA_2 = _GEMMA | {"query_pre_attn_scalar": 6, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
LANGUAGE_MODELS = {
    "llama": _SMALL
    | {"model_type": "llama", "head_dim": 8, "rms_norm_eps": 1e-5, "rope_theta": 500000.0, "tie_word_embeddings": True}
    | {
        "rope_scaling": _LLAMA_3 | {"original_max_position_embeddings": 256},
        "eos_token_id": [1, 4],
        "pretraining_tp": 1,
    },
    "mistral": _SMALL | {"model_type": "mistral", "sliding_window": 3, "tie_word_embeddings": False},
    "smollm3": _SMALL | {"model_type": "smollm3", "no_rope_layer_interval": 2, "rope_theta": 5000000.0},
    "qwen2": _SMALL
    | {"model_type": "qwen2", "rope_theta": 1000000.0, "tie_word_embeddings": False, "use_mrope": False}
    | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "qwen3": _SMALL | {"model_type": "qwen3", "head_dim": 8, "rope_theta": 1000000, "tie_word_embeddings": True},
    "gemma2": _GEMMA_2 | {"model_type": "gemma2", "hidden_act": "gelu_pytorch_tanh"},
    "gemma3": _GEMMA
    | {"model_type": "gemma3_text", "num_key_value_heads": 1, "query_pre_attn_scalar": 8, "sliding_window_pattern": 2}
    | {"rope_theta": 1000000, "rope_local_base_freq": 100, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
}
_MODULE = _GEMMA_2 | {"vocab_size": SIZE}
TODAYS = LANGUAGE_MODELS | {"t5gemma": {"model_type": "t5gemma", "encoder": _MODULE, "decoder": _MODULE}}
DECODERS = ("gpt2", *LANGUAGE_MODELS)
EVERY_CONFIG = CONFIGS | TODAYS
_BERT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODERS = {
    "bert": _BERT | {"model_type": "bert", "max_position_embeddings": 96},
    "roberta": _BERT | {"model_type": "roberta", "max_position_embeddings": 98, "type_vocab_size": 1},
    "xlmr": _BERT | {"model_type": "xlm-roberta", "max_position_embeddings": 98, "layer_norm_eps": 1e-5},
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content | trim }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def write_model(folder, name, shapes=None, **changes):
    """`shapes` are those of Transformers' tensors, by default as they were recorded."""
    folder.mkdir(parents=True)
    tokenizer_of(name, folder).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps((EVERY_CONFIG | ENCODERS)[name] | {"vocab_size": SIZE} | changes))
    save_file(random_tensors(name, shapes), folder / "model.safetensors", {"format": "pt"})
    return folder


def random_tensors(name, shapes=None):
    def draw(key, shape):
        is_scale = len(shape) == 1 and key.endswith("weight")
        return (np.random.RandomState(zlib.crc32(key.encode())).normal(0, 0.4, shape) + is_scale).astype(np.float32)

    shapes = shapes or json.loads(str(np.load(RECORDED)[f"{name}.shapes"]))
    return {key: draw(key, shape) for key, shape in shapes.items()}


def tokenizer_of(name, folder):
    library, letters = import_transformers(), ["▁", *string.ascii_letters, *".,äöüß/>"]
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    if name in TODAYS:
        return _of_a_language_model(name)
    if name in ("t5", "flan", "mt5"):
        return library.T5Tokenizer([(piece, -1.0) for piece in (*specials[1:], *letters)], extra_ids=4)
    if name == "mbart":
        return library.MBartTokenizer([(piece, -1.0) for piece in (*specials, *letters)])
    if name == "mbart50":  # It takes SentencePiece's own list, which has three special pieces.
        return library.MBart50Tokenizer([(piece, -1.0) for piece in (*specials[:3], *letters)])
    if name == "nllb":
        return library.NllbTokenizer(_numbered([*specials, *letters]), [])
    if name == "bert":
        pieces = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase), *".,[]"]
        return library.BertTokenizer(_numbered(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]))
    if name == "xlmr":
        return library.XLMRobertaTokenizer([(piece, -1.0) for piece in (*specials, *letters, "<mask>")])
    if name in ("bart", "roberta"):
        return library.RobertaTokenizer(_numbered([*specials, *sorted(ByteLevel.alphabet()), "<mask>"]), [])
    if name == "gpt2":
        return library.GPT2Tokenizer(_numbered(["<|endoftext|>", *sorted(ByteLevel.alphabet())]), [])
    english, german = (_sentencepiece(folder / f"{side}.spm", index) for index, side in enumerate(("source", "target")))
    first = ["</s>", "<pad>", "<unk>", ">>deu<<", ">>fra<<"] if name == "marian" else specials
    pieces = [*dict.fromkeys([*first, *english, *german]), *(f"▁{number}" for number in range(SIZE))]
    (folder / "vocab.json").write_text(json.dumps(_numbered(pieces[: SIZE if name == "marian" else SIZE - 100])))
    files = [str(folder / file) for file in ("source.spm", "target.spm", "vocab.json")]
    if name == "marian":
        return library.MarianTokenizer(*files)
    tokenizer = library.M2M100Tokenizer(files[2], files[0])
    tokenizer.add_special_tokens({"extra_special_tokens": list(tokenizer.lang_token_to_id)})
    return tokenizer


def _of_a_language_model(name):
    """Of disguised bytes, as Llama 3's and Qwen's, or with byte fallback, as Mistral's and Gemma's."""
    library, specials = import_transformers(), ["<pad>", "<eos>", "<bos>", "<|turn|>", "<|end|>", "<unk>"]
    named = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>", "unk_token": "<unk>"}
    named |= {"extra_special_tokens": specials[3:5], "chat_template": CHAT_TEMPLATE}
    if name in ("mistral", "gemma2", "gemma3", "t5gemma"):
        pieces = _numbered(
            [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters, "<mask>"]
        )
        kind = library.LlamaTokenizer if name == "mistral" else library.GemmaTokenizer
        return kind(pieces, [], **named, add_bos_token=name != "t5gemma")
    pieces = _numbered([*specials, *sorted(ByteLevel.alphabet())])
    return (library.Qwen2Tokenizer if "qwen" in name else library.GPT2Tokenizer)(
        pieces, [], **named, add_bos_token=name == "llama"
    )


def _numbered(pieces):
    return {piece: index for index, piece in enumerate(pieces)}


def _sentencepiece(file, side):
    model, sentences = io.BytesIO(), (pair[side] for pair in PAIRS)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, vocab_size=60, minloglevel=2
    )
    file.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(str(file)).id_to_piece(list(range(3, 60)))
