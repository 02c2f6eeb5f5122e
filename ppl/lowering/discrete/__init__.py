"""A discrete block's density, site by site: its pairwise form if it has one, and conditionals in any case."""
