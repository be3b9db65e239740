"""Records what transformers, pyarrow and openpyxl make of the model-written rows in this folder. Run it there.

Labels are `apply_chat_template`'s assistant mask. Tokenizers are loaded as `PreTrainedTokenizerFast`, which follows
`tokenizer.json` as it is.
"""

import datetime
import json
import tempfile
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import ByteLevelBPETokenizer, Tokenizer, models, normalizers, processors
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


def write_workbook(name: str, sheets: dict[str, list[list[Any]]], formats: dict[str, str]) -> None:
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, cells in sheets.items():
        sheet = book.create_sheet(title)
        for row in cells:
            sheet.append(row)
        for cell, number_format in formats.items():
            sheet[cell].number_format = number_format
    book.save(HERE / "formats" / name)


def record_formats() -> None:
    """The rows of `LINES` in formats.rs, with columns of other types beside them."""
    (HERE / "formats").mkdir(exist_ok=True)
    columns = {"question": ["a, é\nb", "1;2"], "answer": ['say "c"', "3"]}
    times = pa.array([0, None], pa.timestamp("s", tz="UTC"))
    others = {"created_at": times, "source": pa.array(["web", "web"]).dictionary_encode(), "x": [float("nan"), None]}
    table = pa.table(columns | others)
    for codec in ("none", "snappy", "gzip", "brotli", "lz4", "zstd"):
        pq.write_table(table, HERE / "formats" / f"{codec}.parquet", compression=codec, write_statistics=False)
    for name, writer, packing in [("stream", pa.ipc.new_stream, None), ("file", pa.ipc.new_file, "lz4")]:
        options = pa.ipc.IpcWriteOptions(compression=packing)
        with writer(HERE / "formats" / f"{name}.arrow", table.schema, options=options) as file:
            file.write_table(table, max_chunksize=1)
    pq.write_table(pa.table({"input_ids": [[id % 100 for id in range(3000)]]}), HERE / "formats" / "long.parquet")

    header = ["question", "answer"]
    cells: list[list[Any]] = [["Quiz"], [], [None, *header], [None, "a, é\nb", 'say "c"'], [], [None, "1;2", 3]]
    write_workbook("sheets.xlsx", {"Notes": [["Made in May"]], "Test": [header, ["no", "no"]], "Train": cells}, {})
    write_workbook("twins.xlsx", {"May": cells, "June": cells}, {})
    write_workbook("error.xlsx", {"Sheet": [header, ["q", "#DIV/0!"]]}, {})
    answers = [42, 7, 1.5, 1.25, 0.05, 0.1 + 0.2, datetime.date(2024, 5, 3), True]
    formats = {"B3": "000", "B4": "0.00", "B5": "0.0", "B6": "0%"}
    write_workbook("numbers.xlsx", {"Sheet": [header, *(["q", answer] for answer in answers)]}, formats)


def record_tokenizers() -> None:
    """What `AutoTokenizer` makes of one small SentencePiece-like `tokenizer.json` under each of several settings."""
    letters = ["<unk>", "<s>", "</s>", "▁", *"abcAB<>[]/|", "▁a", "ab", "▁ab"]
    merges = [("▁", "a"), ("a", "b"), ("▁a", "b")]
    tokenizer = Tokenizer(models.BPE({text: id for id, text in enumerate(letters)}, merges, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(letters[:3])
    special = {str(id): {"content": letters[id], "special": True} for id in range(3)}
    new = {"18": {"content": "<A>", "special": True, "rstrip": True}, "19": {"content": "[B]", "special": False}}
    llama, plain = {"tokenizer_class": "LlamaTokenizer"}, {"tokenizer_class": "PreTrainedTokenizerFast"}
    settings = "tokenizer_config.json"
    text, cases = "ab a</s>ab <s> a<A> ab[B]a  b", []
    folders: list[tuple[str, dict[str, Any]]] = [
        *((family, {settings: llama}) for family in ("llama", "mistral", "phi3")),
        ("llama", {settings: llama | {"legacy": True}}),
        ("llama", {settings: {"tokenizer_class": "LlamaTokenizerFast", "legacy": False, "add_bos_token": False}}),
        ("llama", {settings: llama | {"add_prefix_space": False}}),
        ("llama", {settings: llama | {"legacy": True, "added_tokens_decoder": special | new}}),
        ("llama", {settings: plain | {"added_tokens_decoder": special | new}}),
        ("llama", {settings: plain | {"additional_special_tokens": ["[B]"], "pad_token": "<A>"}}),
        ("llama", {settings: plain, "added_tokens.json": {"[B]": 19, "<A>": 18}}),
        ("llama", {settings: plain, "special_tokens_map.json": {"sep_token": {"content": "<A>", "lstrip": True}}}),
    ]
    for family, files in folders:
        files = files | {"config.json": {"model_type": family, "vocab_size": 32}}
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save(f"{folder}/tokenizer.json")
            for name, contents in files.items():
                Path(folder, name).write_text(json.dumps(contents))
            cases.append({"files": files, "text": text, "ids": AutoTokenizer.from_pretrained(folder)(text).input_ids})
    tokenizer.save(str(HERE / "pieces.json"), pretty=False)
    write("tokenizers", cases)


if __name__ == "__main__":
    (HERE / "expected").mkdir(exist_ok=True)
    for record in (record_styles, record_hub_models, record_parquet):
        record(rows("chats.jsonl"))
    record_formats()
    record_tokenizers()
