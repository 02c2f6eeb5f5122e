"""Example samplers for ppl. Each is in a module of its own, so that choosing one imports no other."""
