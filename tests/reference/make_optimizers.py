"""Train two reference cases with each optimizer's counterpart, and record the numbers. See README.md."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import bitsandbytes
import lion_pytorch
import torch
import transformers
from make_reference import BATCH, CLIP, STEPS, Json, collate, load, no_decay, on_disk
from safetensors.torch import load_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

HERE = Path(__file__).parent
DECAY = 0.1
QUANTIZER = "bitsandbytes.backends.cpu.ops._quant_blockwise_fp32_direct"
# PyTorch's parameter groups, with one tensor each, and its name.
Groups = list[Json]


class Lamb(torch.optim.Optimizer):
    """Algorithm 2 of You and others, "Large Batch Optimization for Deep Learning", with bounds on the trust ratio."""

    def __init__(self, groups: Groups, bounds: tuple[float, float] = (0.0, float("inf"))) -> None:
        super().__init__(groups, {})
        self.bounds = bounds

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            (p,) = group["params"]
            t, m, v = self.state[p].get("moments", (0, 0.0, 0.0))
            self.state[p]["moments"] = t, m, v = t + 1, 0.9 * m + 0.1 * p.grad, 0.999 * v + 0.001 * p.grad**2
            update = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-8) + group["weight_decay"] * p
            p -= group["lr"] * (p.norm() / update.norm()).clamp(*self.bounds) * update


class NoBfloat16(TorchFunctionMode):
    """Keeps torch.optim.Muon's iteration in float32, as ours is in a float32 run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Json | None = None) -> Any:
        return func(*args, **{k: torch.float32 if v is torch.bfloat16 else v for k, v in (kwargs or {}).items()})


def quantize(values: Tensor, levels: Tensor, scales: Tensor, codes: Tensor, block: int) -> None:
    """To the nearest level, which bitsandbytes only nears on the CPU. As ours, it never rounds a square to zero."""
    for index, (own, out) in enumerate(zip(values.flatten().split(block), codes.view(-1).split(block))):
        scales[index] = own.abs().max()
        nearest = torch.bucketize(own / scales[index].clamp(min=1e-38), (levels[:-1] + levels[1:]) / 2)
        out.copy_(nearest.maximum((own > 0).long()))


def muon(groups: Groups, adamw_lr: float, **settings: Any) -> list[torch.optim.Optimizer]:
    tables = ("embed_tokens", "shared", "lm_head", "relative_attention_bias")
    hidden = [g for g in groups if g["params"][0].dim() == 2 and not any(word in g["name"] for word in tables)]
    others = [g | dict(lr=adamw_lr) for g in groups if all(g is not h for h in hidden)]
    return [torch.optim.Muon(hidden, **settings), torch.optim.AdamW(others)]


def grouped(groups: Groups) -> torch.optim.Optimizer:
    for group in groups:
        if ".layers.0." in group["name"]:
            group.update(lr=3e-3, weight_decay=2.0)
        if ".mlp." in group["name"]:
            group.update(lr=2e-4)
    return torch.optim.AdamW(groups)


@dataclass
class Recipe:
    case: str
    rate: float
    flags: str
    make: Callable[[Groups], Any]
    # Without `NoBfloat16` and `quantize`.
    as_published: bool = False


adafactor = partial(transformers.Adafactor, relative_step=False)
adamw_8bit = partial(bitsandbytes.optim.AdamW8bit, min_8bit_size=0)
RECIPES = dict(
    adamw=Recipe(
        "llama", 1e-3, "--optim adamw_torch --param-group layers.0:lr=3e-3,weight_decay=2 --param-group mlp:lr=2e-4",
        grouped),
    adam=Recipe("llama", 1e-3, "--optim adam", torch.optim.Adam),
    adamw_8bit=Recipe("llama", 1e-3, "--optim adamw_bnb_8bit", adamw_8bit),
    adamw_8bit_published=Recipe("llama", 1e-3, "--optim adamw_8bit", adamw_8bit, True),
    sgd=Recipe("llama", 0.1, "--optim sgd --optim-args momentum=0.9", partial(torch.optim.SGD, momentum=0.9)),
    sgd_plain=Recipe("llama", 0.1, "--optim sgd", torch.optim.SGD),
    sgd_nesterov=Recipe(
        "llama", 0.1, "--optim sgd --optim-args momentum=0.8,nesterov=True",
        partial(torch.optim.SGD, momentum=0.8, nesterov=True)),
    lion=Recipe("llama", 1e-3, "--optim lion", lion_pytorch.Lion),
    adafactor=Recipe("t5", 1e-3, "--optim adafactor", partial(adafactor, scale_parameter=False)),
    adafactor_scaled=Recipe(
        "llama", 1e-2, "--optim adafactor --optim-args scale_parameter=true,clip_threshold=0.7,decay_rate=-0.5",
        partial(adafactor, scale_parameter=True, clip_threshold=0.7, decay_rate=-0.5)),
    lamb=Recipe("llama", 1e-2, "--optim lamb", Lamb),
    lamb_bounded=Recipe(
        "llama", 1e-2, "--optim lamb --optim-args min_coeff=0.3,max_coeff=0.9", partial(Lamb, bounds=(0.3, 0.9))),
    muon=Recipe("llama", 2e-2, "--optim muon --optim-args adamw_lr=1e-3", partial(muon, adamw_lr=1e-3)),
    muon_published=Recipe(
        "llama", 2e-2, "--optim muon --optim-args adamw_lr=1e-3", partial(muon, adamw_lr=1e-3), True),
    muon_matched=Recipe(
        "t5", 1e-3, "--optim muon --optim-args adjust_lr_fn=match_rms_adamw,nesterov=false,momentum=0.8,ns_steps=3",
        partial(muon, adamw_lr=1e-3, adjust_lr_fn="match_rms_adamw", nesterov=False, momentum=0.8, ns_steps=3)),
)


def summary(moved: Tensor) -> list[float]:
    """The norm of a tensor's movement, and its product with fixed values that look random and have variance 1."""
    moved = moved.flatten().double()
    probe = (torch.arange(len(moved), dtype=torch.float64) ** 2).sin() * 2**0.5
    return [float(f"{value:.7g}") for value in (moved.norm(), moved @ probe)]


def record(recipe: Recipe) -> Json:
    folder = HERE / "cases" / recipe.case
    model, rows = load(folder, {}), [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]
    exempt = no_decay(model)
    made = recipe.make([
        dict(params=[p], name=name, lr=recipe.rate, weight_decay=0.0 if name in exempt else DECAY)
        for name, p in model.named_parameters()])
    optimizers = made if isinstance(made, list) else [made]
    schedules = [transformers.get_linear_schedule_with_warmup(optimizer, 0, STEPS) for optimizer in optimizers]
    losses, grad_norms = [], []
    for step in range(STEPS):
        start = step * BATCH % len(rows)
        loss = model(**collate(rows[start:start + BATCH])).loss
        loss.backward()
        losses.append(loss.item())
        grad_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        for optimizer, schedule in zip(optimizers, schedules):
            with contextlib.ExitStack() as changes:
                if not recipe.as_published:
                    changes.enter_context(NoBfloat16())
                    changes.enter_context(mock.patch(QUANTIZER, quantize))
                optimizer.step()
            schedule.step()
        model.zero_grad()
    first, final = load_file(folder / "model.safetensors"), on_disk(model, {})
    return dict(
        case=recipe.case, flags=f"{recipe.flags} --learning-rate {recipe.rate} --weight-decay {DECAY}", losses=losses,
        grad_norms=grad_norms, moved={name: summary(final[name] - first[name]) for name in sorted(first)})


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    records = {name: record(recipe) for name, recipe in RECIPES.items()}
    records["versions"] = {name: version(name) for name in ("torch", "transformers", "bitsandbytes", "lion-pytorch")}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in records.items())
    (HERE / "optimizers.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
