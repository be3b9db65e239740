"""Record PyTorch's loss and gradients for one of candle-transformers' modules, as tests/modules/case.rs reads them.

`text.py` and `media.py` beside this file call it. They need PyTorch and transformers 5.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

HERE = Path(__file__).parent
CASES = HERE.parent.parent / "modules"
SAMPLES = 3


def config_of(name: str) -> dict[str, Any]:
    """The keys that the Rust test gives the case."""
    tiny, text, media = (json.loads((CASES / f"{kind}.json").read_text()) for kind in ("tiny", "text", "media"))
    return tiny | (text | media).get(name, {})


def ids(sample: int) -> torch.Tensor:
    return torch.tensor([[[3, 1, 4, 1, 5]], [[9, 2, 6, 5, 3]], [[8, 7, 10, 2, 4]]][sample % SAMPLES])


def features(dims: list[int], sample: int) -> torch.Tensor:
    values = [math.sin(at * at % 1009 * 0.7 + at + sample * (at % 7 + 1)) for at in range(math.prod(dims))]
    return torch.tensor(values).reshape(dims)


def randomise(model: torch.nn.Module) -> None:
    """Give every tensor values that are not zero, on which activations stay near 1."""
    torch.manual_seed(0)
    for name, tensor in model.named_parameters():
        noise = torch.randn_like(tensor)
        if tensor.dim() > 1:
            tensor.data = noise / math.sqrt(tensor[0].numel())
        else:
            tensor.data = 1 + 0.15 * noise if name.endswith("weight") else 0.2 * noise


Tensors = dict[str, torch.Tensor]


def record(
    name: str,
    model: torch.nn.Module,
    forward: Callable[[int], torch.Tensor],
    as_candle_names: Callable[[Tensors], Tensors] = lambda tensors: tensors,
) -> None:
    """`forward` gives a sample's output. `as_candle_names` renames, splits or drops tensors where the module does."""
    randomise(model.eval())
    outputs = [forward(sample) for sample in range(SAMPLES)]
    losses = [(output * features(list(output.shape), SAMPLES)).sum() / math.sqrt(output.numel()) for output in outputs]
    loss = torch.stack(losses).mean()
    loss.backward()
    gradients = {key: own.grad if own.grad is not None else 0 * own for key, own in model.named_parameters()}
    weights = {key: own for key, own in model.state_dict().items() if own.is_floating_point()}
    stored = {"loss": loss}
    for prefix, tensors in ("weight", weights), ("gradient", gradients):
        stored |= {f"{prefix}/{key}": own for key, own in as_candle_names(tensors).items()}
    save_file({key: own.detach().contiguous().clone() for key, own in stored.items()}, HERE / f"{name}.safetensors")
