"""Time torchops beside the plain PyTorch code that it replaces, which we call its *idiom*.

There are five commands, each with a ``--help``:

- ``python -m benchmarks`` times every workload or, with ``--op``, one op at a shape of your own.
- ``python -m benchmarks.sweep`` times each of the package's kernels against the next best.
- ``python -m benchmarks.race`` times this checkout against another one.
- ``python -m benchmarks.accelerator`` tests and times a GPU.
- ``python -m benchmarks.report`` rewrites the manual's tables from the files in ``results``.

``workloads.py`` lists what is timed. Each workload builds a ``Problem``, which holds the inputs and
the functions that compete on them. ``measure.py`` turns a problem into a row of results, with the
timers of ``harness.py``.
"""
