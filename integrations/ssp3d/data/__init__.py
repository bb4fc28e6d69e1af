"""Dataset layouts, splits, validation and batches."""
