"""Measure what candle-zero does in five situations in which DeepSpeed's users reported trouble.

    python benches/complaints.py bert|rwkv|gpt2|t5|idle

Each case needs one 80 GB GPU, which two ranks share, and prints a table. Times are taken on one rank.
"""

import argparse
import bisect
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
WORKLOADS = [HERE / "complaints.json", HERE / "peers" / "workloads.json"]
GIB = 1 << 30
# The share of the memory that the planner keeps free when it chooses.
MARGIN = 1.05
# Ranks that share a GPU talk by socket. These double its speed.
SOCKETS = {"NCCL_SOCKET_NTHREADS": "4", "NCCL_NSOCKS_PERTHREAD": "1", "NCCL_BUFFSIZE": str(32 << 20)}
TOY_SIZES = {
    "num_hidden_layers": 2, "n_layer": 2, "num_layers": 2, "num_decoder_layers": 2, "vocab_size": 128,
    "hidden_size": 96, "n_embd": 96, "d_model": 32, "intermediate_size": 128, "d_ff": 128, "num_heads": 2, "d_kv": 16,
}

Json = dict[str, Any]


@dataclass
class Runner:
    binary: str
    scratch: Path
    toy: bool
    plan_only: bool

    def workload(self, name: str, **changes: int) -> Json:
        work = next(found[name] for file in WORKLOADS if name in (found := json.loads(file.read_text()))) | changes
        if self.toy:
            work |= {key: min(work[key], 128) for key in ("seq", "target") if key in work}
            work["config"] |= {key: size for key, size in TOY_SIZES.items() if key in work["config"]}
        return work

    def offload(self, *kinds: str) -> str:
        """The CPU has only the disk to offload to."""
        flags = " ".join(f"--offload-{kind} {'nvme' if self.toy else 'cpu'}" for kind in kinds)
        return f"{flags} --nvme-path {self.scratch.name}" if self.toy else flags

    def call(self, *arguments: str | Path, flags: str) -> Json:
        command = [self.binary, *map(str, arguments), "--device", "cpu" if self.toy else "cuda", *flags.split()]
        run = subprocess.run(command, capture_output=True, text=True, env=SOCKETS | os.environ)
        if run.returncode:
            sys.exit(f"{' '.join(command)} ended with code {run.returncode}:\n{run.stderr}")
        return json.loads(run.stdout.splitlines()[-1])

    def bench(self, work: Json, flags: str, warmup: int = 2, steps: int = 2) -> Json:
        """A time needs two steps before it: an offloaded update learns from them how much it can defer."""
        file = self.scratch / "workload.json"
        file.write_text(json.dumps({"case": work}))
        result = self.call("bench", file, "case", flags=f"--warmup {warmup} --steps {steps} {flags}")
        return result | {"peak_gib": result["host_peak_gib" if self.toy else "gpu_peak_gib"]}

    def plan(self, work: Json, flags: str) -> Json:
        (self.scratch / "config.json").write_text(json.dumps(work["config"]))
        batch = f"--max-length {work['seq']} --per-device-train-batch-size {work['rows']}"
        return self.call("plan", "--json", "--model", self.scratch, flags=f"{batch} {flags}")


def print_header(*names: str) -> None:
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def bert(runner: Runner) -> None:
    """The widest model that `plan` fits on two ranks of 23 GiB and a host of 120, and a run of it under that limit."""
    rank_gib, host_gib, widths = (0.1, 1, range(16, 1024, 16)) if runner.toy else (23, 120, range(64, 8192, 64))

    def of_width(width: int) -> Json:
        work = runner.workload("bert")
        return work | {"config": work["config"] | {"hidden_size": width, "intermediate_size": 4 * width}}

    print_header("Setting", "Hidden size", "Parameters, billions", "Planned, GiB", "Measured, GiB")
    for setting in [*(f"--stage {stage}" for stage in range(4)), f"--stage 3 {runner.offload('optimizer', 'param')}"]:
        flags = f"--ranks 2 --dtype f32 {setting}"

        def is_too_wide(width: int) -> bool:
            plan = runner.plan(of_width(width), flags)
            return MARGIN * max(plan["peak_bytes"] / rank_gib, plan["host_bytes"] / host_gib) > GIB

        width = widths[max(bisect.bisect_left(widths, True, key=is_too_wide) - 1, 0)]
        plan = runner.plan(of_width(width), flags)
        # At a toy's size the allocator's slack is past the margin.
        limited = f"{flags} --memory-limit {1 if runner.toy else rank_gib}GiB"
        measured = "not run" if runner.plan_only else runner.bench(of_width(width), limited, 0, 1)["peak_gib"]
        print_row(f"`{setting}`", width, plan["parameters"] / 1e9, plan["peak_bytes"] / GIB, measured)


def rwkv(runner: Runner) -> None:
    """Loss and memory on two ranks of 23 GiB, and the time of the same 16 rows on one."""
    print_header("Setting", "Loss", "Peak, GiB", "Step on one rank, s", "Over the first row")
    seconds = []
    offloaded = [f"--stage 2 {runner.offload('optimizer')}", f"--stage 3 {runner.offload('optimizer', 'param')}"]
    for setting in ["--stage 2", "--stage 3", *offloaded]:
        work = runner.workload("rwkv")
        shared = runner.bench(work, f"--ranks 2 --memory-limit 23GiB {setting}", warmup=0)
        seconds.append(runner.bench(work | {"accumulate": 2 * work["accumulate"]}, f"--ranks 1 {setting}")["step_s"])
        print_row(f"`{setting}`", f"{shared['loss']:.5f}", shared["peak_gib"], seconds[-1], seconds[-1] / seconds[0])


def gpt2(runner: Runner) -> None:
    """Activations are what the peak has over that of the same run on rows of two tokens."""
    print_header("Setting", "Loss", "Peak, MiB", "Activations, MiB", "Over the first row")
    taken = []
    for setting in ["--ranks 2", "--ranks 2 --partition-activations"]:
        full, bare = (runner.bench(runner.workload("gpt2", **changes), setting) for changes in ({}, {"seq": 2}))
        taken.append(1024 * (full["peak_gib"] - bare["peak_gib"]))
        print_row(f"`{setting}`", f"{full['loss']:.5f}", 1024 * full["peak_gib"], taken[-1], taken[-1] / taken[0])


def t5(runner: Runner) -> None:
    """T5-11B on one card, and what each setting for activations saves on T5-3B."""
    print_header("Workload", "Tokens/s", "Peak, GiB", "Host, GiB")
    result = runner.bench(runner.workload("t5-11b"), "--ranks 1 --auto --memory-limit 78GiB")
    print_row("`t5-11b`", int(result["tokens_per_s"]), result["peak_gib"], result["host_peak_gib"])
    print(flush=True)
    toy = ["--device", "cpu", "--set", json.dumps(runner.workload("t5-3b", recompute=False))] if runner.toy else []
    # With one micro-batch, recompute alone brings the peak down to that of the state as the backward ends.
    flags = ["--binary", runner.binary, "--gradient-accumulation-steps", "2", "--warmup", "1", "--steps", "2", *toy]
    subprocess.run([sys.executable, HERE / "activations.py", "t5-3b", *flags], check=True)


def idle(runner: Runner) -> None:
    """The share of a profiled step that the GPU spends in kernels, with one long row a micro-batch."""
    print_header("Computing")
    work = runner.workload("llama-3b-offload", rows=1, seq=16384, accumulate=8)
    result = runner.bench(work, f"--ranks 1 --profile {runner.scratch.name}/trace.json", warmup=1, steps=1)
    print_row(f"{result['computing_share']:.1%}")


def main() -> None:
    cases = {case.__name__: case for case in (bert, rwkv, gpt2, t5, idle)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--binary", default="target/release/candle-zero")
    parser.add_argument("--plan-only", action="store_true", help="for bert: skip the runs, which alone need a GPU")
    parser.add_argument("--toy", action="store_true", help="try the script with tiny models on the CPU")
    args = parser.parse_args()
    if args.plan_only and args.case != "bert":
        parser.error("--plan-only is for bert")
    # In the working folder, since the system's folder for temporary files may be in memory.
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        cases[args.case](Runner(args.binary, Path(scratch), args.toy, args.plan_only))


if __name__ == "__main__":
    main()
