"""The ops along a row or segment: running sums and products, shifts, and the order they follow."""
