"""Semi-supervised single-view 3D reconstruction: one image in, a voxel shape out."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssp3d.config.loader import preset
    from ssp3d.config.settings import Settings
    from ssp3d.errors import InputError, TrainingError
    from ssp3d.evaluation.evaluate import evaluate
    from ssp3d.geometry.export import write_shape
    from ssp3d.geometry.voxel_files import read_voxels, write_voxels
    from ssp3d.images.crop import Framing
    from ssp3d.images.preprocessing import Preprocessing
    from ssp3d.inference.cad_library import CadLibrary, embed_cad, load_cad
    from ssp3d.inference.export import export_model
    from ssp3d.inference.predictor import Predictor, load
    from ssp3d.inference.reconstruction import Reconstruction
    from ssp3d.methods.base import Method
    from ssp3d.methods.step import Step
    from ssp3d.models.base import Model, ModelOutput, Predictions, Truth
    from ssp3d.models.pix2vox.wrapper import wrap_pix2vox
    from ssp3d.preparation.furniture import write_furniture
    from ssp3d.preparation.prepare import prepare
    from ssp3d.training.fit import fit
    from ssp3d.training.train import train

__version__ = "0.1.0"

# Names load on first use, so that the command line and the file tools start without torch.
_EXPORTS = {
    "images.crop": ["Framing"],
    "preparation.furniture": ["write_furniture"],
    "preparation.prepare": ["prepare"],
    "images.preprocessing": ["Preprocessing"],
    "errors": ["InputError", "TrainingError"],
    "geometry.export": ["write_shape"],
    "geometry.voxel_files": ["read_voxels", "write_voxels"],
    "inference.cad_library": ["CadLibrary", "embed_cad", "load_cad"],
    "methods.base": ["Method"],
    "methods.step": ["Step"],
    "models.base": ["Model", "ModelOutput", "Predictions", "Truth"],
    "models.pix2vox.wrapper": ["wrap_pix2vox"],
    "inference.predictor": ["Predictor", "load"],
    "inference.reconstruction": ["Reconstruction"],
    "inference.export": ["export_model"],
    "config.loader": ["preset"],
    "evaluation.evaluate": ["evaluate"],
    "training.fit": ["fit"],
    "training.train": ["train"],
    "config.settings": ["Settings"],
}

__all__ = [
    "CadLibrary",
    "Framing",
    "InputError",
    "Method",
    "Model",
    "ModelOutput",
    "Predictions",
    "Predictor",
    "Preprocessing",
    "Reconstruction",
    "Settings",
    "Step",
    "TrainingError",
    "Truth",
    "embed_cad",
    "evaluate",
    "export_model",
    "fit",
    "load",
    "load_cad",
    "prepare",
    "preset",
    "read_voxels",
    "train",
    "wrap_pix2vox",
    "write_furniture",
    "write_shape",
    "write_voxels",
]


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"ssp3d.{module}"), name)
    raise AttributeError(f"module 'ssp3d' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
