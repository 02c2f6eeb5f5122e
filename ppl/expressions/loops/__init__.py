"""Sequential loops: `scan` and `odeint`."""
