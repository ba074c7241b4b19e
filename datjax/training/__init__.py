"""One run: the compiled step, evaluation, checkpoints and placement on devices."""

__all__: list[str] = []
