"""The expression graph: nodes, their operations, gradients and bounds."""
