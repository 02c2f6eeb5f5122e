"""From a model to compiled densities over the numbers that samplers hold."""
