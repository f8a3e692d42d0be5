"""Each way of decoding on one corpus, and whether batching or CTranslate2 changes a translation.

python benchmarks/decoding_quality.py WORKDIR WORKDIR_OF_ANOTHER_SEED CORPUS
"""

import operator
import sys
import tempfile

import ctranslate2
import sentencepiece

import transformer
from transformer.corpora.corpus import open_corpus
from transformer.corpora.languages import Languages
from transformer.evaluation.references import References
from transformer.evaluation.scores import score_translations
from transformer.pretrained.ctranslate2_export import export

first, second, corpus = sys.argv[1:]
model = transformer.load(first)
languages = Languages(model.config.data.source_language, model.config.data.target_language)
sources, references = zip(*open_corpus(corpus, languages).as_written(), strict=True)


def scored(name: str, translations: list[str]) -> list[str]:
    scores = score_translations(translations, References([references], languages.target))
    print(f"| {name} | {scores['bleu']:.2f} | {scores['chrf']:.2f} |", flush=True)
    return translations


def compare(name: str, translations: list[str], expected: list[str]) -> None:
    print(f"{name}: {sum(map(operator.eq, translations, expected)):,} of {len(expected):,} are the same", flush=True)


greedy = scored("Greedy", model.translate(sources, beam_size=1))
beam = scored("Beam", model.translate(sources))
scored("Averaged", transformer.load(first, checkpoint="average").translate(sources))
scored("Ensemble", transformer.load([first, second]).translate(sources))

with tempfile.TemporaryDirectory() as folder:
    export(model, folder)
    pieces = sentencepiece.SentencePieceProcessor(f"{folder}/vocabulary.model")
    served = ctranslate2.Translator(folder).translate_batch(pieces.encode(list(sources), out_type=str), beam_size=1)
    compare("CTranslate2", [pieces.decode(result.hypotheses[0]) for result in served], greedy)

compare("Reversed", model.translate(sources[::-1])[::-1], beam)
for size in (7, 1):
    compare(f"Batches of {size}", model.translate(sources, batch_size=size), beam)
scored("MBR", model.translate(sources, strategy="mbr", temperature=0.5))
