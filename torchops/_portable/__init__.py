"""Plain operators that read no values: any device, any transform, and the specification."""
