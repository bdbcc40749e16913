"""The limits of containers, Slurm and systemd, read from a made-up tree."""

from functools import partial

import pytest

import graphswitch as gs
from graphswitch.eager.cpu.cgroups import cpu_quota, free_memory, memory_limit

JOB, UNLIMITED = "slurm/uid_7/job_9", 2**63 - 4096


def tree(root, membership, files):
    for name, text in (files | {"cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root, root / "cgroup"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/job", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_tightest_cpu_quota_holds(tmp_path, membership, files, expected):
    assert cpu_quota(*tree(tmp_path, membership, files)) == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "max"}, None),
        ("0::/", {"memory.max": 500}, 500),
        (f"0::/{JOB}/step", {f"{JOB}/memory.max": 300, f"{JOB}/step/memory.max": "max", "other/memory.max": 1}, 300),
        ("0::/a b/c:d", {"a b/memory.max": 900, "a b/c:d/memory.max": 700}, 700),
        ("4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": 200}, 200),
        (
            f"5:cpu:/other\n4:memory:/{JOB}\n0::/",
            {f"memory/{at}/memory.limit_in_bytes": size for at, size in [(".", UNLIMITED), (JOB, 100), ("other", 1)]},
            100,
        ),
    ],
)
def test_the_tightest_memory_limit_holds(tmp_path, membership, files, expected):
    assert memory_limit(*tree(tmp_path, membership, files)) == expected


def test_a_system_without_cgroups_has_no_limits(tmp_path):
    missing = tmp_path / "sys", tmp_path / "proc"
    assert (cpu_quota(*missing), memory_limit(*missing)) == (None, None)


def test_an_engine_s_cache_fits_a_nested_group(model, tmp_path, monkeypatch):
    def blocks(files):
        limit = partial(memory_limit, *tree(tmp_path, f"0::/{JOB}/step", files))
        monkeypatch.setattr("graphswitch.core.kv.storage.memory_limit", limit)
        return gs.Engine(model).stats.num_blocks

    block_bytes = 2 * 32 * 4 * model.config.num_hidden_layers * model.model.layers[0].self_attn.k_proj.out_features
    assert blocks({}) * block_bytes > 2**26
    assert 2**24 < blocks({f"{JOB}/memory.max": 2**26}) * block_bytes < 2**25
    with pytest.raises(ValueError, match="but there is room for"):
        gs.Engine(model, num_blocks=2**26 // block_bytes)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "max", "memory.current": 5}, None),
        ("0::/a/b", {"a/memory.max": 900, "a/memory.current": 700, "a/memory.stat": "anon 9\ninactive_file 50"}, 250),
        (
            "4:memory:/a",
            {"memory/a/memory.limit_in_bytes": 900, "memory/a/memory.usage_in_bytes": 800}
            | {"memory/a/memory.stat": "inactive_file 1\ntotal_inactive_file 30"},
            130,
        ),
    ],
)
def test_free_memory_is_what_the_limit_leaves_and_unused_files(tmp_path, membership, files, expected):
    assert free_memory(*tree(tmp_path, membership, files)) == expected
