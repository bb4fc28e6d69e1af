"""Run by test_processes.py: trains, and has each rank write its teacher and its last batch."""

import os
import pickle
import sys
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

import ssp3d

if __name__ == "__main__":
    settings_path, data, directory = map(Path, sys.argv[1:])
    steps = []

    def record_step(module, arguments):
        if isinstance(module, ssp3d.Method):
            steps.append(arguments[0])

    register_module_forward_pre_hook(record_step)
    ssp3d.train(pickle.loads(settings_path.read_bytes()), data, directory / "run")
    assert steps[-1].teacher is not steps[-1].student
    record = {"teacher": steps[-1].teacher.state_dict(), "voxels": steps[-1].batch.voxels}
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0))
    torch.save(record, directory / f"rank-{rank}.pt")
