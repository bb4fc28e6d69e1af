"""The paper's two stages in a plain PyTorch loop, around a small network of your own.

The task is synthetic: predict an 8³ box from its noisy 16×16 silhouette.
"""

import torch
from torch import Tensor, nn

import ssp3d_layers as layers

WIDTHS = (8, 8, 16, 16)
STEPS = 80


def make_objects(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return images (B, 16, 16), grids (B, 8, 8, 8), and categories (B,), which set the depth."""
    categories = torch.arange(count) % 2
    extents = torch.cat([1 + 2 * categories[:, None], torch.randint(1, 5, (count, 2))], 1)
    x, y, z = ((torch.arange(8) - 3.5).abs() < extents[:, :, None]).unbind(1)
    grids = (x[:, :, None, None] & y[:, None, :, None] & z[:, None, None, :]).float()
    cameras = torch.tensor([0.0, 0.0, 0.0, 0.9, 0.0, 0.0]).expand(count, 6)
    return layers.project_silhouettes(grids, cameras, size=16), grids, categories


def add_noise(images: Tensor, std: float = 0.1) -> Tensor:
    return images + std * torch.randn_like(images)


class Network(nn.Module):
    def __init__(self, bank: layers.PrototypeBank) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(16**2, 64), nn.ReLU())
        self.prior = layers.PrototypeAdapter(64, bank, embed_dim=32, encoder_widths=WIDTHS)
        self.decoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 8**3))

    def forward(self, images: Tensor, categories: Tensor) -> Tensor:
        return self.decoder(self.prior(self.encoder(images), categories)).view(-1, 8, 8, 8)


torch.manual_seed(0)
images, grids, categories = make_objects(16)
student = Network(layers.PrototypeBank.fit(grids, categories, steps=5, widths=WIDTHS))

# Stage 1: warm-up on labelled images (Eq. 10).
discriminator = layers.ShapeNaturalnessDiscriminator(resolution=8, widths=WIDTHS)
optimizer = torch.optim.Adam([*student.parameters(), *discriminator.parameters()], lr=3e-3)
warm_up_loss = layers.WarmUpLoss(discriminator)
for _ in range(STEPS):
    losses = warm_up_loss(student(add_noise(images), categories), grids)
    optimizer.zero_grad()
    sum(losses.values()).backward()
    optimizer.step()

# Stage 2: the teacher labels weakly augmented images for the student (Eq. 12).
teacher = layers.EMATeacher(student, momentum=layers.cosine_momentum(0.9, STEPS))
mutual_loss = layers.MutualLearningLoss(discriminator)
for _ in range(STEPS):
    unlabelled, _, unlabelled_categories = make_objects(16)
    teacher_logits = teacher(add_noise(unlabelled), unlabelled_categories)
    student_logits = student(add_noise(unlabelled, std=0.3), unlabelled_categories)
    logits = student(add_noise(images), categories)
    losses = mutual_loss(logits, grids, student_logits, teacher_logits)
    optimizer.zero_grad()
    sum(losses.values()).backward()
    optimizer.step()
    teacher.update(student)

test_images, test_grids, test_categories = make_objects(200)
metric = layers.VoxelIoU(threshold=0.3, from_logits=True)
metric.update(teacher(add_noise(test_images), test_categories), test_grids)
print(f"Test IoU: {metric.compute():.3f}")
