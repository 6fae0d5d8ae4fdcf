"""Windows and copies. ``kernels.py`` says which kernel a call runs."""
