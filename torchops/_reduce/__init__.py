"""Reductions over groups of positions, such as the rows of a padded batch or its segments.

``groups.py`` is the interface that ops use, and ``job.py`` describes one reduction without its
data. ``table.py`` chooses a kernel for each job, and says why. ``reference.py`` is the
specification, in plain operators, and runs wherever no tuned kernel is faster.
"""
