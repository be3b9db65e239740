"""Print how fast all cores together read and write the host's memory, which bounds an offloaded update."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

# For each core, and far more than its share of any cache.
BYTES = 256 << 20
PASSES = 8


def update(values: np.ndarray) -> None:
    for _ in range(PASSES):
        values += 1


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(cores) as pool:
        arrays = list(pool.map(lambda _: np.ones(BYTES // 4, np.float32), range(cores)))
        started = time.perf_counter()
        list(pool.map(update, arrays))
        seconds = time.perf_counter() - started
    print(f"host memory: {2 * BYTES * PASSES * cores / seconds / 1e9:.0f} GB/s, read and written by {cores} cores")


if __name__ == "__main__":
    main()
