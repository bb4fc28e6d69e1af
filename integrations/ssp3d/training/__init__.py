"""Training: `train` and `fit` build a job, a pure function plans it, and a `Trainer` runs it."""
