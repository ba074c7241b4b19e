"""Sources of labelled domains, their splits, and augmentation."""

__all__: list[str] = []
