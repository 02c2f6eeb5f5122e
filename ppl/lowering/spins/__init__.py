"""The density of a continuous field, site by site: a quadratic form in the spins, and a remainder."""
