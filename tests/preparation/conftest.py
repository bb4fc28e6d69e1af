import pytest
from PIL import Image

from ssp3d.images.segmenter import Segmenter


@pytest.fixture(autouse=True)
def mock_segmenter(monkeypatch):
    """Replaces SAM 2 with a mask that covers the whole photo."""
    monkeypatch.setattr(
        Segmenter, "predict_mask", lambda _, photo, box: Image.new("L", photo.size, 255)
    )
