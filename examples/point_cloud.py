"""The bank, attention, discriminator, teacher and Brier loss around a point-cloud network.

The task is synthetic: predict 64 points on an ellipsoid from a noisy 16×16 image of its
silhouette. Coordinates are in [0, 1].
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ssp3d_layers as layers

POINT_COUNT = 64
STEPS = 100


def make_objects(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return images (B, 16, 16), clouds (B, 64, 3), and categories (B,), which set the depth."""
    categories = torch.arange(count) % 2
    radii = torch.column_stack([0.1 + 0.35 * categories, 0.1 + 0.35 * torch.rand(count, 2)])
    clouds = 0.5 + radii[:, None] * F.normalize(torch.randn(count, POINT_COUNT, 3), dim=2)
    y, z = (torch.linspace(-0.5, 0.5, 16) / radii[:, 1:, None]).square().unbind(1)
    return (y[:, :, None] + z[:, None] < 1).float(), clouds, categories


def add_noise(images: Tensor, std: float = 0.1) -> Tensor:
    return images + std * torch.randn_like(images)


class PointEncoder(nn.Module):
    """A minimal PointNet: (B, P, 3) clouds to (B, 32)."""

    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 32))

    def forward(self, clouds: Tensor) -> Tensor:
        return self.mlp(4 * clouds - 2).amax(1)


class Network(nn.Module):
    def __init__(self, bank: layers.PrototypeBank) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(16**2, 64), nn.ReLU())
        self.prior = layers.PrototypeAttention(64, bank, embed_dim=32, encoder=PointEncoder())
        self.decoder = nn.Linear(64 + 32, POINT_COUNT * 3)

    def forward(self, images: Tensor, categories: Tensor) -> Tensor:
        features = self.encoder(images)
        features = torch.cat([features, self.prior(features, categories)], 1)
        return self.decoder(features).view(-1, POINT_COUNT, 3).sigmoid()


def run_optimizer_step(losses: dict[str, Tensor]) -> None:
    optimizer.zero_grad()
    sum(losses.values()).backward()
    optimizer.step()


torch.manual_seed(0)
images, clouds, categories = make_objects(24)
student = Network(layers.PrototypeBank.fit(clouds, categories, features=clouds.std(1)))
discriminator = layers.ShapeNaturalnessDiscriminator(encoder=PointEncoder(), encoder_dim=32)
optimizer = torch.optim.Adam([*student.parameters(), *discriminator.parameters()], lr=3e-3)

options = {"prediction_type": "shapes", "reconstruction_loss": layers.chamfer_distance}
warm_up_loss = layers.WarmUpLoss(discriminator, **options)
for _ in range(STEPS):
    run_optimizer_step(warm_up_loss(student(add_noise(images), categories), clouds))

# The teacher's points correspond to the student's by index, so a squared error compares them.
teacher = layers.EMATeacher(student, momentum=layers.cosine_momentum(0.9, STEPS))
brier_loss = layers.ConfidenceWeightedBrierLoss(reduction="none")
mutual_loss = layers.MutualLearningLoss(discriminator, unsupervised_loss=brier_loss, **options)
for _ in range(STEPS):
    unlabelled, _, unlabelled_categories = make_objects(24)
    teacher_clouds = teacher(add_noise(unlabelled), unlabelled_categories)
    student_clouds = student(add_noise(unlabelled, std=0.3), unlabelled_categories)
    prediction = student(add_noise(images), categories)
    run_optimizer_step(mutual_loss(prediction, clouds, student_clouds, teacher_clouds))
    teacher.update(student)

test_images, test_clouds, test_categories = make_objects(200)
distance = layers.chamfer_distance(teacher(add_noise(test_images), test_categories), test_clouds)
print(f"Test Chamfer distance: {distance.mean():.3f}")
