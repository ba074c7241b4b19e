"""Where a study's runs train: the preparation, the devices, and the workers' processes."""
