"""Meshes and voxel grids: file formats, conversions and operations. Grids are (X, Y, Z), y up."""
