"""The supported directory structures of a dataset."""

from pathlib import Path

from ssp3d.data.layouts.base import Layout
from ssp3d.data.layouts.directory import DirectoryLayout
from ssp3d.data.layouts.pix3d import Pix3DLayout
from ssp3d.data.layouts.r2n2 import R2N2Layout
from ssp3d.errors import InputError


def open_layout(root: Path) -> Layout:
    """Detect the layout from the entries of `root`, and index its files."""
    if not root.is_dir():
        raise InputError(f"{root}: no such directory")
    if (root / "ShapeNetRendering").is_dir():
        return R2N2Layout(root)
    if (root / "pix3d.json").exists():
        return Pix3DLayout(root)
    if (root / "images").is_dir():
        return DirectoryLayout(root)
    raise InputError(
        f"{root}: not a dataset; expected images/ and voxels/, or ShapeNetRendering/ and "
        "ShapeNetVox32/ (3D-R2N2), or pix3d.json (Pix3D). `ssp3d prepare` creates one from meshes"
    )
