"""Run by test_processes.py: trains the example's method, and with --kill dies in mid-stage."""

import os
import pickle
import runpy
import signal
import sys
from pathlib import Path

import ssp3d

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_method.py"))


def kill_at_midpoint(_, arguments):
    if arguments[0].progress >= 0.5:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    settings_path, data, out = map(Path, sys.argv[1:4])
    method = EXAMPLE["ConfidentVoxels"]()
    if "--kill" in sys.argv:
        method.register_forward_pre_hook(kill_at_midpoint)
    ssp3d.train(pickle.loads(settings_path.read_bytes()), data, out, method=method)
    rank = os.environ.get("LOCAL_RANK", 0)
    (out / f"threshold-{rank}").write_text(repr(method.threshold.item()))
