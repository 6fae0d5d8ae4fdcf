"""For each op, which dims of its arguments and results correspond, and what ranks combine."""
