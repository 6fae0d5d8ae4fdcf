"""Statistics of each group: the steps that all pools share, moments, and normalising by them."""
