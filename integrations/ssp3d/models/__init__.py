"""Networks that turn a picture into voxel logits. `model.py` says what the recipe asks of one."""
