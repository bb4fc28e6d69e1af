"""Settings: their classes, the presets, and loading and validating them."""
