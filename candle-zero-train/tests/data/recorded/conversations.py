"""Random conversations. Each piece of one has a word of its own, such as `w12x`, by which a rendering shows it."""

import itertools
import random
from typing import Any

Json = dict[str, Any]

FILLERS = ["yes", "No.", "1 + 1", "é ü 猫", "a\n\nb", '"q" \\ <b>', "user", "assistant:", "{x}", "[1]", "it's"]
SPACES = ["", "", "", "", " ", "\n", "\n\n"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"Finds the {name} <now> & 'here'.",
            "parameters": {
                "type": "object",
                "properties": {"place": {"type": "string", "description": "Where."}},
                "required": ["place"],
            },
        },
    }
    for name in ("tide", "wind")
]


def conversation(seed: int) -> Json:
    """The seed's low bits say whether it has a system turn, tools and reasoning, so that every mixture occurs."""
    draw, numbers = random.Random(seed), itertools.count()
    has_system, has_tools, has_reasoning, thinks_in_content = seed & 1, seed & 2, seed & 4, seed & 8

    def text(may_be_empty: bool = False) -> str:
        if may_be_empty and draw.random() < 0.12:
            return ""
        words = [f"w{next(numbers)}x", *draw.sample(FILLERS, draw.randrange(3))]
        draw.shuffle(words)
        return draw.choice(SPACES) + " ".join(words) + draw.choice(SPACES)

    def answer(content: str | None, **more: Any) -> Json:
        reasoning = {"reasoning_content": text()} if has_reasoning and draw.random() < 0.7 else {}
        if reasoning and thinks_in_content and not more:
            content = f"<think>\n{reasoning.pop('reasoning_content').strip()}\n</think>\n\n{(content or '').strip()}"
        return {"role": "assistant", "content": content, **reasoning, **more}

    def call() -> Json:
        others: list[Json] = [{}, {"days": 2}, {"at": [1.5, True, None]}]
        arguments = {"place": f"w{next(numbers)}x é", **draw.choice(others)}
        function = {"name": draw.choice(["tide", "wind"]), "arguments": arguments}
        return {"id": f"call{next(numbers):05}", "type": "function", "function": function}

    messages = [{"role": "system", "content": text()}] if has_system else []
    for _ in range(draw.randint(1, 3)):
        messages.append({"role": "user", "content": text(may_be_empty=True)})
        while has_tools and draw.random() < 0.45:
            calls = [call() for _ in range(draw.choice([1, 1, 1, 2]))]
            messages.append(answer(draw.choice(["", "", None, text()]), tool_calls=calls))
            messages += [{"role": "tool", "tool_call_id": one["id"], "content": text()} for one in calls]
        messages.append(answer(text(may_be_empty=True)))
    return {"messages": messages, **({"tools": TOOLS} if has_tools else {})}
