"""Measure what each setting for activations saves and costs on one workload, and print a table.

    python benches/activations.py t5-3b --plot activations.svg

Further flags go to `candle-zero bench`. The plot needs matplotlib.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

WORKLOADS = Path(__file__).with_name("peers") / "workloads.json"


def settings(layers: int, tokens: int, on_gpu: bool, ranks: int) -> list[str]:
    tiles = f"--tile-tokens {min(tokens // 4, 8192 if on_gpu else 256)}"
    offload = "--offload-activations" if on_gpu else "--offload-activations nvme"
    each = ["", tiles, f"--recompute-layers {layers // 2}", "--keep-attention", "--gradient-checkpointing", offload]
    partitioned = ["--partition-activations", "--partition-activations --gradient-checkpointing"]
    return [*each, f"{offload} {tiles}", *(partitioned if ranks > 1 else [])]


def plot(results: dict[str, tuple[float, float]], file: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(1, 2, sharey=True, figsize=(9, 0.6 + 0.3 * len(results)), layout="constrained")
    for column, (title, color) in enumerate([("Peak, GiB", "#c2571a"), ("Step, s", "#9aa0a6")]):
        panel, values = panels[column], [figures[column] for figures in results.values()]
        panel.bar_label(panel.barh(list(results), values, color=color), fmt="%.2f", padding=4)
        panel.set(xlim=(0, 1.25 * max(values)), xticks=[])
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload")
    parser.add_argument("--binary", default="target/release/candle-zero")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--plot", type=Path)
    args, more = parser.parse_known_args()
    work = json.loads(WORKLOADS.read_text())[args.workload]
    config, on_gpu = work["config"], work.get("device") != "cpu"
    layers = sum(config.get(key, 0) for key in ("num_hidden_layers", "num_layers", "num_decoder_layers"))
    bench = [args.binary, "bench", str(WORKLOADS), args.workload, "--set", '{"recompute": false}']
    results, failed = {}, []
    print("| Setting | Peak, GiB | Planned | Step, s |\n| --- | --- | --- | --- |")
    # In the working folder, since the system's folder for temporary files may be in memory.
    with tempfile.TemporaryDirectory(dir=".") as disk:
        for setting in settings(layers, work["rows"] * work["seq"], on_gpu, args.ranks):
            folder = ["--nvme-path", disk] if "nvme" in setting else []
            command = [*bench, "--ranks", str(args.ranks), *setting.split(), *folder, *more]
            run, name = subprocess.run(command, capture_output=True, text=True), setting or "none"
            if run.returncode:
                print(f"| `{name}` | {run.stderr.strip().splitlines()[-1]} | | |", flush=True)
                # A setting that does not fit is refused with code 2, which is a result too.
                failed += [name] if run.returncode != 2 else []
                continue
            result = json.loads(run.stdout.splitlines()[-1])
            peak, seconds = results[name] = result["gpu_peak_gib" if on_gpu else "host_peak_gib"], result["step_s"]
            print(f"| `{name}` | {peak:.2f} | {result['planned_peak_gib']:.2f} | {seconds:.2f} |", flush=True)
    if args.plot:
        plot(results, args.plot)
    if failed or not results:
        raise SystemExit(f"failed: {failed or 'every run'}")


if __name__ == "__main__":
    main()
