"""A machine that others use too: each mode and transformers beside spinning processes, and under a CPU quota."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from contenders import Transformers, Work, in_cgroup
from tables import print_table, ratio
from turns import SMALL
from worker import Worker

STOCK, IDLE, QUOTA = "transformers", "idle", "a CPU quota"
WORK = Work(list(range(100, 164)), 64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--modes", nargs="+", default=["eager", "replay", "graph"])
    parser.add_argument("--cgroup", type=Path, help="the folder of a control group of yours that has a CPU quota")
    options = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    loads = {IDLE: 0, "half of the cores taken": cores // 2, "a rival on every core": cores}
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for name in (STOCK, *options.modes):
            make = partial(Transformers, options.model, cores, None if name == STOCK else name, Path(folder))
            workers = dict.fromkeys(loads, Worker(make))
            if options.cgroup is not None:
                workers[QUOTA] = Worker(partial(in_cgroup, options.cgroup, make))
            for worker in set(workers.values()):
                worker.run(WORK)
            for _ in range(options.rounds):
                for load, worker in workers.items():
                    with spinning(loads.get(load, 0)):
                        seconds[name, load].append(worker.run(WORK)[-1])
            for worker in set(workers.values()):
                worker.close()
    print(f"{options.model}, {cores} threads, whole calls, medians of {options.rounds} rounds\n")
    busy = [load for name, load in seconds if name == STOCK and load != IDLE]
    slower = [[n, *(ratio(seconds[n, load], seconds[n, IDLE]) for load in busy)] for n in (*options.modes, STOCK)]
    faster = [[n, *(ratio(seconds[STOCK, load], seconds[n, load]) for load in busy)] for n in options.modes]
    print_table([["time over that on an idle machine", *busy], *slower])
    print_table([["speed over transformers under the same load", *busy], *faster])


@contextmanager
def spinning(count: int) -> Iterator[None]:
    rivals = [subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) for _ in range(count)]
    try:
        time.sleep(2)  # by when the last load has been forgotten
        yield
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()


if __name__ == "__main__":
    main()
