"""Sources of labelled domains, their splits, and augmentation."""
