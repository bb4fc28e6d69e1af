import torch
from scipy import ndimage

from ssp3d_layers import RandomDeformation


def deform_grids(grids, seed, stretch, warp):
    return RandomDeformation(stretch, warp)(grids, torch.Generator().manual_seed(seed)).bool()


def make_chairs(count):
    grid = torch.zeros(count, 32, 32, 32, dtype=torch.bool)
    grid[:, 8:24, 14, 6:26] = grid[:, 8, 14:, 6:26] = True
    for x in 8, 23:
        grid[:, x, :14, 6] = grid[:, x, :14, 25] = True
    return grid


def test_zero_strength_is_identity():
    assert torch.equal(deform_grids(make_chairs(2), 0, 0, 0), make_chairs(2))
    mirroring = RandomDeformation(0, 0).sample(make_chairs(2)).mirrored(torch.tensor([0, -1]))
    expected = torch.cat([make_chairs(1).flip(1), make_chairs(1)])
    assert torch.equal(mirroring.apply(make_chairs(2)).bool(), expected)


def test_deformation_preserves_connectivity_thickness_and_symmetry():
    shapes = deform_grids(make_chairs(40), 0, 0.3, 0.3)
    assert len({shape.numpy().tobytes() for shape in shapes}) > 35
    assert torch.equal(shapes, shapes.flip(3))
    for shape in shapes:
        assert ndimage.label(shape.numpy())[1] == 1
        assert not ndimage.binary_erosion(shape.numpy(), torch.ones(2, 2, 2).numpy()).any()
        low, high = shape.nonzero().amin(0), shape.nonzero().amax(0)
        assert (high - low).max() >= 29 and ((low + high - 31).abs() <= 1).all()


def test_deformation_preserves_roundness_and_extent_order():
    x = torch.arange(32) - 15.5
    cylinders = ((x[:, None, None] ** 2 + x**2 < 144) & (x[:, None].abs() < 16)).expand(
        40, -1, -1, -1
    )
    assert (
        28
        < sum(torch.equal(g, g.transpose(0, 2)) for g in deform_grids(cylinders, 0, 0.3, 0.3))
        < 40
    )
    extents = (
        RandomDeformation(0.5, 0.3)
        .sample(make_chairs(40), torch.Generator().manual_seed(0))
        .extents
    )
    assert (extents[:, 2] > extents[:, 0]).all()


def test_deformation_leaves_no_gaps_in_solids():
    block = torch.zeros(20, 32, 32, 32, dtype=torch.bool)
    block[:, :, 10:22, 12:20] = True
    for shape in deform_grids(block, 1, 0.5, 0.5):
        extents = shape.nonzero().amax(0) - shape.nonzero().amin(0) + 1
        assert shape.sum() == extents.prod()


def test_deformation_uses_only_given_generator():
    before = torch.get_rng_state()
    assert torch.equal(
        deform_grids(make_chairs(2), 0, 0.3, 0.3), deform_grids(make_chairs(2), 0, 0.3, 0.3)
    )
    assert torch.equal(torch.get_rng_state(), before)
