"""Time this library beside its peers, and print Markdown tables.

    python benchmarks/speed.py --data DIR --split FILE --paper-code SSP3D --pix2vox Pix2Vox

It uses the GPU if there is one, and needs no network and no attention.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Literal

import features
import tyro
from bench import BenchmarkInputs, Measurement, run_isolated

Row = tuple[str, ...]


def compare_training(inputs: BenchmarkInputs, resolution: int, batch_size: int) -> Iterator[Row]:
    run_isolated("same_function.require_same_function", inputs, resolution)
    for stage in "warm-up", "mutual":
        work = f"{resolution}³ {stage} step, batch {batch_size}"
        yield from _compare_with_paper(
            inputs, work, "time_training_step", stage, resolution, batch_size
        )


def compare_inference(inputs: BenchmarkInputs) -> Iterator[Row]:
    for size in 32, 1:
        yield from _compare_with_paper(inputs, f"Inference, batch {size}", "time_inference", size)


def _compare_with_paper(
    inputs: BenchmarkInputs, work: str, function: str, *arguments: object
) -> Iterator[Row]:
    theirs: Measurement = run_isolated(f"paper_code.{function}", inputs, *arguments)
    on_gpu, has_bfloat16 = run_isolated("timing.get_capabilities")
    for precision in ["auto", "float32"] if has_bfloat16 else ["auto"]:
        ours: Measurement = run_isolated(f"our_code.{function}", inputs, *arguments, precision)
        label = work if precision == "auto" else "The same in float32"
        yield _format_ratio(label, "paper's code", theirs.seconds * 1e3, ours.seconds * 1e3, "ms")
        if precision == "auto" and not on_gpu:
            untrimmed: Measurement = run_isolated(
                "paper_code.time_without_malloc_trim", function, inputs, *arguments
            )
            times = untrimmed.seconds * 1e3, ours.seconds * 1e3
            yield _format_ratio("The same", "paper's code with our allocator setting", *times, "ms")
        if function == "time_training_step":
            sizes = theirs.peak_bytes / 1e9, ours.peak_bytes / 1e9
            yield _format_ratio("Its peak memory", "paper's code", *sizes, "GB")


def compare_part(name: str, inputs: BenchmarkInputs) -> Iterator[Row]:
    for work, peer, theirs, ours in run_isolated("parts.run_comparisons", inputs, name):
        yield _format_ratio(work, peer, theirs * 1e3, ours * 1e3, "ms")


def _format_ratio(work: str, peer: str, theirs: float, ours: float, unit: str) -> Row:
    cells = (f"{x:,.0f} {unit}" if x >= 100 else f"{x:.3g} {unit}" for x in (theirs, ours))
    return work, peer, *cells, f"{theirs / ours:.2f}×"


_COMPARISON_HEADER = "| Work | Against | Theirs | Ours | Ratio |\n|---|---|--:|--:|--:|"
_FEATURE_HEADER = "| Work | In Python | Command line |\n|---|--:|--:|"
# Each group's table, rows, and the inputs that it needs.
_GROUPS: dict[str, tuple[str, Callable[[BenchmarkInputs], Iterator[Row]], list[str]]] = {
    "paper": (
        _COMPARISON_HEADER,
        partial(compare_training, resolution=32, batch_size=32),
        ["data", "paper_code", "pix2vox"],
    ),
    "pix3d": (
        _COMPARISON_HEADER,
        partial(compare_training, resolution=128, batch_size=4),
        ["paper_code"],
    ),
    "inference": (_COMPARISON_HEADER, compare_inference, ["data", "paper_code"]),
    "attention": (_COMPARISON_HEADER, partial(compare_part, "attention"), ["paper_code"]),
    "loader": (_COMPARISON_HEADER, partial(compare_part, "loader"), ["data", "pix2vox"]),
    "iou": (_COMPARISON_HEADER, partial(compare_part, "iou"), []),
    "teacher": (_COMPARISON_HEADER, partial(compare_part, "teacher"), []),
    "voxelizer": (_COMPARISON_HEADER, partial(compare_part, "voxelizer"), ["meshes"]),
    "start": (_FEATURE_HEADER, features.time_start, []),
    "shapes": (_FEATURE_HEADER, features.time_shapes, ["data"]),
    "evaluate": (_FEATURE_HEADER, features.time_evaluate, ["data", "model"]),
    "predict": (_FEATURE_HEADER, features.time_predict, ["data", "model"]),
    "photos": (_FEATURE_HEADER, features.time_photos, ["photos", "photo_model", "cad"]),
    "prepare": (_FEATURE_HEADER, features.time_prepare, ["meshes"]),
    "scale": (_FEATURE_HEADER, features.time_scale, ["meshes", "photo_model", "cad"]),
}


def main(
    inputs: Annotated[BenchmarkInputs, tyro.conf.arg(name="")],
    only: tuple[Literal[tuple(_GROUPS)], ...] = tuple(_GROUPS),
) -> bool:
    """Run the benchmarks, one at a time. One that fails does not stop the others."""
    print(run_isolated("timing.describe_hardware"))
    failed, last_header = False, None
    for name in only:
        header, rows, needs = _GROUPS[name]
        if missing := [need for need in needs if getattr(inputs, need) is None]:
            print(f"skipped {name}: needs --{missing[0].replace('_', '-')}", file=sys.stderr)
            continue
        if header != last_header:
            print(f"\n{(last_header := header)}")
        try:
            for row in rows(inputs):
                print(f"| {' | '.join(row)} |", flush=True)
        except Exception:
            traceback.print_exc()
            failed = True
    return failed


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
