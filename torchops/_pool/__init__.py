"""Pools and softmaxes, over masks and segments. ``kernels.py`` says which kernel a call runs."""
