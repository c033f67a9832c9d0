"""Two gloo processes on loopback, started by torchrun."""

import json
import os
import subprocess
import sys

import numpy as np
from conftest import shapes, trained

import anasyn

# The command line, with small blocks and batches, and a record of which process writes.
WORKER = """
import os, signal, sys
from anasyn.cli.app import main
from anasyn.pipelines.base import Pipeline
from anasyn.robustness import campaign, presets
from anasyn.training import checkpoints
campaign.BLOCK, Pipeline.values_at_once, checkpoints.SECONDS_BETWEEN_SAVES = 3, 240, 0
presets.PRESETS["quick"] = presets.Preset(3, 2, 1, 3, 5, False)
rank = os.environ.get("RANK", "0")
os.fsync = lambda file: open(f"written-by-{rank}", "w").close()
save = checkpoints.Checkpoint.save_if_due
def save_or_die(self, network, optimiser, rounds, history, last):
    if os.path.exists("doom") and rank == "1" and rounds == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    save(self, network, optimiser, rounds, history, last=last)
checkpoints.Checkpoint.save_if_due = save_or_die
main(sys.argv[1:])
"""
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
LOOPBACK = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"


def launch(folder, command, *, together=True):
    (folder / "worker.py").write_text(WORKER)
    launcher = f"{TORCHRUN} {LOOPBACK}".split() if together else []
    interface = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": interface}
    arguments = [sys.executable, *launcher, "worker.py", *command.split()]
    return subprocess.run(
        arguments, cwd=folder, env=environment, capture_output=True, text=True, timeout=200
    )


def test_evaluation_is_exactly_the_single_process_one(shapes_file, tmp_path):
    trained("eabs").with_search(steps=0).save(tmp_path / "model")
    command = "evaluate model shapes.npz --limit 7 --attack l2:1.6 --json --out"
    alone, shared = (
        json.loads(launch(tmp_path, f"{command} {together}", together=together).stdout)
        for together in (False, True)
    )
    assert alone["images"] == 7
    assert alone | {"images_per_second": 0} == shared | {"images_per_second": 0}
    first, second = (np.load(tmp_path / str(together) / "l2-1.6.npz") for together in (False, True))
    for name in first:
        np.testing.assert_array_equal(first[name], second[name])
    assert [path.name for path in tmp_path.glob("written-by-*")] == ["written-by-0"]


def test_a_dead_rank_ends_the_job_and_the_same_command_finishes_it(shapes_file, tmp_path):
    command = (
        "train shapes.npz --method eabs --updates 110 --bank 60 --learning-rate 0.01 --out model"
    )
    (tmp_path / "doom").touch()
    assert launch(tmp_path, command).returncode != 0
    assert not (tmp_path / "model").exists()
    (tmp_path / "doom").unlink()
    result = launch(tmp_path, command)
    assert result.returncode == 0
    assert result.stderr.count("Continuing from update") == 1
    assert [path.name for path in tmp_path.glob("written-by-*")] == ["written-by-0"]
    assert not (tmp_path / "model.checkpoint").exists()
    images, labels = shapes(25, seed=1)
    together, alone = anasyn.load(tmp_path / "model"), trained("eabs")
    assert (together.predict(images) == labels).mean() >= (alone.predict(images) == labels).mean()
