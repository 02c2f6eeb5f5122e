"""Runnable model scripts: `python -m ppl.models.<name>`."""
