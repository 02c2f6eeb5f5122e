"""Running a Markov chain: samplers on blocks, blocks in a sweep, and a sweep in a chain."""
