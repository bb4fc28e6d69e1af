"""Whether training in bfloat16 reaches float32's IoU: the same runs in both, with several seeds.

    python benchmarks/precision.py fast --data DIR --split FILE --out OUT

Prints the IoU on validation objects. The seeds' spread is the noise.
"""

from dataclasses import replace
from pathlib import Path

import tyro

import ssp3d
from ssp3d.training.run_directory import RunDirectory
from ssp3d.training.train import open_data, plan_training
from ssp3d.training.trainer import Trainer


def main(
    preset: str,
    /,
    data: Path,
    out: Path,
    split: Path | None = None,
    steps: tuple[int, int] = (200, 100),
    seeds: int = 2,
) -> None:
    settings = ssp3d.preset(preset, warmup_steps=steps[0], mutual_steps=steps[1], eval_limit=1000)
    without_test = replace(open_data(data, split, settings), test=())
    for precision in "bfloat16", "float32":
        for seed in range(seeds):
            variant = ssp3d.preset(settings, seed=seed, hardware={"precision": precision})
            directory = RunDirectory(out / f"{preset}-{precision}-{seed}")
            results = Trainer(plan_training(variant, without_test, directory)).run()
            print(f"{preset}, {precision}, seed {seed}: {100 * results['val_iou']:.2f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
