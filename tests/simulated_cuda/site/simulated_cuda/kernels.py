"""Kernels that only CUDA has, or that work differently there."""

import functools

import torch

from simulated_cuda import machine

aten = torch.ops.aten
HALVES = (torch.bfloat16, torch.float16)
_QUERIES_AT_ONCE = 512


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check_flash_attention(q, k, v, query_offsets, key_offsets, most_queries, most_keys):
    """What FlashAttention-2 checks, and what it silently relies on."""
    _require(machine.CAPABILITY >= (8, 0), "FlashAttention only supports Ampere GPUs or newer")
    _require(q.dtype in HALVES, "FlashAttention only supports fp16 and bf16")
    _require(q.dtype == k.dtype == v.dtype, "query, key and value must have the same dtype")
    _require(query_offsets.dtype == key_offsets.dtype == torch.int32, "offsets must be int32")
    _require(query_offsets.shape == key_offsets.shape, "offsets must have the same length")
    _require(all(t.stride(-1) == 1 for t in (q, k, v)), "the last dimension must be contiguous")
    _require(q.shape[2] % 8 == 0 and q.shape[2] <= 256, "unsupported head size")
    _require(k.shape == v.shape and q.shape[2] == k.shape[2], "key and value have another shape")
    _require(q.shape[1] % k.shape[1] == 0, "the key heads must divide the query heads")
    for offsets, tensor, most in ((query_offsets, q, most_queries), (key_offsets, k, most_keys)):
        _require(offsets[0] == 0 and offsets[-1] == len(tensor), "offsets must cover the tokens")
        _require(offsets.diff().max() <= most, "a sequence is longer than its stated maximum")


def _scores(q, k, query_offsets, key_offsets, causal, scale, left, right):
    """Yields runs of queries, their sequence's keys, and scores [key heads, group, queries, keys].

    As in FlashAttention, a mask aligns a sequence's last query with its last key.
    """
    left, right = (-1 if side is None else side for side in (left, right))
    right = 0 if causal else right
    query_offsets, key_offsets = query_offsets.tolist(), key_offsets.tolist()
    for sequence, query_stop in enumerate(query_offsets[1:]):
        keys = slice(*key_offsets[sequence : sequence + 2])
        for start in range(query_offsets[sequence], query_stop, _QUERIES_AT_ONCE):
            queries = slice(start, min(start + _QUERIES_AT_ONCE, query_stop))
            own_key = torch.arange(queries.start, queries.stop) - query_stop + keys.stop
            behind = own_key[:, None] - torch.arange(keys.start, keys.stop)
            visible = ((behind >= -right) | (right < 0)) & ((behind <= left) | (left < 0))
            scores = torch.einsum("qhgd,khd->hgqk", q[queries], k[keys]) * scale
            yield queries, keys, scores.masked_fill(~visible, -torch.inf)


def _grouped(tensor, key_heads):
    return tensor.float().unflatten(1, (key_heads, -1))


def flash_forward(
    query, key, value, query_offsets, key_offsets, most_queries, most_keys, dropout, causal, debug,
    *, scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    _check_flash_attention(query, key, value, query_offsets, key_offsets, most_queries, most_keys)
    _require(not dropout, "dropout is not simulated")
    q, k, v = _grouped(query, key.shape[1]), key.float(), value.float()
    scale = scale or q.shape[-1] ** -0.5
    output, log_sums = torch.zeros_like(q), torch.zeros(*q.shape[1:3], len(q))
    for queries, keys, scores in _scores(
        q, k, query_offsets, key_offsets, causal, scale, window_size_left, window_size_right
    ):
        output[queries] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v[keys])
        log_sums[..., queries] = scores.logsumexp(-1)
    random_state, unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    output = output.flatten(1, 2).to(query.dtype).contiguous()
    return output, log_sums.flatten(0, 1), random_state, unused, query.new_empty(0)


def flash_backward(
    gradient, query, key, value, output, log_sums, query_offsets, key_offsets, most_queries,
    most_keys, dropout, causal, random_state, unused,
    *, scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    _check_flash_attention(query, key, value, query_offsets, key_offsets, most_queries, most_keys)
    q, g = _grouped(query, key.shape[1]), _grouped(gradient, key.shape[1])
    k, v, scale = key.float(), value.float(), scale or q.shape[-1] ** -0.5
    _require(log_sums.shape == query.shape[1::-1], "the log-sum-exp must be [heads, tokens]")
    _require(log_sums.dtype == torch.float32 and log_sums.is_contiguous(), "a bad log-sum-exp")
    _require(output.dtype == gradient.dtype == query.dtype, "the output has another dtype")
    # Like the kernel, it takes the softmax's sums and the output as given.
    log_sums = log_sums.unflatten(0, q.shape[1:3])[..., None]
    along_output = torch.einsum("qhgd,qhgd->hgq", g, _grouped(output, key.shape[1]))[..., None]
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    for queries, keys, scores in _scores(
        q, k, query_offsets, key_offsets, causal, scale, window_size_left, window_size_right
    ):
        weights = (scores - log_sums[:, :, queries]).exp()
        d_weights = torch.einsum("qhgd,khd->hgqk", g[queries], v[keys])
        d_scores = weights * (d_weights - along_output[:, :, queries]) * scale
        dq[queries] = torch.einsum("hgqk,khd->qhgd", d_scores, k[keys])
        dk[keys] += torch.einsum("hgqk,qhgd->khd", d_scores, q[queries])
        dv[keys] += torch.einsum("hgqk,qhgd->khd", weights, g[queries])
    return tuple(t.to(query.dtype) for t in (dq.flatten(1, 2), dk, dv))


def _in_float32(product, *operands, **options):
    """A GPU adds 16-bit products in float32 and rounds once. Most CPUs are also faster that way."""
    dtype = operands[0].dtype
    if dtype not in HALVES or any(operand.dtype != dtype for operand in operands):
        return product(*operands, **options)
    return product(*(operand.float() for operand in operands), **options).to(dtype)


def _add_product(total, *operands, **options):
    if total.dtype not in HALVES:
        return total.addmm_(*operands, **options)
    return total.copy_(_in_float32(aten.addmm.default, total, *operands, **options))


def _product_into(a, b, dtype):
    _require(a.dtype == b.dtype and a.dtype in HALVES, "out_dtype needs two 16-bit operands")
    return (a.float() @ b.float()).to(dtype)


def _histogram(values, *args, **kwargs):
    return torch.histc(values.float(), *args, **kwargs).to(values.dtype)


# For GPU tensors only. Given host tensors, torch refuses whichever of these has no CPU kernel.
KERNELS = {
    aten._flash_attention_forward.default: flash_forward,
    aten._flash_attention_backward.default: flash_backward,
    aten.addmm_.default: _add_product,
    aten.mm.dtype: _product_into,
    aten.histc.default: _histogram,
} | {
    op: functools.partial(_in_float32, op)
    for op in (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
}
