"""The sampler of continuous fields."""
