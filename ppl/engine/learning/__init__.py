"""Learning the coordinates of hierarchical priors before a run's chains start."""
