"""Running any function on the shards of DTensors, and collectives that have derivatives.

Nothing here knows an op. ``_sharding/`` says how each op's dims correspond, and calls this folder.
"""
