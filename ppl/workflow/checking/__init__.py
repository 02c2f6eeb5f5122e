"""Checks that fit a model many times: calibration and cross-validation."""
