"""Mesh rendering on the CPU: a ray caster, a rasterizer and vertex colors from images."""
