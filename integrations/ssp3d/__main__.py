"""The entry point of `ssp3d` and of `python -m ssp3d`, which `torchrun -m` needs."""

import io
import sys
import warnings

from ssp3d.runtime.allocator import enable_allocator_tuning


def run(arguments: list[str] | None = None) -> None:
    try:
        from ssp3d.cli import main
    except ModuleNotFoundError as error:
        sys.exit(f"{error}: the command line needs the recipe extra, as in pip install '.[recipe]'")
    enable_allocator_tuning()
    warnings.filterwarnings("ignore", "(possibly )?corrupt EXIF")  # it says nothing of the pixels
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a filename's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main(arguments))


if __name__ == "__main__":
    run()
