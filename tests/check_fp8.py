"""Check a whole model's gradients under --fp8 against a PyTorch whose projections round in the same way.

python tests/check_fp8.py target/release/candle-zero
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

TOLERANCE = 1e-4
# A value within a few last bits of the middle between two codes may go to either, which moves its sample's gradients by
# up to a tenth. So PyTorch gets to break such ties in each direction.
NUDGES = (1, 1 + 3e-7, 1 - 3e-7)
# With these, the first update is the gradient times a million.
DESCENT = "--adam-beta1 0 --adam-beta2 0 --adam-epsilon 1e9 --learning-rate 1e15 --max-grad-norm 0 --max-steps 1"


def rounded(values: Tensor) -> Tensor:
    return values.to(torch.float8_e4m3fn).float()


def in_rows(rows: Tensor, nudge: float) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 448
    return rounded(rows * (1 / scales) * nudge), scales


def power_of_two(least: Tensor) -> Tensor:
    return least.clamp_min(1e-30).log2().ceil().exp2()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, nudge: float) -> Tensor:
        blocks = torch.nn.functional.pad(weight.flatten(), (0, -weight.numel() % 128)).view(-1, 128)
        scales = power_of_two(blocks.abs().amax(-1, keepdim=True) / 448)
        weight = (rounded(blocks / scales) * scales).flatten()[: weight.numel()].view_as(weight)
        (x, of_x), context.nudge = in_rows(x, nudge), nudge
        context.save_for_backward(x, of_x, weight)
        return x * of_x @ weight.T

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, of_x, weight), (dy, of_dy) = context.saved_tensors, in_rows(dy, context.nudge)
        shared = power_of_two(of_x * of_dy)
        x = rounded(x.half() * (of_x * of_dy / shared).half()) * shared
        return dy * of_dy @ weight, dy[0].T @ x[0], None


def join(layers: list[torch.nn.Linear], nudge: float) -> None:
    """Makes them one product, which the first computes."""
    results: list[Tensor] = []

    def forward(x: Tensor) -> Tensor:
        if not results:
            whole = Product.apply(x, torch.cat([layer.weight for layer in layers]), nudge)
            results.extend(whole.split([layer.out_features for layer in layers], -1))
        return results.pop(0)

    for layer in layers:
        layer.forward = forward


def largest_error(binary: str, case: Path, nudge: float) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(case, dtype=torch.float32)
    for layer in model.model.layers:
        for module, products in [(layer.self_attn, ["q k v", "o"]), (layer.mlp, ["gate up", "down"])]:
            for names in products:
                join([getattr(module, f"{name}_proj") for name in names.split()], nudge)
    rows = [json.loads(line) for line in (case / "train.jsonl").read_text().splitlines()[:12]]
    for row in rows:
        logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
        torch.nn.functional.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum").backward()
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    with tempfile.TemporaryDirectory() as output:
        flags = f"--fp8 --device cpu --ranks 1 --no-shuffle --per-device-train-batch-size 12 {DESCENT}"
        files = [f"--model={case}", f"--data={case}/train.jsonl", f"--output-dir={output}"]
        subprocess.run([binary, "train", *files, *flags.split()], check=True, capture_output=True)
        after = load_file(f"{output}/model.safetensors")
    both = [((own.data - after[name]) / 1e6, own.grad / targets) for name, own in model.named_parameters()]
    return max(((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in both)


def agrees(binary: str, case: Path) -> bool:
    worst = min(largest_error(binary, case, nudge) for nudge in NUDGES)
    print(f"{case.name}: the worst gradient is off by {worst:.1e}")
    return worst < TOLERANCE


if __name__ == "__main__":
    cases = Path(__file__).with_name("reference") / "cases"
    sys.exit(not all([agrees(sys.argv[1], cases / name) for name in ("llama", "llama_tied", "qwen3")]))
