"""From a kaolin mesh, through both training stages, to a kaolin `Spc`.

    python examples/kaolin_mesh_to_spc.py [MESH.obj]

The objects are stretched copies of one mesh, by default a chiral bracket, and the images are their
silhouettes from a kaolin camera. docs/kaolin.md describes how to install kaolin.
"""

import sys

import kaolin
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ssp3d_layers as layers
from ssp3d.kaolin import from_camera, from_spc, from_surface_mesh, to_spc, to_surface_mesh

RESOLUTION, IMAGE_SIZE, STEPS = 16, 24, 100


def load_mesh() -> kaolin.rep.SurfaceMesh:
    if sys.argv[1:]:
        return kaolin.io.import_mesh(sys.argv[1], triangulate=True)
    bracket = torch.zeros(6, 6, 6)
    bracket[:, :2, :2] = bracket[:2, :, :2] = bracket[4:, :2, :] = 1
    return to_surface_mesh(bracket)


def sample_objects(mesh: kaolin.rep.SurfaceMesh, count: int) -> tuple[Tensor, Tensor]:
    """Return silhouettes `(count, 1, H, W)` and grids `(count, N, N, N)` of stretched copies."""
    scales = torch.empty(count, 1, 3).uniform_(0.3, 1)
    batch = kaolin.rep.SurfaceMesh(mesh.vertices * scales, mesh.faces)
    grids = from_surface_mesh(batch, RESOLUTION).float()
    camera = kaolin.render.camera.Camera.from_args(
        eye=torch.tensor([1.5, 1.2, 2.0]),
        at=torch.zeros(3),
        up=torch.tensor([0.0, 1.0, 0.0]),
        fov=0.6,
        width=IMAGE_SIZE,
        height=IMAGE_SIZE,
    )
    cameras = from_camera(camera).to_tensor().expand(count, -1)
    return layers.project_silhouettes(grids, cameras, size=IMAGE_SIZE)[:, None], grids


def add_noise(images: Tensor, std: float) -> Tensor:
    return images + std * torch.randn_like(images)


def run_optimizer_step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


torch.manual_seed(0)
mesh = load_mesh()
images, grids = sample_objects(mesh, 48)
unlabelled_images, _ = sample_objects(mesh, 64)
test_images, test_grids = sample_objects(mesh, 32)

student = nn.Sequential(
    nn.Flatten(),
    nn.Linear(IMAGE_SIZE**2, 128),
    nn.ReLU(),
    nn.Linear(128, RESOLUTION**3),
    nn.Unflatten(1, (RESOLUTION,) * 3),
)
optimizer = torch.optim.Adam(student.parameters(), lr=3e-3)
for _ in range(STEPS):
    loss = F.binary_cross_entropy_with_logits(student(add_noise(images, 0.1)), grids)
    run_optimizer_step(optimizer, loss)

# In the second stage the teacher labels clean images, and the student sees them with noise.
teacher = layers.EMATeacher(student, momentum=0.9)
for _ in range(STEPS):
    pseudo_labels = layers.binarize(teacher(unlabelled_images).sigmoid())
    loss = F.binary_cross_entropy_with_logits(student(add_noise(images, 0.1)), grids)
    loss += F.mse_loss(student(add_noise(unlabelled_images, 0.3)).sigmoid(), pseudo_labels)
    run_optimizer_step(optimizer, loss)
    teacher.update(student)

spc = to_spc(teacher(test_images).sigmoid())
iou = kaolin.metrics.voxelgrid.iou(from_spc(spc), test_grids).mean()
mean_shape = (grids.mean(0) > 0.3).expand_as(test_grids)
mean_shape_iou = kaolin.metrics.voxelgrid.iou(mean_shape, test_grids).mean()
print(f"Spc of {spc.batch_size} octrees of depth {spc.max_level}, {len(spc.features)} voxels")
print(f"Test IoU: {iou:.3f}; the mean shape has {mean_shape_iou:.3f}")
