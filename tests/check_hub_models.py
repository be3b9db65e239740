"""Check that models load as they are on the Hub and give transformers' loss.

    python tests/check_hub_models.py target/release/candle-zero
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

TOLERANCE = 1e-5
TEXT = "The ferry left the harbour before sunrise, and the gulls followed it out to sea."
MODELS = {
    "google-bert/bert-base-uncased": transformers.AutoModelForMaskedLM,
    "FacebookAI/roberta-base": transformers.AutoModelForMaskedLM,
    "FacebookAI/xlm-roberta-base": transformers.AutoModelForMaskedLM,
    "distilbert/distilbert-base-uncased": transformers.AutoModelForMaskedLM,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": transformers.AutoModelForSequenceClassification,
    "dslim/bert-base-NER": transformers.AutoModelForTokenClassification,
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
}


def our_loss(binary: str, name: str, row: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        data, output = Path(scratch, "row.jsonl"), Path(scratch, "out")
        data.write_text(json.dumps(row))
        files = ["--model", name, "--data", str(data), "--output-dir", str(output)]
        subprocess.run([binary, "train", *files, *"--device cpu --max-steps 1 --dropout 0".split()], check=True)
        return json.loads((output / "metrics.jsonl").read_text().splitlines()[0])["loss"]


@torch.no_grad()
def agrees(binary: str, name: str, auto: Any) -> bool:
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    model = auto.from_pretrained(name, dtype=torch.float32).eval()
    labels = {
        transformers.AutoModelForSequenceClassification: 0,
        transformers.AutoModelForTokenClassification: [token % model.config.num_labels for token in ids],
    }.get(auto, ids[::-1])
    theirs = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
    row = {"input_ids": ids, "labels" if isinstance(labels, list) else "label": labels}
    ours = our_loss(binary, name, row)
    print(f"{name}: candle-zero {ours:.7f}, transformers {theirs:.7f}")
    return abs(ours / theirs - 1) <= TOLERANCE


if __name__ == "__main__":
    sys.exit(not all([agrees(sys.argv[1], name, auto) for name, auto in MODELS.items()]))
