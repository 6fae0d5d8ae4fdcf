"""Times torchops beside the code that it replaces. Run ``python -m benchmarks --help``."""
