"""Train with and without --fp8, and compare the evaluation losses.

    python benches/fp8_curves.py scratch.json --binary target/release/candle-zero
    python benches/fp8_curves.py real.json -- --model MODEL --data FILE --eval-data FILE --max-steps 300
    python benches/fp8_curves.py curves.svg --plot real.json scratch.json

With no flags for `train`, a small Qwen3 learns the bytes of the installed PyTorch's Python files from scratch.
Plotting needs matplotlib.
"""

import argparse
import importlib.util
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 256,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 512,
}
# A shorter run ends while the loss still falls steeply, where two seeds differ by a tenth.
STEPS, ROWS, LENGTH = 2400, 32, 512
RECIPE = f"--from-scratch --max-steps={STEPS} --per-device-train-batch-size={ROWS}"
RECIPE += " --learning-rate=1e-3 --warmup-steps=100"


def from_scratch(folder: Path) -> list[str]:
    package = importlib.util.find_spec("torch")
    if not (package and package.origin):
        sys.exit("PyTorch is not installed")
    text = b"".join(file.read_bytes() for file in sorted(Path(package.origin).parent.rglob("*.py")))
    starts = list(range(0, len(text) - LENGTH, LENGTH))
    random.Random(0).shuffle(starts)
    rows = [json.dumps({"input_ids": list(text[at : at + LENGTH])}) + "\n" for at in starts[: 512 + STEPS * ROWS]]
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "eval.jsonl").write_text("".join(rows[:512]))
    (folder / "train.jsonl").write_text("".join(rows[512:]))
    return [*RECIPE.split(), f"--model={folder}", f"--data={folder}/train.jsonl", f"--eval-data={folder}/eval.jsonl"]


def train(binary: str, flags: list[str], output: Path) -> list[tuple[int, float]]:
    command = [binary, "train", "--ranks=1", "--eval-steps=50", *flags, f"--output-dir={output}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["eval_loss"]) for line in lines if "eval_loss" in line]


def plot(path: Path, files: list[Path]) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (panels,) = pyplot.subplots(1, len(files), squeeze=False, figsize=(8, 2.8), layout="constrained")
    for panel, file in zip(panels, files, strict=True):
        for (name, curve), style in zip(json.loads(file.read_text()).items(), ["-", "--"], strict=True):
            panel.plot(*zip(*curve), style, label=name, color="#c2571a" if name == "FP8" else "#5f6368")
        panel.set(title=file.stem, xlabel="step", ylabel="evaluation loss")
        panel.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--binary", default="target/release/candle-zero")
    parser.add_argument("--seed", default="42")
    parser.add_argument("--plot", type=Path, nargs="+", help="draw these results instead")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:end])
    if args.plot:
        return plot(args.output, args.plot)
    with tempfile.TemporaryDirectory() as scratch:
        flags = [*(sys.argv[end + 1 :] or from_scratch(Path(scratch))), f"--seed={args.seed}"]
        both = {"without": flags, "FP8": [*flags, "--fp8"]}
        results = {name: train(args.binary, own, Path(scratch) / name) for name, own in both.items()}
    args.output.write_text(json.dumps(results) + "\n")
    print({name: curve[-1][1] for name, curve in results.items()})


if __name__ == "__main__":
    main()
