"""Check that greedy batches of a real model give transformers' answers.

python tests/check_generation.py target/release/candle-zero
"""

import json
import subprocess
import sys

import torch
import transformers

MODEL, PROMPTS, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", "data/pirate-pairs-eval.jsonl", 32


def main() -> None:
    flags = f"generate --device cpu --model {MODEL} --data {PROMPTS} --max-new-tokens {TOKENS}"
    rows = [json.loads(line) for line in subprocess.check_output([sys.argv[1], *flags.split()]).splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = model.generate(**batch, do_sample=False, max_new_tokens=TOKENS)[:, batch["input_ids"].shape[1] :]
    both = zip(rows, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
    wrong = [(row["completion"], theirs) for row, theirs in both if row["completion"] != theirs]
    print(f"{len(rows) - len(wrong)} of {len(rows)} answers are the same", *wrong, sep="\n")
    sys.exit(bool(wrong) or not rows)


if __name__ == "__main__":
    main()
