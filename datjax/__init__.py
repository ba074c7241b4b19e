"""Domain-wise Adversarial Training, and a benchmark for domains never seen in training."""

__all__ = ["__version__"]

__version__ = "0.1.0"
