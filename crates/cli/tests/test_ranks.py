"""Several ranks under Open MPI, each in a network namespace and with a host name of its own. It needs root."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[3]
PROGRAM = os.environ.get("VKINFER", ROOT / "target/debug/vkinfer")
LLAMA = ROOT / "models/fixtures/llama.gguf"
COMMON = ["--device", "cpu", "-t", "1"]
ENDLESS = ["--raw", "-p", "a", "--ignore-eos", "-c", "1000000", "--split", "4,4"]
TOKENS = ",".join(map(str, range(1, 90)))


def namespace(rank):
    return f"vkinfer{os.getpid()}-{rank}"


def inside(rank, command):
    return subprocess.run(["ip", "netns", "exec", namespace(rank), "sh", "-ec", command], check=True)


@pytest.fixture
def mpirun(tmp_path):
    if subprocess.run(["ip", "netns", "add", namespace(0)]).returncode:
        pytest.skip("network namespaces cannot be made here")
    inside(0, "ip link add net type bridge; ip addr add 10.0.0.1/24 dev net; ip link set net up; ip link set lo up")
    for rank in 1, 2:
        subprocess.run(["ip", "netns", "add", namespace(rank)], check=True)
        inside(0, f"ip link add to{rank} up master net type veth peer name net netns {namespace(rank)}")
        inside(rank, f"ip addr add 10.0.0.{rank + 1}/24 dev net; ip link set net up; ip link set lo up")
    # Stands in for ssh.
    agent = tmp_path / "agent"
    enter = f'exec ip netns exec {namespace("$rank")} unshare --uts sh -c "hostname rank$rank; $*"'
    agent.write_text(f"#!/bin/sh\nrank=$((${{1##*.}} - 1)); shift\n{enter}\n")
    agent.chmod(0o755)

    def start(*commands):
        settings = {"plm_rsh_agent": agent, "plm_rsh_no_tree_spawn": "1", "btl": "tcp,self", "pml": "ob1"}
        line = ["ip", "netns", "exec", namespace(0), "mpirun", "--allow-run-as-root", "--bind-to", "none"]
        for rank, command in enumerate(commands):
            line += [*([":"] if rank else []), "-H", f"10.0.0.{rank + 1}", "-n", "1", PROGRAM, *command, *COMMON]
        env = os.environ | {f"OMPI_MCA_{key}": str(value) for key, value in settings.items()}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(line, env=env, **pipes, text=True, errors="replace")

    yield start
    for rank in range(3):
        kill(rank)
        subprocess.run(["ip", "netns", "delete", namespace(rank)], check=True)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp()))


def kill(rank, name=""):
    for pid in subprocess.check_output(["ip", "netns", "pids", namespace(rank)], text=True).split():
        subprocess.run(f"grep -q '{name}' /proc/{pid}/comm && kill -{signal.SIGKILL.value} {pid}", shell=True)


def report(job):
    out, err = job.communicate(timeout=120)
    assert job.returncode == 0, err
    return json.loads(out)


def alone(*command):
    return subprocess.run([PROGRAM, *command, *COMMON], capture_output=True, text=True)


@pytest.mark.parametrize(("model", "split"), [("llama", "5,3"), ("llama", "2,3,3"), ("gemma4-26b", "0,1,2")])
def test_ranks_give_the_logits_of_one_process(mpirun, tmp_path, model, split):
    command = ["eval", LLAMA.with_stem(model), "--tokens", TOKENS, "--ubatch-size", "32", "--json", "--logits"]
    assert alone(*command, tmp_path / "one.npy").returncode == 0
    stages = report(mpirun(*[[*command, tmp_path / "all.npy", "--split", split]] * len(split.split(","))))["stages"]
    assert stages[-1]["device"] == f"cpu@{split.count(',')}"
    assert all(stage["allocated_bytes"] == stage["planned_bytes"] for stage in stages)
    assert np.array_equal(np.load(tmp_path / "one.npy"), np.load(tmp_path / "all.npy"))


def test_a_model_too_large_for_one_rank_runs_on_two(mpirun):
    command = [
        "run",
        LLAMA,
        "--raw",
        "-p",
        "hello",
        "--temp",
        "0",
        "-n",
        "30",
        "-c",
        "1024",
        "--ubatch-size",
        "8",
        "--json",
    ]
    whole = json.loads(alone(*command).stdout)
    capped = [*command, "--vram", str(whole["stages"][0]["planned_bytes"] * 2 // 3)]
    assert "does not fit" in alone(*capped).stderr
    for placement in [], ["--split-mode", "tensor"]:
        shared = report(mpirun(*[capped + placement] * 2))
        assert (shared["tokens"], len(shared["stages"])) == (whole["tokens"], 2)


# Over a network, a layer split of so small a model reads its prompt quicker than it could copy a recurrent state.
@pytest.mark.parametrize(("model", "placement"), [("llama", "--split 3,5"), ("qwen35", "--split-mode tensor")])
def test_state_that_ranks_saved_is_restored_in_one_process_and_back(mpirun, tmp_path, model, placement):
    command = ["run", LLAMA.with_stem(model), "--raw", "-p", "~" * 200, "--temp", "0", "-n", "9", "--json"]
    command += ["--cache-dir", tmp_path]
    first = report(mpirun(*[command + placement.split()] * 2))
    for again in json.loads(alone(*command).stdout), report(mpirun(*[command + placement.split()] * 2)):
        assert again["tokens"] == first["tokens"] and again["cached_tokens"] >= 192


def test_a_rank_with_other_weights_is_refused(mpirun, tmp_path):
    other = shutil.copy(LLAMA, tmp_path)
    with open(other, "r+b") as file:
        file.seek(-20_000, os.SEEK_END)
        file.write(bytes(20_000))
    job = mpirun(["run", LLAMA, "hi"], ["run", other, "hi"])
    assert "error: rank 1: its model file" in job.communicate(timeout=60)[1] and job.returncode != 0


@pytest.mark.parametrize(
    ("harm", "cause"),
    [(lambda: kill(1, "vkinfer"), "rank 1"), (lambda: inside(1, "ip link set net down"), "rank 1 has been silent")],
    ids=["killed", "cut off"],
)
def test_a_lost_rank_ends_the_job(mpirun, harm, cause):
    job = mpirun(*[["run", LLAMA, *ENDLESS]] * 2)
    assert job.stdout.read(20)
    harm()
    start = time.monotonic()
    assert cause in job.communicate(timeout=30)[1] and job.returncode != 0
    print(f"it ended after {time.monotonic() - start:.1f} s")
