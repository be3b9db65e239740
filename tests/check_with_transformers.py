"""Check a fine-tune against transformers: `python tests/check_with_transformers.py OUTPUT_DIR EVAL_DATA`.

transformers loads the folder, tokenises the rows itself, and must find the last `eval_loss` of `metrics.jsonl`.
The rows are chats that end in their only answer, or for T5 a `question` and an `answer`.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

TOLERANCE = 1e-5


def encode(tokenizer: Any, row: dict[str, Any]) -> tuple[list[int], list[int]]:
    if "messages" not in row:
        return tokenizer(row["question"]).input_ids, tokenizer(row["answer"]).input_ids
    prompt = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True, return_dict=False)
    ids = tokenizer.apply_chat_template(row["messages"], return_dict=False)
    end = ids.index(tokenizer.eos_token_id, len(prompt)) + 1
    return ids, [token if len(prompt) <= at < end else -100 for at, token in enumerate(ids)]


@torch.no_grad()
def main() -> None:
    folder, data = map(Path, sys.argv[1:])
    is_t5 = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    model, problems = auto.from_pretrained(folder, output_loading_info=True)
    if any(problems.values()):
        sys.exit(f"the folder does not load cleanly: {problems}")
    # Not AutoTokenizer, which rebuilds some tokenizers instead of following tokenizer.json.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    loss_sum, targets = 0.0, 0
    for line in data.read_text().splitlines():
        ids, labels = encode(tokenizer, json.loads(line))
        logits = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).logits[0]
        logits, labels = (logits, labels) if is_t5 else (logits[:-1], labels[1:])
        # In f64, since PyTorch's f32 sum over a large vocabulary loses the smallest probabilities.
        loss_sum += torch.nn.functional.cross_entropy(logits.double(), torch.tensor(labels), reduction="sum").item()
        targets += sum(label != -100 for label in labels)
    ours = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
    print(f"candle-zero {ours:.7f}, transformers {loss_sum / targets:.7f}")
    sys.exit(abs(ours / (loss_sum / targets) - 1) > TOLERANCE)


if __name__ == "__main__":
    main()
