"""Our SentencePiece vocabulary as a tokenizer of Transformers', so that a model trained here can be published."""

from typing import Any

from transformer.config.schema import Config
from transformer.errors import UserError
from transformer.tokenizers.growth import read_model
from transformer.tokenizers.huggingface import import_transformers
from transformer.tokenizers.protocol import Tokenizer
from transformer.tokenizers.sentencepiece import FILE

_SPACE_MARK = "▁"


def as_their_tokenizer(vocabulary: Tokenizer, config: Config) -> Any:
    """The unknown piece, which is never written, pads."""
    library = import_transformers()
    from tokenizers import Tokenizer as Pipeline
    from tokenizers import decoders, models, normalizers, processors
    from transformers.tokenization_utils_base import generate_merges

    proto = read_model(vocabulary.files[FILE])
    trained, normaliser = proto.trainer_spec, proto.normalizer_spec
    if trained.model_type != trained.BPE or normaliser.name != "identity" or normaliser.remove_extra_whitespaces:
        raise UserError("Only a vocabulary that `train` has learnt can be exported, and this one is data.vocabulary.")
    ids = {one.piece: index for index, one in enumerate(proto.pieces)}
    merges = generate_merges(ids, {one.piece: one.score for one in proto.pieces if one.type == one.NORMAL})
    eos, unknown = vocabulary.pieces([vocabulary.eos, vocabulary.unknown])

    pipeline = Pipeline(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    prepends = normaliser.add_dummy_prefix  # A vocabulary of characters or bytes does not.
    pipeline.normalizer = normalizers.Sequence(
        [normalizers.NFC(), *[normalizers.Prepend(_SPACE_MARK)] * prepends, normalizers.Replace(" ", _SPACE_MARK)]
    )
    pipeline.decoder = decoders.Sequence(
        [
            decoders.Replace(_SPACE_MARK, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", int(prepends)),
        ]
    )
    # A decoder-only model's prompt brings its own start, and a source ends.
    template = (
        [eos] * (not config.model.has_encoder) + ["$A"] + [eos] * (config.data.task not in ("causal_lm", "prefix_lm"))
    )
    pipeline.post_processor = processors.TemplateProcessing(template, special_tokens=[(eos, vocabulary.eos)])
    return library.PreTrainedTokenizerFast(
        tokenizer_object=pipeline,
        eos_token=eos,
        unk_token=unknown,
        pad_token=unknown,
        model_max_length=config.data.max_length,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        split_special_tokens=True,
    )
