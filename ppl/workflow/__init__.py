"""The verbs around a fit: simulating, predicting, scoring and optimising."""

__all__: list[str] = []
