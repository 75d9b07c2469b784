"""The trainer service: one model under DeepSpeed, on one or more ranks."""
