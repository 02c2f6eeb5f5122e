"""A discrete block's density, site by site."""

__all__: list[str] = []
