"""Record what transformers, sentence-transformers and the scoring libraries make of tiny models. See README.md."""

import json
import random
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from make_reference import BATCH, Json, collate, load, on_disk
from rouge_score.rouge_scorer import RougeScorer
from safetensors.torch import save_file
from scipy import stats
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn
from transformers.trainer_pt_utils import LabelSmoother

HERE = Path(__file__).parent
OUT = HERE / "scores"
TAGS = ["O", "B-A", "I-A", "I-B"]
ROUGES = ["rouge1", "rouge2", "rougeL", "rougeLsum"]
# To ROUGE, which sees no commas, the tests' tokenizer has only six words. Every fifth token ends a line.
WORDS = [f"W{at % 6}" + "," * (at // 6) + "\n" * (at % 5 == 0) for at in range(131)]


def opened(name: str) -> tuple[Any, list[Json]]:
    rows = [json.loads(line) for line in (HERE / "cases" / name / "train.jsonl").read_text().splitlines()]
    return load(HERE / "cases" / name, {}).eval(), rows


def logits(name: str) -> tuple[list[torch.Tensor], list[Json]]:
    model, rows = opened(name)
    return [model(**collate([row])).logits[0].detach() for row in rows], rows


def of_heads() -> Json:
    outputs, rows = logits("bert_classify")
    wanted, got = [row["label"] for row in rows], [own.argmax().item() for own in outputs]
    shares = sklearn.precision_recall_fscore_support(wanted, got, average="macro", zero_division=0)
    classes = {"accuracy": sklearn.accuracy_score(wanted, got), **dict(zip(["precision", "recall", "f1"], shares))}
    probabilities = [own.softmax(0).max().item() for own in outputs]
    record: Json = {
        "bert_classify": {"scores": classes, "predictions": ["abc"[own] for own in got], "probabilities": probabilities}
    }

    outputs, rows = logits("bert_tokens")
    every = [[TAGS[own] for own in output.argmax(1)] for output in outputs]
    wanted = [[TAGS[own] for own in row["labels"] if own != -100] for row in rows]
    got = [[tag for tag, label in zip(tags, row["labels"]) if label != -100] for tags, row in zip(every, rows)]
    scores = {
        name: getattr(seqeval, f"{name}_score")(wanted, got) for name in ["accuracy", "precision", "recall", "f1"]
    }
    record["bert_tokens"] = {"scores": scores, "predictions": every}

    outputs, rows = logits("bert_regression")
    both = [row["label"] for row in rows], [own.item() for own in outputs]
    scores = {
        "loss": sklearn.mean_squared_error(*both),
        "pearson": stats.pearsonr(*both)[0],
        "spearman": stats.spearmanr(*both)[0],
    }
    return {**record, "bert_regression": {"scores": scores, "predictions": both[1]}}


def of_answers(name: str) -> Json:
    """Each row's answer is the model's own, in most rows with some words changed."""
    (model, rows), rng, made, scores, hits = opened(name), random.Random(1), [], [], []
    for at, row in enumerate(rows[:13]):
        prompt, skipped = row["input_ids"][:5], 1 if name == "t5" else len(row["input_ids"][:5])
        written = model.generate(
            torch.tensor([prompt]), max_new_tokens=12, do_sample=False, eos_token_id=1, pad_token_id=0
        )
        written = [token for token in written[0, skipped:].tolist() if token != 1]
        answer = [rng.randrange(2, 131) if at % 4 and rng.random() < 0.5 else token for token in written]
        answer += [rng.randrange(2, 131) for _ in range(at % 4)]
        causal = {"input_ids": prompt + answer + [1], "labels": [-100] * len(prompt) + answer + [1]}
        made.append({"input_ids": prompt, "labels": answer + [1]} if name == "t5" else causal)
        texts = ["".join(WORDS[token] + " " for token in tokens) for tokens in [answer, written]]
        rouge = RougeScorer(ROUGES).score(*texts)
        scores.append({"exact_match": texts[0] == texts[1], **{key: rouge[key].fmeasure for key in ROUGES}})
        likeliest = model(**collate(made[-1:])).logits[0].argmax(1).tolist()
        hits += [own == other for own, other in zip(likeliest[0 if name == "t5" else len(prompt) - 1 :], answer + [1])]
    means = {key: sum(own[key] for own in scores) / len(scores) for key in scores[0]}
    means |= {"mean_token_accuracy": sum(hits) / len(hits), "perplexity": model(**collate(made)).loss.exp().item()}
    return {"rows": made, "scores": means}


def record_gradients(name: str, model: Any, loss: torch.Tensor, names: list[str] | None = None) -> float:
    loss.backward()
    gradients = {key: own.grad for key, own in model.named_parameters() if own.grad is not None}
    gradients = on_disk(model, gradients) if names else gradients
    save_file(
        {key: own for key, own in gradients.items() if not names or any(part in key for part in names)}, OUT / name
    )
    return loss.item()


def of_smoothing(name: str) -> float:
    model, rows = opened(name)
    batch = collate(rows[:BATCH])
    loss = LabelSmoother(0.2)(model.train()(**batch), batch["labels"], shift_labels=name in ["llama", "gemma2", "rwkv"])
    return record_gradients(f"smoothed_{name}.safetensors", model, loss, ["embed", "shared", "head.", "classifier"])


def of_embeddings(pooling: str, texts: int) -> Json:
    rng = random.Random(2)
    rows = [
        [" ".join(f"w{rng.randrange(5, 131)}" for _ in range(rng.randrange(1, 9))) for _ in range(texts)]
        for _ in range(7)
    ]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(HERE / "cases" / "bert_classify", folder, dirs_exist_ok=True)
        vocabulary = {word: at for at, word in enumerate(["[PAD]", "[SEP]", "[CLS]", "[MASK]", "[UNK]"])}
        transformers.BertTokenizer({**vocabulary, **{f"w{at}": at for at in range(5, 131)}}).save_pretrained(folder)
        model = SentenceTransformer(
            modules=[modules.Transformer(folder), modules.Pooling(35, pooling)], device="cpu"
        ).eval()
    columns = [model.preprocess([row[at] for row in rows]) for at in range(texts)]
    loss = losses.MultipleNegativesRankingLoss(model)(columns, None)
    return {
        "rows": rows,
        "loss": record_gradients(f"embedding_{pooling}.safetensors", model[0].auto_model, loss),
        "anchors": model.encode([row[0] for row in rows]).tolist(),
    }


def main() -> None:
    OUT.mkdir(exist_ok=True)
    record: Json = {
        "words": WORDS,
        "tags": TAGS,
        **of_heads(),
        **{name: of_answers(name) for name in ["llama", "t5"]},
        "smoothed": {name: of_smoothing(name) for name in ["llama", "gemma2", "t5", "rwkv", "bert_classify"]},
        "embeddings": {"mean": of_embeddings("mean", 2), "cls": of_embeddings("cls", 3)},
    }
    (OUT / "expected.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
