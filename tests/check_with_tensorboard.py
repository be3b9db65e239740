"""Checks that TensorBoard reads from an output folder's events what its metrics.jsonl holds, each step once.

    python tests/check_with_tensorboard.py OUTPUT_DIR
"""

import json
import math
import sys
from pathlib import Path

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator


def main(folder: Path) -> None:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(folder / "runs"), size_guidance={"tensors": 0}).Reload()
    tags = {f"train/{field}": field for field in ["loss", "grad_norm", "learning_rate", "tokens_per_s", "peak_bytes"]}
    for tag, field in (tags | {"eval/loss": "eval_loss"}).items():
        expected = [(line["step"], line[field]) for line in lines if line.get(field) is not None]
        found = [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors(tag)] if expected else []
        for (step, value), (found_step, found_value) in zip(expected, found, strict=True):
            assert step == found_step and math.isclose(value, found_value, rel_tol=1e-6), (tag, step, found_value)
        print(f"{tag}: {len(found)} steps")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
