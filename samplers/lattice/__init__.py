"""The compiled moves that the field samplers are made of. Each reads the pairwise form alone."""
