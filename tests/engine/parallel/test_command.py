"""`graphswitch generate` on several ranks."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny
from engine.parallel.launching import PATIENCE, free_port, on_ranks, saved
from typer.testing import CliRunner

from graphswitch.cli import app


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tiny.llama(max_position_embeddings=2**16), tmp_path_factory.mktemp("llama"))


def command(folder, *arguments, cwd=None):
    if cwd is not None:  # as on machines that share no files
        os.chdir(Path(cwd, os.environ["RANK"]))
    result = CliRunner().invoke(app, ["generate", "--model", folder, "--device", "cpu", *map(str, arguments)])
    return result.exit_code, result.stdout, result.stderr


def run_in(cwd, folder, *arguments):
    return command(folder, *arguments, cwd=cwd)


def write_prompts(path, lengths):
    lines = [{"prompt": f"prompt {at}", "id": at, "max_new_tokens": most} for at, most in enumerate(lengths)]
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


def test_rank_0_alone_reads_the_prompts_and_writes_the_results(folder, tmp_path):
    for rank in range(4):
        (tmp_path / str(rank)).mkdir()
    source, sampling = write_prompts(tmp_path / "0/in.jsonl", [30, 2, 9, 1, 5, 7]), ("--seed", 1, "--temperature", 1)
    sampling += ("--raw",)  # a conversation would end at a special token
    files = "--input", "in.jsonl", "--output", "out.jsonl", "--save-logits", "logits"
    ranks = on_ranks(4, run_in, tmp_path, folder, *files, *sampling, "--tensor-parallel", 2)
    assert ranks[0][0] == 0 and [rank[:2] for rank in ranks[1:]] == [(0, "")] * 3
    assert (tmp_path / "0/out.jsonl").read_text() == command(folder, "--input", source, *sampling)[1] != ""
    assert len(list(tmp_path.glob("0/logits/*"))) == 30
    assert not list(tmp_path.glob("[123]/*"))


def test_one_prompt_is_streamed_once(folder):
    arguments = folder, "Hello", "--max-new-tokens", 9
    first, second = on_ranks(2, command, *arguments, "--tensor-parallel", 2)
    assert (first[:2], second[:2]) == (command(*arguments)[:2], (0, ""))
    assert "9 new tokens" in first[2]


def test_without_torchrun_the_command_says_how_to_start(folder):
    status, _, error = command(folder, "Hello", "--tensor-parallel", 2)
    assert status == 2
    assert "torchrun --standalone --nproc-per-node 2" in error


def child_of_rank(parent, rank):
    children = [pid for file in Path(f"/proc/{parent}/task").glob("*/children") for pid in file.read_text().split()]
    return next(int(pid) for pid in children if f"\0RANK={rank}\0" in Path(f"/proc/{pid}/environ").read_text())


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it finds a rank through /proc")
def test_under_torchrun_a_killed_rank_ends_the_job_and_a_rerun_resumes(folder, tmp_path):
    source, output = write_prompts(tmp_path / "in.jsonl", [3, 1500, 3, 3, 1500, 3]), tmp_path / "out.jsonl"
    journal, files = tmp_path / "out.jsonl.partial", ["--input", str(source), "--output", str(output), "--raw"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    launcher += ["--master-port", str(free_port()), "-m", "graphswitch", "generate", "--model", folder]
    with subprocess.Popen(
        [*launcher, *files, "--device", "cpu", "--tensor-parallel", "2"],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    ) as job:
        try:
            while job.poll() is None and not (journal.exists() and journal.read_text().count("\n") == 5):
                time.sleep(0.01)
            os.kill(child_of_rank(job.pid, 1), signal.SIGKILL)
            errors = job.communicate(timeout=PATIENCE)[1]
        finally:
            job.terminate()
    assert job.returncode != 0
    assert "graphswitch, rank 0: " in errors and "finished results are kept, so add --resume" in errors
    assert sorted(json.loads(line)[0] for line in journal.read_text().splitlines()[1:]) == [0, 2, 3, 5]
    status, _, summary = on_ranks(2, command, folder, *files, "--resume")[0]
    assert status == 0 and "2 prompts" in summary and not journal.exists()
    assert output.read_text() == command(folder, "--input", source, "--raw")[1]
