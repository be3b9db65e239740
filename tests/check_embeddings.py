"""Fine-tune real encoders as embedding models, and fail unless sentence-transformers gives `predict`'s vectors.

    python tests/check_embeddings.py [BINARY]      (it needs peft too)
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from sentence_transformers import SentenceTransformer

TIMES = str(Path(__file__).parent.parent / "data" / "times.csv")
TEXTS = ["ten to five", " 4:50\n", "Übersetze: «good night» 🌙", "A text that is cut. " * 150]
RUNS = [
    "sentence-transformers/all-MiniLM-L6-v2 --ranks 2",
    "sentence-transformers/all-MiniLM-L6-v2 --lora-r 4",
    "distilbert/distilbert-base-uncased --task embedding",
    "FacebookAI/roberta-base --task embedding --lora-r 4",
]
TOLERANCE = 1e-5


def main() -> None:
    binary = sys.argv[1] if len(sys.argv) > 1 else "target/release/candle-zero"
    for run in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            model, texts = f"{folder}/model", Path(folder, "texts.jsonl")
            flags = f"--device cpu --max-steps 3 --learning-rate 1e-3 --model {run}".split()
            subprocess.run([binary, "train", "--data", TIMES, "--output-dir", model, *flags], check=True)
            texts.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
            lines = subprocess.check_output([binary, "predict", "--device", "cpu", "--model", model, "--data", texts])
            ours = [json.loads(line)["embedding"] for line in lines.splitlines()]
            worst = abs(SentenceTransformer(model, device="cpu").encode(TEXTS) - ours).max()
        print(f"== {run}: the worst value is off by {worst:.1e}", flush=True)
        if not worst < TOLERANCE:
            sys.exit(1)


if __name__ == "__main__":
    main()
