"""How a reduction over groups runs. ``table.py`` says which kernel, and why."""
