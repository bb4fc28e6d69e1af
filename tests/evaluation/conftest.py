from tests.inference.conftest import segmenter_calls, write_photo

__all__ = ["segmenter_calls", "write_photo"]
