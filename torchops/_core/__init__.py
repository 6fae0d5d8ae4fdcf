"""What every family shares: arguments, checks, shapes, dtypes and the choice of a kernel."""
