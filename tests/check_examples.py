"""Scores an example's output folder in transformers, on the example's held-out rows.

python tests/check_examples.py OUTPUT_DIR
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

# Stock Whisper computes the encoder's positions, of which transformers reads a rounded copy, and approximates GELU.
TOLERANCE = 2e-3

Rows = list[tuple[torch.Tensor, torch.Tensor]]


def load(kind: Any, folder: Path) -> Any:
    model, found = kind.from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["mismatched_keys"], found
    return model.eval()


def times(folder: Path) -> Rows:
    model, tokenizer = load(transformers.AutoModel, folder), transformers.AutoTokenizer.from_pretrained(folder)
    hours = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
    minutes = ["", "five", "ten", "quarter", "twenty", "twenty-five", "half"]

    def words(hour: int, fives: int) -> str:
        if fives > 6:
            return f"{minutes[12 - fives]} to {hours[(hour + 1) % 12]}"
        return f"{minutes[fives]} past {hours[hour]}" if fives else f"{hours[hour]} o'clock"

    def embed(texts: list[str]) -> torch.Tensor:
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        return torch.nn.functional.normalize((model(**batch)[0] * batch["attention_mask"][..., None]).sum(1))

    def scores(first: int) -> torch.Tensor:
        clock = [divmod(row * 53 % 144, 12) for row in range(first, first + 16)]
        return 20 * embed([words(*time) for time in clock]) @ embed([f"{h + 1}:{f * 5:02}" for h, f in clock]).T

    return [(scores(first), torch.arange(16)) for first in (112, 128)]


def shapes(folder: Path) -> Rows:
    model = load(transformers.AutoModelForImageClassification, folder)
    assert model.config.id2label == {0: "disc", 1: "square", 2: "cross"}
    assert transformers.AutoImageProcessor.from_pretrained(folder).size["height"] == model.config.image_size

    def draw(row: int) -> torch.Tensor:
        share = torch.tensor([(row + 1) * (row + 7) * (37 + 14 * choice) % 101 / 100 for choice in range(6)])
        x = (torch.arange(224.0)[None] - (80 + 64 * share[0])).abs()
        y = (torch.arange(224.0)[:, None] - (80 + 64 * share[1])).abs()
        radius = 40 + 30 * share[2]
        square = torch.maximum(x, y) < radius
        inside = [torch.hypot(x, y) < radius, square, square & (torch.minimum(x, y) < radius / 4)][row % 3]
        return torch.where(inside, 1.5 * share[3:, None, None] - 1, 1.0)

    return [(model(torch.stack([draw(row) for row in range(36, 48)])).logits, torch.arange(36, 48) % 3)]


def tunes(folder: Path) -> Rows:
    model = load(transformers.AutoModelForSpeechSeq2Seq, folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    names, pitches = [" do", " mi", " so", " la"], np.array([262, 659, 1568, 3520], np.float32)
    prompt = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    # In f32, as in the example: the rounding of a high note's phase is a noise that the features show.
    time, rows = np.arange(16000, dtype=np.float32) / 16000, []
    for row in range(48, 64):
        notes = np.array([row * 27 % 64 // place % 4 for place in (16, 4, 1)])
        phase = 2 * np.pi * pitches[notes[(time * 3).astype(int)]] * time
        clip = np.sqrt(np.maximum(-np.cos(6 * np.pi * time), 0)) * (0.3 * np.sin(phase) + 0.1 * np.sin(2 * phase))
        features = processor.feature_extractor(clip, sampling_rate=16000, return_tensors="pt").input_features
        text = prompt + "".join(names[note] for note in notes) + "<|endoftext|>"
        ids = processor.tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
        assert ids.shape == (1, 8)
        rows.append((model(features, decoder_input_ids=ids[:, :-1]).logits[0, -4:], ids[0, -4:]))
    return rows


def main(folder: Path) -> None:
    rows_of = {"bert": times, "vit": shapes, "whisper": tunes}
    with torch.no_grad():
        rows = rows_of[json.loads((folder / "config.json").read_text())["model_type"]](folder)
    logits, targets = (torch.cat(parts) for parts in zip(*rows, strict=True))
    loss = torch.nn.functional.cross_entropy(logits, targets).item()
    accuracy = (logits.argmax(1) == targets).double().mean().item()
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    for name, value in [("eval_loss", loss), ("eval_accuracy", accuracy)]:
        print(f"{name}: {value:.6f} in transformers, {last[name]:.6f} in the run")
        assert abs(value - last[name]) < TOLERANCE * value


if __name__ == "__main__":
    main(Path(sys.argv[1]))
