"""What the samplers of continuous variables learn in warm-up."""
