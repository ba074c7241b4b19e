"""One run: the compiled step, evaluation, checkpoints and placement on devices."""
