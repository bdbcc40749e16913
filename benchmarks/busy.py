"""A machine that others use too: each mode and transformers beside spinning processes, and under a CPU quota."""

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

from command_line import add_model, new_parser
from contenders import Transformers, Work, in_cgroup
from tables import print_table, ratio
from worker import Worker, close_all

STOCK, IDLE, QUOTA = "transformers", "idle", "a CPU quota"
WORK = Work(list(range(100, 164)), 64)


def main() -> None:
    parser = new_parser(__doc__)
    add_model(parser)
    parser.add_argument("--modes", nargs="+", default=["eager", "replay", "graph"])
    parser.add_argument("--cgroup", type=Path, help="the folder of a control group of yours that has a CPU quota")
    options = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    loads = {IDLE: 0, "half of the cores taken": cores // 2, "a rival on every core": cores}
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for name in (STOCK, *options.modes):
            make = partial(Transformers, options.model, cores, None if name == STOCK else name, Path(folder))
            workers = dict.fromkeys(loads, Worker(make))  # one worker for all of the loads
            if options.cgroup is not None:
                workers[QUOTA] = Worker(partial(in_cgroup, options.cgroup, make))
            for worker in set(workers.values()):
                worker.run(WORK)
            for _ in range(options.rounds):
                for load, worker in workers.items():
                    with spinning(loads.get(load, 0)):
                        seconds[name, load].append(worker.run(WORK)[-1])
            close_all(set(workers.values()))
    print(f"{options.model}, {cores} threads, whole calls, medians of {options.rounds} rounds\n")
    busy = [load for name, load in seconds if name == STOCK and load != IDLE]
    slower = [
        [name, *(ratio(seconds[name, load], seconds[name, IDLE]) for load in busy)] for name in (*options.modes, STOCK)
    ]
    faster = [[name, *(ratio(seconds[STOCK, load], seconds[name, load]) for load in busy)] for name in options.modes]
    print_table([["time over that on an idle machine", *busy], *slower])
    print_table([["speed over transformers under the same load", *busy], *faster])


@contextmanager
def spinning(count: int) -> Iterator[None]:
    rivals = [subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) for _ in range(count)]
    try:
        time.sleep(2)  # so that the contender's team size no longer reflects the previous load
        yield
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()


if __name__ == "__main__":
    main()
