"""Check a fine-tune against transformers: `python tests/check_with_transformers.py OUTPUT_DIR EVAL_DATA`.

transformers loads the folder, tokenises the rows itself, and must find the last `eval_loss` of `metrics.jsonl`.
The rows are chats that end in their only answer, or for T5 a `question` and an `answer`.

peft loads an adapter's folder. Give the output of `export --merge-adapter --dtype f32` as a third argument, and
transformers must find the same logits in that folder alone.
"""

import json
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

TOLERANCE = 1e-5
LOGIT_TOLERANCE = 1e-4


def encode(tokenizer: Any, row: dict[str, Any]) -> tuple[list[int], list[int]]:
    if "messages" not in row:
        return tokenizer(row["question"]).input_ids, tokenizer(row["answer"]).input_ids
    prompt = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True, return_dict=False)
    ids = tokenizer.apply_chat_template(row["messages"], return_dict=False)
    end = ids.index(tokenizer.eos_token_id, len(prompt)) + 1
    return ids, [token if len(prompt) <= at < end else -100 for at, token in enumerate(ids)]


def load_model(folder: Path) -> Any:
    is_t5 = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto: Any = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    model, problems = auto.from_pretrained(folder, output_loading_info=True)
    if any(problems.values()):
        sys.exit(f"{folder} does not load cleanly: {problems}")
    return model


def load_adapter(folder: Path) -> Any:
    is_t5 = peft.PeftConfig.from_pretrained(str(folder)).task_type == "SEQ_2_SEQ_LM"
    auto = peft.AutoPeftModelForSeq2SeqLM if is_t5 else peft.AutoPeftModelForCausalLM
    return auto.from_pretrained(str(folder), dtype=torch.float32)


@torch.no_grad()
def main() -> None:
    folder, data, *merged_folders = map(Path, sys.argv[1:])
    model = load_adapter(folder) if (folder / "adapter_config.json").exists() else load_model(folder)
    merged, is_t5 = [load_model(path) for path in merged_folders], model.config.is_encoder_decoder
    # Not AutoTokenizer, which rebuilds some tokenizers instead of following tokenizer.json.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    loss_sum, targets = 0.0, 0
    for line in data.read_text().splitlines():
        ids, labels = encode(tokenizer, json.loads(line))
        inputs = {"input_ids": torch.tensor([ids]), "labels": torch.tensor([labels])}
        logits = model(**inputs).logits[0]
        for other in merged:
            error = (other(**inputs).logits[0] - logits).norm() / logits.norm()
            if error > LOGIT_TOLERANCE:
                sys.exit(f"the merged model's logits are off by {error:.1e}")
        logits, labels = (logits, labels) if is_t5 else (logits[:-1], labels[1:])
        # In f64, since PyTorch's f32 sum over a large vocabulary loses the smallest probabilities.
        loss_sum += torch.nn.functional.cross_entropy(logits.double(), torch.tensor(labels), reduction="sum").item()
        targets += sum(label != -100 for label in labels)
    ours = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]
    print(f"candle-zero {ours:.7f}, transformers {loss_sum / targets:.7f}")
    sys.exit(abs(ours / (loss_sum / targets) - 1) > TOLERANCE)


if __name__ == "__main__":
    main()
