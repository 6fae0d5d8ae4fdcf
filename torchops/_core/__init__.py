"""What all ops share: checks of arguments, shapes, dtypes, tracing and the choice of a kernel."""
