"""Padded and packed batches. ``kernels.py`` says which kernel a call runs."""
