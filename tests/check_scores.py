"""Fail unless `evaluate` gives what scikit-learn, seqeval and rouge-score make of `predict`'s lines, on 1 and 3 ranks.

python tests/check_scores.py [BINARY]      (it downloads four real checkpoints)
"""

import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rouge_score.rouge_scorer import RougeScorer
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn

Rows = list[dict[str, Any]]
DATA = Path(__file__).parent.parent / "data"
SHARES = ["precision", "recall", "f1"]
ROUGES = ["rouge1", "rouge2", "rougeL", "rougeLsum"]


def read(text: str) -> Rows:
    return [json.loads(line) for line in text.splitlines()]


def of_classes(rows: Rows) -> dict[str, float]:
    both = [row["label"] for row in rows], [row["prediction"] for row in rows]
    scores = {name: getattr(sklearn, f"{name}_score")(*both, pos_label="POSITIVE") for name in SHARES}
    return scores | {"accuracy": sklearn.accuracy_score(*both), "f1_macro": sklearn.f1_score(*both, average="macro")}


def of_entities(rows: Rows) -> dict[str, float]:
    both = [row["ner_tags"] for row in rows], [row["prediction"] for row in rows]
    return {name: getattr(seqeval, f"{name}_score")(*both) for name in ["accuracy", *SHARES]}


def of_answers(rows: Rows) -> dict[str, float]:
    pairs = [(row["answer"], row["prediction"]) for row in rows]
    each = [RougeScorer(ROUGES).score(*pair) for pair in pairs]
    scores = {name: sum(own[name].fmeasure for own in each) / len(rows) for name in ROUGES}
    return scores | {"exact_match": sum(wanted.strip() == got.strip() for wanted, got in pairs) / len(rows)}


def check(binary: str, model: str, rows: Rows, score: Callable[[Rows], dict[str, float]]) -> None:
    first = None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        for ranks in ["1", "3"]:
            flags = ["--model", model, "--data", f"{folder}/rows.jsonl", "--device", "cpu", "--ranks", ranks]
            flags += ["--max-new-tokens", "40"] if score is of_answers else []
            more = ["--json", "--predict-with-generate"] if score is of_answers else ["--json"]
            (ours,) = read(subprocess.check_output([binary, "evaluate", *flags, *more], text=True))
            theirs = score(read(subprocess.check_output([binary, "predict", *flags], text=True)))
            print(model, f"on {ranks}:", {name: round(own, 4) for name, own in ours.items()}, flush=True)
            if theirs != (first := first or theirs) or any(
                abs(ours[f"eval_{name}"] - own) > 1e-12 for name, own in theirs.items()
            ):
                sys.exit(f"expected {theirs}, and on one rank {first}")


def main() -> None:
    binary = sys.argv[1] if len(sys.argv) > 1 else "target/release/candle-zero"
    # A question counts as praise, and a ship as a miscellany, so that each model makes errors.
    reviews = csv.DictReader((DATA / "reviews.csv").read_text().splitlines())
    rows: Rows = [row | {"label": "NEGATIVE" if row["label"] == "complaint" else "POSITIVE"} for row in reviews]
    check(binary, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", rows, of_classes)
    rows = read((DATA / "voyages.jsonl").read_text().replace("-SHIP", "-MISC").replace("-PORT", "-LOC"))
    check(binary, "dslim/bert-base-NER", rows, of_entities)
    pairs = read((DATA / "pirate-pairs-eval.jsonl").read_text())
    rows = [{"question": row["prompt"], "answer": row["rejected"]} for row in pairs]
    for model in ["google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"]:
        check(binary, model, rows, of_answers)


if __name__ == "__main__":
    main()
