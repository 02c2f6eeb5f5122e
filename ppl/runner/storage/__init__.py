"""Where a run's draws and state are kept: memory, or a checkpoint."""
