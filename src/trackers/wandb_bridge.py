"""Hands the JSON lines of standard input to Weights & Biases: the run, each of its steps, and its end."""

import json
import os
import queue
import signal
import sys
import threading
from contextlib import suppress
from typing import Any


def say(text: str) -> None:
    # The run may have ended by now.
    with suppress(OSError):
        os.write(1, f"{text}\n".encode())


def read(lines: "queue.Queue[dict[str, Any]]") -> None:
    with suppress(ValueError):
        for line in sys.stdin.buffer:
            lines.put(json.loads(line))
    lines.put({"has_failed": True})


def main() -> None:
    # Ctrl-C asks the run for a checkpoint, and its last step is still to come.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    lines: queue.Queue[dict[str, Any]] = queue.Queue()
    threading.Thread(target=read, args=[lines], daemon=True).start()
    first = lines.get()
    import wandb

    os.environ.setdefault("WANDB_PROJECT", "candle-zero")
    run = wandb.init(id=first["id"], name=first["name"], resume="allow")
    run.config.update(first["config"], allow_val_change=True)
    # Its own steps cannot go back, as those of a resumed run do.
    run.define_metric("*", step_metric="train/global_step")
    say(f"Weights & Biases has the run at {run.url or run.dir}")
    while "numbers" in (line := lines.get()):
        names = {name: f"eval/{name[5:]}" if name.startswith("eval_") else f"train/{name}" for name in line["numbers"]}
        run.log({"train/global_step": line["step"], **{names[name]: own for name, own in line["numbers"].items()}})
    run.finish(exit_code=int(line["has_failed"]))


try:
    main()
except Exception as error:
    # Its words could hold an address or a key.
    say(f"note: Weights & Biases has failed with {type(error).__name__}: try `wandb login --verify`")
    os._exit(1)
