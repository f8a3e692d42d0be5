"""The other side of metric_parity.py. It runs in an environment with the packages bert-score and unbabel-comet."""

import json
import sys
from pathlib import Path

import bert_score
import comet
import pytorch_lightning
import torch
import transformers
import yaml

ESTIMATORS = {
    "with-references": (comet.models.RegressionMetric, {"layer_transformation": "sparsemax", "layer_norm": False}),
    "normalised": (comet.models.RegressionMetric, {"layer_transformation": "softmax", "final_activation": "Sigmoid"}),
    "without-references": (comet.models.ReferencelessRegression, {"layer": 1, "pool": "max"}),
}


def saved_estimator(name: str, folder: Path) -> Path:
    """A small one with random weights and XLM-R's own tokenizer, as the package saves it."""
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
    transformers.AutoConfig.from_pretrained(
        "FacebookAI/xlm-roberta-base", **shape, initializer_range=0.3
    ).save_pretrained(folder / "encoder")
    transformers.AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base").save_pretrained(folder / "encoder")
    kind, settings = ESTIMATORS[name]
    model = kind(
        pretrained_model=str(folder / "encoder"), load_pretrained_weights=False, hidden_sizes=[48, 16], **settings
    )
    for parameter in model.layerwise_attention.parameters() if model.layerwise_attention else ():
        torch.nn.init.normal_(parameter, 1, 0.5)
    trainer = pytorch_lightning.Trainer(logger=False, accelerator="cpu")
    trainer.strategy.connect(model)
    trainer.save_checkpoint(file := folder / name / "checkpoints/model.ckpt")
    (folder / name / "hparams.yaml").write_text(yaml.safe_dump(dict(model.hparams)))
    return file


def main(folder: Path, *models: str) -> None:
    hypotheses, references, sources = json.loads((folder / "texts.json").read_text())
    scores = {}
    for model in models:
        layer = bert_score.utils.model2layers[model.partition("/")[2]]
        scores[f"bertscore:{model}"] = bert_score.score(hypotheses, references, model_type=model, num_layers=layer)[
            2
        ].tolist()
    samples = [
        dict(zip(("mt", "ref", "src"), row, strict=True)) for row in zip(hypotheses, references, sources, strict=True)
    ]
    for name in ESTIMATORS:
        estimator = comet.load_from_checkpoint(saved_estimator(name, folder))
        scores[f"comet:{folder / name}"] = estimator.predict(samples, gpus=0, num_workers=0, progress_bar=False).scores
    (folder / "scores.json").write_text(json.dumps(scores))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
