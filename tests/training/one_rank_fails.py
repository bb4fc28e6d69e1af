"""Run by test_processes.py: rank 0 fails while rank 1 is blocked, as under NCCL."""

import atexit
import os
import time

from ssp3d.runtime import distributed

if __name__ == "__main__":
    with distributed.preserve_global_state():
        fabric = distributed.launch_fabric(2, "cpu", "auto")
        atexit.register(time.sleep, 600)  # stands for Fabric's wait for the process group
        pids = distributed.all_gather_objects(fabric, os.getpid())
        if fabric.is_global_zero:
            print(pids[1])
            raise MemoryError
        time.sleep(600)
