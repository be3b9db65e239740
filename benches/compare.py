"""Run candle-zero and its strongest peer on the same machine, one after the other, and print a table.

    python benches/compare.py llama-1b t5-3b --binary target/release/candle-zero --json results.json

Further flags go to `candle-zero bench`.
The peers need PyTorch and transformers, on a GPU liger-kernel, for offload deepspeed, for QLoRA unsloth, for
--fp8 torchao, and for DPO and GRPO trl.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PEERS = Path(__file__).with_name("peers")
WORKLOADS = PEERS / "workloads.json"
STRONGEST_PEER = {
    "llama-1b": "fsdp2 --liger",
    "llama-1b-128k": "fsdp2 --liger",
    "t5-3b": "fsdp2 --compile",
    "gemma3-1b": "fsdp2 --liger",
    "qwen3.5-2b": "fsdp2 --liger",
    "qwen3-moe-4l": "fsdp2",
    "llama-8b-qlora": "unsloth",
    "llama-3b-offload": "deepspeed --liger --reflow",
    "llama-135m-cpu": "torch",
    "llama-1b-dpo": "trl --liger",
    "llama-1b-grpo": "trl",
}
STRONGEST_FP8_PEER = "fsdp2 --liger --compile --fp8 tensorwise"

Result = dict[str, Any]


def used_gpu_gib() -> float:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
    return float(subprocess.check_output(query)) / 1024


def measure(command: list[str], on_gpu: bool) -> Result:
    """The command's last line, with the most that nvidia-smi saw in use meanwhile."""
    most = 0.0
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output)
        while process.poll() is None:
            most = max(most, used_gpu_gib() if on_gpu else 0.0)
            time.sleep(0.2)
        if process.returncode:
            sys.exit(f"{' '.join(command)} ended with code {process.returncode}")
        output.seek(0)
        return json.loads(output.readlines()[-1]) | {"nvidia_smi_gib": most}


def train_on_mixed_lengths(binary: str, work: Result, steps: int = 12) -> float:
    """The tokens/s of `train` on rows of 1/16 to 15/16 of the workload's length, as many tokens a step on average."""
    rng, rows = random.Random(0), 2 * work["rows"]

    def tokens(limit: int) -> list[int]:
        return rng.choices(range(work["config"]["vocab_size"]), k=rng.randint(limit // 16, limit - limit // 16))

    def row() -> Result:
        return {"input_ids": tokens(work["seq"])} | ({"labels": tokens(work["target"])} if "target" in work else {})

    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch)
        (model / "config.json").write_text(json.dumps(work["config"]))
        (model / "rows.jsonl").write_text("".join(json.dumps(row()) + "\n" for _ in range(rows * steps)))
        flags = f"--from-scratch --ranks 1 --num-train-epochs 1 --per-device-train-batch-size {rows}"
        flags += f" --max-length {work['seq']} --device {work.get('device', 'cuda')}"
        flags += " --gradient-checkpointing" if work["recompute"] else ""
        files = ["--model", scratch, "--data", f"{scratch}/rows.jsonl", "--output-dir", f"{scratch}/out"]
        subprocess.run([binary, "train", *files, *flags.split()], check=True, stdout=subprocess.DEVNULL)
        lines = (model / "out" / "metrics.jsonl").read_text().splitlines()
    return statistics.harmonic_mean(json.loads(line)["tokens_per_s"] for line in lines[2:])


def print_table(results: dict[str, Result]) -> None:
    print("| Workload | Program | Step, s | Tokens/s | GPU GiB | nvidia-smi GiB | Host GiB | First step after, s |")
    print("| --- | --- | --- | --- | --- | --- | --- | --- |")
    for workload, programs in results.items():
        for program, r in programs.items():
            memory = " | ".join(f"{r[key]:.1f}" for key in ("gpu_peak_gib", "nvidia_smi_gib", "host_peak_gib"))
            speed = f"{r['step_s']:.3f} | {r['tokens_per_s']:,.0f}"
            print(f"| `{workload}` | {program} | {speed} | {memory} | {r['first_step_after_s']:.1f} |")
    for workload, programs in results.items():
        ours = programs["candle-zero"]
        if mixed := ours.get("mixed_tokens_per_s"):
            share = mixed / ours["tokens_per_s"]
            print(f"{workload}: train on mixed lengths, {mixed:,.0f} tokens/s, {share:.0%} of bench")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=STRONGEST_PEER)
    parser.add_argument("--binary", default="target/release/candle-zero")
    parser.add_argument("--mixed", nargs="*", default=[], help="workloads to run through `train` too, on mixed lengths")
    parser.add_argument("--json", type=Path, help="also write the results here, for plot.py")
    parser.add_argument("--steps", default="5", help="timed steps of each program, after two that are not")
    args, our_flags = parser.parse_known_args()
    results = {}
    for name in args.workloads:
        work = json.loads(WORKLOADS.read_text())[name]
        peer = STRONGEST_FP8_PEER if "--fp8" in our_flags else STRONGEST_PEER[name]
        on_gpu = work.get("device") != "cpu"
        run = [name, "--steps", args.steps]
        ours = measure([args.binary, "bench", str(WORKLOADS), *run, "--ranks", "1", *our_flags], on_gpu)
        if name in args.mixed:
            ours["mixed_tokens_per_s"] = train_on_mixed_lengths(args.binary, work)
        script, flags = ("bench_trl.py", peer.split()[1:]) if "objective" in work else ("bench.py", peer.split())
        theirs = measure([sys.executable, str(PEERS / script), *run, *flags], on_gpu)
        results[name] = {"candle-zero": ours, peer: theirs}
    print_table(results)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
