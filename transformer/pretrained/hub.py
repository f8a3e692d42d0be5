"""Finds a published model's files, in a folder or on the Hugging Face Hub. No code of the model's is ever fetched."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from transformer import storage
from transformer.errors import UserError, one_line
from transformer.pretrained.tensors import INSTALL_PYTORCH

_SMALL_FILES = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "source.spm", "target.spm", "spiece.model"),
    *("sentencepiece.bpe.model", "tokenizer.model", "vocab.txt", "chat_template.jinja"),
)
_FIRST = ("config.json", "hparams.yaml")  # Of a model of Transformers', and of COMET's.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


class Repository:
    """A file is fetched when it is first asked for, so a model that must be refused costs no large download."""

    def __init__(self, model: str, revision: str | None = None, *, is_of_transformers: bool = True) -> None:
        self.name, self._folder = model, Path(model).expanduser()
        self.revision: str | None = None
        self._asked = revision
        if self._folder.is_dir():
            if revision:
                raise UserError(f"--revision is for a model on the Hub, and {model} is a folder. Leave it out.")
            self._names = _names_in(self._folder)
        elif self._folder.exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise UserError(
                f"The model {model} is not a folder. Name one with a config.json, or OWNER/NAME on the Hub."
            )
        else:
            with _explaining_the_hub(model):
                self._names = self._names_on_the_hub()
        if is_of_transformers and self._names.isdisjoint(("config.json", "adapter_config.json")):
            raise UserError(f"{model} has no config.json, so it is no model of Transformers'.")

    def has(self, name: str) -> bool:
        return name in self._names

    def file(self, name: str) -> Path:
        if not self.has(name):
            raise UserError(f"{self.name} lacks the file {name}. Fetch the whole model again.")
        if self.revision is None:
            return self._folder / name
        import huggingface_hub

        with _explaining_the_hub(self.name):
            file = Path(huggingface_hub.hf_hub_download(self.name, name, revision=self._asked))
        self.revision = file.parts[-1 - len(Path(name).parts)]  # The cache's folder is named for the commit.
        return file

    def json(self, name: str) -> dict[str, Any]:
        content = storage.read_json(epath.Path(self.file(name)))
        if not isinstance(content, dict):
            raise UserError(f"{self.file(name)} must hold a JSON object. Fetch it again.")
        return content

    def small_files(self) -> dict[str, Path]:
        """The configs and the tokenizer."""
        return {name: self.file(name) for name in _SMALL_FILES if self.has(name)}

    def weight_files(self) -> list[Path]:
        first = next(filter(self.has, _WEIGHTS), None)
        if first is None:
            raise UserError(f"{self.name} has no weights: neither {_WEIGHTS[0]} nor {_WEIGHTS[2]}, whole or in shards.")
        if first.startswith("pytorch") and not importlib.util.find_spec("torch"):
            raise UserError(
                f"{self.name} has only {first}. Many models on the Hub have a pull request that adds safetensors, "
                f"which --revision=refs/pr/NUMBER imports. Or {INSTALL_PYTORCH}"
            )
        names = self.json(first).get("weight_map", {}).values() if first.endswith(".json") else [first]
        return [self.file(name) for name in sorted(set(names))]

    def _names_on_the_hub(self) -> set[str]:
        """With no network, those of an earlier download will do."""
        import huggingface_hub
        from huggingface_hub import errors

        try:
            found = huggingface_hub.model_info(self.name, revision=self._asked, timeout=30)
        except Exception as error:  # The network fails in the words of several libraries.
            tried = (huggingface_hub.try_to_load_from_cache(self.name, one, revision=self._asked) for one in _FIRST)
            cached = next((path for path in tried if isinstance(path, str)), None)
            if cached is None or isinstance(error, errors.RepositoryNotFoundError):
                raise
            self._folder = Path(cached).parent
            return _names_in(self._folder)
        self.revision = found.sha or "main"
        return {file.rfilename for file in found.siblings or ()}


def _names_in(folder: Path) -> set[str]:
    return {str(file.relative_to(folder)) for file in (*folder.iterdir(), *folder.glob("checkpoints/*"))}


@contextlib.contextmanager
def _explaining_the_hub(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise UserError(
            f"{model} is gated. Accept its terms at huggingface.co/{model}, then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{model} has no such --revision. Name a branch, a tag, a commit or refs/pr/NUMBER.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{model} is neither a folder nor a model on the Hugging Face Hub. Check its name, which is OWNER/NAME. "
            "For a private model, run `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # The network fails in the words of several libraries.
        if storage.is_full_disk(error):
            cache = os.environ.get("HF_HOME", "~/.cache/huggingface")
            raise UserError(f"The disk that holds {cache} is full. Free some space, or set HF_HOME.") from None
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            fault = f"The Hugging Face Hub answers {status} for {model}: it is absent, private or not served here."
        else:
            fault = f"Cannot reach the Hugging Face Hub for {model}: {one_line(error, 200)}"
        raise UserError(f"{fault}\nCheck the name and the network, or name a folder that holds the model.") from None
