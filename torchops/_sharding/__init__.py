"""Running each family of ops on DTensors: which dims correspond, and what the ranks combine.

An op checks its arguments once, on the whole shapes. It then hands its plan and tensors to a
function here, which labels their dims and calls ``run_on_shards`` in ``_mesh/shards.py``.
"""
