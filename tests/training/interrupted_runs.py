"""Run by test_processes.py: one run, interrupted in a different way each time it is started."""

import os
import pickle
import signal
import sys
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from ssp3d import Method, train
from ssp3d.runtime.signals import Interrupted
from ssp3d.training import trainer

STEPS_PER_STAGE = 4


def signal_process_group(number):
    os.killpg(0, number)  # the loader's workers too, as a terminal or a scheduler does


def signal_at_step(stage, step, number=signal.SIGKILL):
    def check_step(module, arguments):
        if isinstance(module, Method):
            current_stage = "mutual" if module.unlabelled_views else "warm-up"
            if (current_stage, arguments[0].progress * STEPS_PER_STAGE) == (stage, step):
                signal_process_group(number)

    register_module_forward_pre_hook(check_step)


def kill_during_checkpoint():
    def save_half(state, file):
        file.write(b"half a checkpoint")
        file.flush()
        signal_process_group(signal.SIGKILL)

    torch.save = save_half


def kill_before_saving_model():
    trainer.save_model = lambda *_: signal_process_group(signal.SIGKILL)


INTERRUPTIONS = [
    lambda: signal_at_step("warm-up", 1),
    kill_during_checkpoint,
    lambda: signal_at_step("warm-up", 1, signal.SIGINT),
    lambda: signal_at_step("mutual", 0),
    lambda: signal_at_step("mutual", 1),
    lambda: signal_at_step("mutual", 2, signal.SIGTERM),
    kill_before_saving_model,
    lambda: None,
]


def train_in_child(install_interruption, settings, data, out):
    """Train in a forked process, which is cheaper than a new one, and return its exit status."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.setsid()
    install_interruption()
    try:
        train(settings, data, out)
    except Interrupted:
        os._exit(130)
    os._exit(0)


if __name__ == "__main__":
    settings_path, data, directory = map(Path, sys.argv[1:])
    settings = pickle.loads(settings_path.read_bytes())
    assert train_in_child(lambda: None, settings, data, directory / "uninterrupted") == 0
    for interruption in INTERRUPTIONS:
        status = train_in_child(interruption, settings, data, directory / "interrupted")
        paths = sorted(directory.glob("interrupted/checkpoints/[!.]*"), reverse=True)
        print(status, *(torch.load(path, weights_only=True)["step"] for path in paths), flush=True)
