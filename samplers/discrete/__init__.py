"""Samplers of fields and of finite priors."""
