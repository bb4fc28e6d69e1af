import numpy as np
import pytest

from ssp3d.data.catalog import open_catalog
from ssp3d.data.shape_comparison import find_duplicate_shapes, read_coarse_shapes, rotate_grids
from ssp3d.data.splits import create_seeded_split
from ssp3d.data.validation import find_problems
from ssp3d.geometry.voxel_files import write_voxels


def make_chair_grid(number):
    """The backrest is at low z."""
    margin, seat = 4 + number % 3, 8 + 2 * (number // 3)
    grid = np.zeros((32, 32, 32), bool)
    inner = grid[margin:-margin, :, margin:-margin]
    inner[:, seat : seat + 3] = inner[:, seat:, :3] = True
    inner[[0, 0, -1, -1], :seat, [0, -1, 0, -1]] = True
    return grid


def write_dataset(root, grids):
    for name, grid in grids.items():
        write_voxels(root / "voxels" / f"{name}.binvox", grid)
        (root / "images" / name).mkdir(parents=True)
        (root / "images" / name / "0.png").touch()


def test_duplicates_are_found_despite_noise_rotation_and_resolution(tmp_path):
    rounded = make_chair_grid(0)
    rounded[10:20, 20, 7] = True
    finer = make_chair_grid(1).repeat(2, 0).repeat(2, 1).repeat(2, 2)
    grids = [
        make_chair_grid(0),
        make_chair_grid(1),
        make_chair_grid(2),
        make_chair_grid(3),
        rounded,
        finer,
        rotate_grids(make_chair_grid(2), 1),
    ]
    write_dataset(tmp_path, {f"k/{number}": grid for number, grid in enumerate(grids)})
    paths = {number: tmp_path / f"voxels/k/{number}.binvox" for number in range(len(grids) + 1)}
    assert find_duplicate_shapes(read_coarse_shapes(paths)) == [[0, 4], [1, 5], [2, 6]]


def test_seeded_split_groups_duplicates_unless_trained_hash_matches(tmp_path):
    names = [str(number) for number in range(10)]
    write_dataset(
        tmp_path, {f"{c}/{n}": make_chair_grid(int(n)) for c in ("backup", "chair") for n in names}
    )
    catalog = open_catalog(tmp_path)
    for records, count in (catalog.labelled, 7), (catalog.val, 1), (catalog.test, 2):
        assert (len(records), len({record.name for record in records})) == (2 * count, count)
    ungrouped_hash = create_seeded_split({"backup": names, "chair": names}).compute_digest()
    assert catalog.split_hash != ungrouped_hash
    assert open_catalog(tmp_path, trained_hash=ungrouped_hash).split_hash == ungrouped_hash
    assert open_catalog(tmp_path, trained_hash=catalog.split_hash) == catalog


@pytest.mark.parametrize(
    ("back", "rotation"),
    [("low x", "90° clockwise"), ("high z", "180°"), ("high x", "90° counter-clockwise")],
)
def test_only_object_misaligned_with_its_category_is_reported(tmp_path, back, rotation):
    # Seen from above, a rotation from +z to +x is counter-clockwise.
    sideways = make_chair_grid(4).transpose(2, 1, 0)
    misaligned = {
        "low x": sideways,
        "high x": sideways[::-1],
        "high z": make_chair_grid(4)[..., ::-1],
    }[back]
    grids = {f"chair/{number}": make_chair_grid(number) for number in range(9)} | {
        "chair/4": misaligned
    }
    write_dataset(
        tmp_path,
        grids
        | {f"seat/{number}": rotate_grids(make_chair_grid(number), 1) for number in range(9, 15)},
    )
    (problem,) = [p for p in find_problems(tmp_path) if p.path.suffix != ".png"]
    assert problem.path == tmp_path / "voxels/chair/4.binvox"
    assert problem.cause.endswith(f"rest of chair; rotate it by {rotation}, seen from above")
