"""Where chains run: threads, or an Executor's workers."""
