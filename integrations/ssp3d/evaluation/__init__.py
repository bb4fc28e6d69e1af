"""Evaluating a model: metrics, reports and the model card."""
