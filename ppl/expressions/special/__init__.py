"""Special functions, in forms that keep their digits in the tails."""
