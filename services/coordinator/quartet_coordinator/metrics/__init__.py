"""A step's metrics, evaluation results, and their confidence intervals."""
