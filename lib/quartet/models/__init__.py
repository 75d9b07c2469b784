"""Running transformers models without padding, for the sampler, the reference and the trainer."""
