"""Records what transformers and pyarrow make of the model-written rows in this folder: `python record.py`.

Labels are `apply_chat_template`'s assistant mask. Tokenizers are loaded as `PreTrainedTokenizerFast`, which follows
`tokenizer.json` as it is.
"""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

HERE = Path(__file__).parent
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|header|>", "<|/header|>", "<|eot|>", "<|eom|>"]
# SmolLM2's template with a generation block round each answer and its end.
SMOLLM2_TURN = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
SMOLLM2_MARKED = (
    "{% if message['role'] == 'assistant' %}{{ '<|im_start|>assistant\n' }}"
    "{% generation %}{{ message['content'] + '<|im_end|>' }}{% endgeneration %}{{ '\n' }}"
    "{% else %}" + SMOLLM2_TURN + "{% endif %}"
)
# SmolLM3's template writes the day's date.
SMOLLM3_TODAY = 'strftime_now("%d %B %Y")'

Row = dict[str, Any]


def rows(name: str) -> list[Row]:
    return [json.loads(line) for line in (HERE / name).read_text().splitlines()]


def write(name: str, samples: list[Row]) -> None:
    (HERE / "expected" / f"{name}.jsonl").write_text(
        "".join(json.dumps(sample, separators=(",", ":")) + "\n" for sample in samples)
    )


def record_chats(name: str, tokenizer: Any, template: str, chats: list[Row]) -> None:
    samples = []
    for chat in chats:
        encoded = tokenizer.apply_chat_template(
            chat["messages"],
            tools=chat.get("tools"),
            chat_template=template,
            return_dict=True,
            return_assistant_tokens_mask=True,
        )
        ids, mask = encoded["input_ids"], encoded["assistant_masks"]
        samples.append({"input_ids": ids, "labels": [i if kept else -100 for i, kept in zip(ids, mask, strict=True)]})
    write(name, samples)


def record_styles(chats: list[Row]) -> None:
    trained = ByteLevelBPETokenizer()
    texts = [message["content"] for chat in chats for message in chat["messages"]]
    texts += ["user\n\nassistant\n\nsystem"] * 2
    trained.train_from_iterator(texts, special_tokens=SPECIAL, show_progress=False)
    trained.save(str(HERE / "tokenizer.json"), pretty=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(HERE / "tokenizer.json"), bos_token="<s>", eos_token="</s>")
    for style in sorted((HERE / "styles").glob("*.jinja")):
        record_chats(style.stem, tokenizer, style.read_text(), chats)


def record_hub_models(chats: list[Row]) -> None:
    without_calls = [chat for chat in chats if "tools" not in chat]
    for name, model, old, new in [
        ("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", SMOLLM2_TURN, SMOLLM2_MARKED),
        ("smollm3", "HuggingFaceTB/SmolLM3-3B", SMOLLM3_TODAY, '"1 May 2025"'),
    ]:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
        assert old in tokenizer.chat_template
        record_chats(name, tokenizer, tokenizer.chat_template.replace(old, new), without_calls)

    bert = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    pairs = [bert(row["premise"], row["hypothesis"], truncation=True, max_length=16) for row in rows("pairs.jsonl")]
    write("bert", [{key: pair[key] for key in ("input_ids", "token_type_ids")} for pair in pairs])


def record_parquet(chats: list[Row]) -> None:
    """Parquet has no column of mixed types, so arguments and tools are JSON in strings, as they are on the Hub."""
    table = []
    for chat in json.loads(json.dumps(chats)):
        for call in (call for message in chat["messages"] for call in message.get("tool_calls", [])):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        tools = json.dumps(chat["tools"]) if "tools" in chat else None
        table.append({"messages": chat["messages"], "tools": tools, "image": b"\x89\xff", "score": 0.5})
    pq.write_table(pa.Table.from_pylist(table), HERE / "chats.parquet", row_group_size=4, store_schema=False)
    tokens = pa.Table.from_pylist(rows("expected/tools.jsonl"))
    pq.write_table(tokens, HERE / "tokens.parquet", compression="zstd", store_schema=False)


if __name__ == "__main__":
    (HERE / "expected").mkdir(exist_ok=True)
    for record in (record_styles, record_hub_models, record_parquet):
        record(rows("chats.jsonl"))
