"""One reader for each mesh format, from a file's bytes to colored or textured parts.

trimesh's loaders silently drop or misread some valid features, such as glTF's fans and instances
and concave polygons, so the formats are parsed here.
"""
