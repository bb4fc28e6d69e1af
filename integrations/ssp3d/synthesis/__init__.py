"""On-device data synthesis: augmentation, and rendering and corruption of deformed shapes."""
