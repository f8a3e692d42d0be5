"""The README.md of an export, which tells whoever gets the folder how to feed the model."""

import json
from collections.abc import Sequence
from pathlib import Path

from transformer.console import log
from transformer.corpora.languages import is_language, language_code
from transformer.inference.translator import Translator


def write_card(translator: Translator, folder: Path, library: str, advice: Sequence[str]) -> None:
    data = translator.config.data
    labels = dict.fromkeys(label for direction in data.every_direction for label in direction if is_language(label))
    metadata = {"library_name": library, "language": list(map(language_code, labels))}
    lines = ["---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items()), "---", ""]
    lines += ["This model was exported from the `transformer` research codebase.", ""]
    if advice:  # As a block of code, so that a prefix stays text.
        lines += ["It was trained on inputs of this form, and needs them:", "", *(f"    {one}" for one in advice), ""]
        log.info(f"{' '.join(advice)} The folder's README.md says so too.")
    (folder / "README.md").write_text("\n".join(lines), encoding="utf-8")
