"""Inference with a saved model: from images to voxel grids, meshes and previews."""
