"""Both stages of the paper in Lightning, on a toy task: from a noisy outline, predict an 8³ box."""

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from ssp3d.lightning import SSP3DModule
from ssp3d_layers import ShapeNaturalnessDiscriminator


def sample_boxes(count: int) -> Tensor:
    """Return occupancy grids `(count, 8, 8, 8)` of boxes whose depth equals their width."""
    x, y = ((torch.arange(8) - 3.5).abs() < torch.randint(1, 5, (count, 2, 1))).unbind(1)
    return (x[:, :, None, None] & y[:, None, :, None] & x[:, None, None, :]).float()


def render_images(shapes: Tensor, noise_scale: float = 0.1) -> Tensor:
    """Return noisy silhouettes `(B, 1, 8, 8)`."""
    silhouettes = shapes.amax(3)[:, None]
    return silhouettes + noise_scale * torch.randn_like(silhouettes)


def create_loader(*tensors: Tensor) -> DataLoader:
    return DataLoader(TensorDataset(*tensors), batch_size=16)


torch.manual_seed(0)
labelled, unlabelled, validation = sample_boxes(16), sample_boxes(320), sample_boxes(64)
student = nn.Sequential(
    nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 8**3), nn.Unflatten(1, (8, 8, 8))
)
module = SSP3DModule(
    student,
    ShapeNaturalnessDiscriminator(resolution=8, widths=(8, 8, 16, 16)),
    warmup_steps=60,
    mutual_steps=60,
    learning_rates=(5e-3, 5e-4),
    momentum=0.9,
)
train_loaders = {
    "labelled": create_loader(render_images(labelled), labelled),
    "unlabelled": create_loader(render_images(unlabelled), render_images(unlabelled, 0.3)),
}
trainer = Trainer(max_epochs=-1, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(module, train_loaders, create_loader(render_images(validation), validation))
print(f"Validation IoU: {trainer.callback_metrics['val/iou']:.3f}")
