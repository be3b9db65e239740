"""Records what transformers makes of random conversations: `python differential.py`, with transformers and trl.

The ids are those of `apply_chat_template`, and the learnt positions those of the template's generation blocks, or of
TRL's form of the template that has them. An answer of which the template drops a word is taken from the chat up to
that answer. If a word is missing even there, the chat must be refused.

For each template and chat, `expected/differential.json` has a digest of the samples, "refused", or null where
transformers decides nothing: it fails on the chat, there is no form of the template with blocks that renders it alike,
or its mask does not show which answer each block belongs to.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import jinja2
import trl
from conversations import Json, conversation
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).parent
TRLS = Path(trl.__file__).parent / "chat_templates"
CHATS = 64
# The Hub's templates of these families, as TRL ships them. Each is paired with its `_training` form.
PUBLISHED = (
    "cohere2 deepseek_r1_distill deepseekv3 gemma gemma3 gemma4 gptoss lfm2 llama3 llama3_1 llama3_2 mistral "
    "olmo3_instruct phi3 phi4 qwen2_5 qwen3 qwen3_coder qwen3_instruct_2507 qwen3_thinking_2507 smollm2"
).split()
MARKERS = r"<\|[\w/]+\|>|<｜[^｜<>]+｜>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
BLOCK = r"\{%-? (end)?generation -?%\}"
DATE = r"strftime_now\([^)]*\)"

Sample = tuple[list[int], list[int]]


def words(value: Any) -> list[str]:
    return re.findall(r"w\d+x", json.dumps(value))


def digest(samples: list[Sample]) -> str:
    total = 0
    for value in (value for ids, labels in samples for value in ids + labels):
        total = (total * 1_000_003 + value) % 2**64
    return f"{total:x}"


class Reference:
    """One template. `marked` has generation blocks; `template` is the one that the model has."""

    def __init__(self, tokenizer: Any, template: str, marked: str) -> None:
        self.tokenizer, self.template, self.marked = tokenizer, template, marked

    def render(self, chat: Json, length: int, template: str, **more: Any) -> Any:
        given = {"tools": chat.get("tools"), "chat_template": template, "tokenize": False, "keeps_last": True}
        return self.tokenizer.apply_chat_template(chat["messages"][:length], **given | more)

    def learnt(self, chat: Json, length: int, answers: list[int]) -> Sample | None:
        text = self.render(chat, length, self.template)
        if text != self.render(chat, length, self.marked):
            return None
        encoded = self.render(chat, length, self.marked, tokenize=True, return_assistant_tokens_mask=True)
        ids, mask = encoded["input_ids"], [0, *encoded["assistant_masks"], 0]
        edges = [place for place in range(len(ids) + 1) if mask[place] != mask[place + 1]]
        turns = [index for index in range(length) if chat["messages"][index]["role"] == "assistant"]
        if self.template == self.marked and answers == turns:
            return ids, [token if is_learnt else -100 for token, is_learnt in zip(ids, mask[1:-1], strict=True)]
        if len(edges) != 2 * len(turns):
            return None
        labels, offsets = [-100] * len(ids), encoded.encodings[0].offsets
        for index, start, end in zip(turns, edges[::2], edges[1::2], strict=True):
            # An answer may have several blocks, and those of two answers may touch.
            if not set(words(self.tokenizer.decode(ids[start:end]))) <= set(words(chat["messages"][index])):
                return None
            if self.template != self.marked:
                # Without blocks of its own, a template is learnt from its generation prompt on, through the end token.
                prompt = self.render(chat, index, self.template, add_generation_prompt=True)
                if text.startswith(prompt):
                    start = sum(token_end <= len(prompt) for _, token_end in offsets)
                if end == len(ids) and text.endswith("|>\n" + self.tokenizer.eos_token):
                    end -= 1
                while self.tokenizer.decode(ids[end - 1]).isspace():
                    end -= 1
            if index in answers:
                labels[start:end] = ids[start:end]
        return ids, labels

    def samples(self, chat: Json) -> list[Sample] | str | None:
        messages, samples = chat["messages"], []
        waiting = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        while waiting:
            length = waiting[-1] + 1
            text = self.render(chat, length, self.template)
            is_whole = [all(word in text for word in words(message)) for message in messages[:length]]
            others = [is_whole[index] for index in range(length) if messages[index]["role"] != "assistant"]
            if not (is_whole[-1] and all(others) and ("tools" not in chat or "Finds the wind" in text)):
                return "refused"
            samples.append(self.learnt(chat, length, [index for index in waiting if is_whole[index]]))
            waiting = [index for index in waiting if not is_whole[index]]
        known = [sample for sample in reversed(samples) if sample is not None]
        return known if len(known) == len(samples) else None

    def result(self, chat: Json, is_strict: bool) -> str | None:
        """A chat that a published template fails on or loses a call or thought of may be learnt in another form."""
        try:
            samples = self.samples(chat)
        except (jinja2.TemplateError, TypeError):
            samples = "refused"
        if samples == "refused" and not is_strict and re.search("tool_calls|<think>", json.dumps(chat)):
            return None
        return digest(samples) if isinstance(samples, list) else samples


def record(chats: list[Json], tokenizer: Any, template: str, marked: str, is_strict: bool) -> list[str | None]:
    reference = Reference(tokenizer, *(re.sub(DATE, "'1 May 2025'", source) for source in (template, marked)))
    return [reference.result(chat, is_strict) for chat in chats]


def with_markers(template: str) -> tuple[Any, list[str]]:
    """The small tokenizer of this folder, with the template's markers as special tokens."""
    markers = sorted(set(re.findall(MARKERS, template)))
    named = {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": markers}
    return PreTrainedTokenizerFast(tokenizer_file=str(HERE / "tokenizer.json"), **named), markers


def main() -> None:
    chats = [conversation(seed) for seed in range(CHATS)]
    (HERE / "conversations.jsonl").write_text("".join(json.dumps(chat, ensure_ascii=False) + "\n" for chat in chats))
    cases: list[Json] = []
    for file in sorted((HERE / "families").glob("*.jinja")):
        marked = file.read_text()
        tokenizer, markers = with_markers(marked)
        for has_blocks, template in [(True, marked), (False, re.sub(BLOCK, "{#- -#}", marked))]:
            # Where the template cuts out the reasoning, its block says nothing of where that begins.
            if not (has_blocks and "keeps_last" in marked):
                results = record(chats, tokenizer, template, marked, is_strict=True)
                cases.append({"own": file.stem, "has_blocks": has_blocks, "markers": markers, "results": results})
    for name in PUBLISHED:
        marked = (TRLS / f"{name}_training.jinja").read_text()
        tokenizer, markers = with_markers(marked)
        for form in (f"{name}.jinja", f"{name}_training.jinja"):
            results = record(chats, tokenizer, (TRLS / form).read_text(), marked, is_strict=False)
            cases.append({"trl": form, "markers": markers, "results": results})
    for model in ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
        own = tokenizer.chat_template
        marked = own if "endgeneration" in own else (TRLS / "smollm2_training.jinja").read_text()
        cases.append({"hub": model, "results": record(chats, tokenizer, own, marked, is_strict=False)})
    lines = ",\n".join(json.dumps(case, ensure_ascii=False, separators=(",", ":")) for case in cases)
    (HERE / "expected" / "differential.json").write_text(f"[\n{lines}\n]\n")
    decided = sum(result is not None for case in cases for result in case["results"])
    print(f"{decided} of {len(cases) * CHATS} are decided", file=sys.stderr)


if __name__ == "__main__":
    main()
