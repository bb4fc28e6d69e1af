"""Devices, processes, random number generators and file I/O."""
