"""Transformers' generation settings, and our `decode` group. Their lengths count the decoder's first input."""

from transformer.config.schema import DecodeConfig
from transformer.pretrained.families.family import Values
from transformer.tokenizers.protocol import Tokenizer

# What they do when a model says nothing. Any other setting is honoured only where it does nothing.
_DEFAULTS = {
    "num_beams": 1,
    "length_penalty": 1.0,
    "early_stopping": False,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "no_repeat_ngram_size": 0,
    "repetition_penalty": 1.0,
    "renormalize_logits": False,
    "min_length": 0,
    "min_new_tokens": 0,
    "max_length": 0,
    "max_new_tokens": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "bad_words_ids": (),
    "suppress_tokens": (),
}
_STOPPING = {True: "first", False: "heuristic"}
_IDLE = {
    **dict.fromkeys(("encoder_repetition_penalty", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("num_return_sequences", "num_beam_groups"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "diversity_penalty", "penalty_alpha", "min_p", "top_h"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "token_healing", "max_time"), 0),
    **dict.fromkeys(("begin_suppress_tokens", "sequence_bias", "force_words_ids", "forced_decoder_ids"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "dola_layers", "watermarking_config"), ()),
}


def with_defaults(settings: Values) -> Values:
    return _DEFAULTS | {key: value for key, value in settings.items() if value is not None}


def banned_tokens(settings: Values) -> list[int]:
    return [*settings["suppress_tokens"], *(words[0] for words in settings["bad_words_ids"] if len(words) == 1)]


def our_decoding(settings: Values, tokenizer: Tokenizer) -> tuple[Values, list[str]]:
    """The keys, and a phrase for each setting that they do not honour."""
    beams = settings["num_beams"]
    keys = {
        "strategy": "sample" if settings["do_sample"] else "beam",
        "beam_size": beams,
        "alpha": max(settings["length_penalty"], 0),
        "length_penalty": "power",
        "stopping": _STOPPING.get(settings["early_stopping"], "exact"),
        "min_tokens": settings["min_new_tokens"] or max(settings["min_length"] - 1, 0),
        "max_tokens": settings["max_new_tokens"] or max(settings["max_length"] - 1, 0),
        "no_repeat_ngram": settings["no_repeat_ngram_size"],
        "repetition_penalty": settings["repetition_penalty"],
        "renormalize": bool(settings["renormalize_logits"]),
        "stop": settings.get("stop_strings") or (),
        "force_first": settings["forced_bos_token_id"] is not None or bool(tokenizer.languages),
        "force_last": settings["forced_eos_token_id"] is not None,
        "keep_whitespace": True,  # Its own tokenizer decides.
    }
    if settings["do_sample"]:
        keys |= {key: settings[key] for key in ("temperature", "top_k", "top_p")}

    differences = {key: "it is ignored" for key, idle in _IDLE.items() if settings.get(key) and settings[key] != idle}
    if beams > 1 and settings["do_sample"]:
        differences["num_beams"] = "a sample has no beam"
    elif beams > 1 and settings["early_stopping"] not in _STOPPING:
        differences["early_stopping"] = f"the nearest is decode.stopping={keys['stopping']}"
    if settings["length_penalty"] < 0:
        differences["length_penalty"] = "decode.alpha is 0"
    if any(len(words) > 1 for words in settings["bad_words_ids"]):
        differences["bad_words_ids"] = "only single tokens are banned"
    if settings["forced_eos_token_id"] not in (None, tokenizer.eos):
        differences["forced_eos_token_id"] = "the end token is forced"
    if tokenizer.is_of_documents:
        keys["max_tokens"] = 0
        differences |= {key: "generate has --max_tokens" for key in ("max_length", "max_new_tokens") if settings[key]}
    return keys, [f"{key}={settings[key]} ({instead})" for key, instead in differences.items()]


def their_settings(decode: DecodeConfig, tokenizer: Tokenizer, max_length: int) -> tuple[Values, list[str]]:
    """The settings, and a phrase for each key that they cannot express."""
    first = tokenizer.special_tokens["target"].before if decode.force_first else ()
    settings: Values = {
        "max_length": decode.max_tokens + 1 if decode.max_tokens else max_length,
        "min_length": decode.min_tokens and decode.min_tokens + 1,
        "no_repeat_ngram_size": decode.no_repeat_ngram,
        "repetition_penalty": None if decode.repetition_penalty == 1 else decode.repetition_penalty,
        "renormalize_logits": decode.renormalize or None,
        "stop_strings": list(decode.stop) or None,
        "forced_bos_token_id": first[0] if first else None,
        "forced_eos_token_id": tokenizer.eos if decode.force_last else None,
        "bad_words_ids": [[token] for token in tokenizer.never_written] or None,
    }
    lost = ["decode.strategy=mbr"] if decode.strategy == "mbr" else []
    lost += ["decode.processors"] if decode.processors else []
    if decode.strategy != "beam":
        settings |= {"do_sample": True, "temperature": decode.temperature, "top_k": decode.top_k, "top_p": decode.top_p}
    elif decode.beam_size > 1:
        stopping = {ours: theirs for theirs, ours in _STOPPING.items()}.get(decode.stopping, "never")
        settings |= {"num_beams": decode.beam_size, "length_penalty": decode.alpha, "early_stopping": stopping}
        lost += ["decode.stopping=exact"] if decode.stopping == "exact" else []
        lost += ["decode.length_penalty=gnmt"] if decode.length_penalty == "gnmt" else []
    return {key: value for key, value in settings.items() if value is not None}, lost
