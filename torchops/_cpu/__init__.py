"""Tuned twins of the portable code, for ordinary CPU tensors whose values can be read."""
