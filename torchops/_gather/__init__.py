"""Gathers and scatters. ``kernels.py`` says which kernel a call runs."""
