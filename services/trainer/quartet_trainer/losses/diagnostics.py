"""Metrics of an update that follow from its outputs, which are already in host memory."""

import numpy as np

from quartet.batch import Batch, Floats
from quartet.kl import LOG_RATIO_LIMIT
from quartet.v1 import trainer_pb2 as pb


def update_diagnostics(outputs: Floats, batch: Batch, spec: pb.StepSpec) -> dict[str, float]:
    """Returns the metrics of `outputs`: each target's log-probability, or a critic's value."""
    if spec.HasField("value"):
        return {"clip_fraction": _value_clip_fraction(outputs, batch, spec.value)}
    metrics = {}
    if batch.sampler_logprobs is not None:
        gaps = np.abs(outputs - batch.sampler_logprobs)
        metrics["logprob_gap/mean"] = float(gaps.mean(dtype=np.float64))
        metrics["logprob_gap/p99"] = float(np.quantile(gaps, 0.99))
        metrics["logprob_gap/max"] = float(gaps.max())
    if spec.HasField("policy") and batch.old_logprobs is not None:
        metrics |= _ratio_metrics(outputs - batch.old_logprobs, batch, spec.policy)
    return metrics


def _ratio_metrics(log_ratios: Floats, batch: Batch, spec: pb.PolicyLoss) -> dict[str, float]:
    """A target counts as clipped if the clipping leaves it no gradient."""
    assert batch.advantages is not None
    if spec.sequence_ratio:
        counts = np.diff(batch.target_offsets)
        sequences = np.repeat(np.arange(len(counts)), counts)
        sums = np.bincount(sequences, log_ratios)
        log_ratios = (sums[sequences] / counts[sequences]).astype(np.float32)
    ratios = np.exp(log_ratios.clip(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT))
    metrics = {
        "ratio/mean": float(ratios.mean(dtype=np.float64)),
        "ratio/min": float(ratios.min()),
        "ratio/max": float(ratios.max()),
    }
    if not spec.HasField("function"):
        outside_for_negative = (ratios < 1 - spec.clip_low) | (ratios > (spec.dual_clip or np.inf))
        clipped = (batch.advantages > 0) & (ratios > 1 + spec.clip_high)
        clipped |= (batch.advantages < 0) & outside_for_negative
        metrics["clip_fraction"] = float(clipped.mean())
    return metrics


def _value_clip_fraction(values: Floats, batch: Batch, spec: pb.ValueLoss) -> float:
    assert batch.returns is not None and batch.old_values is not None
    clipped = values.clip(batch.old_values - spec.clip, batch.old_values + spec.clip)
    return float(np.mean(np.abs(clipped - batch.returns) > np.abs(values - batch.returns)))
