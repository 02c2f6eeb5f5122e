"""Forward draws and scores: `simulate`, `predict` and `log_likelihood`."""
