"""What flash attention computes, under the names of its arguments, by operations that say nothing of attention."""

import torch


def one_sequence(q, k, v, causal, window_size, softmax_scale=None):
    """The tensors are [length, heads, width]. A query that sees nothing gives zero."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    own, others = torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k))
    left, right = (len(k) + len(q) if each is None or each < 0 else each for each in window_size)
    seen = (others >= own - left) & (others <= own + (0 if causal else right))
    scores = (q[:, None] * k).sum(-1).double() * (softmax_scale or q.shape[2] ** -0.5)
    weights = scores.exp() * seen[..., None]
    return ((weights[..., None] * v).sum(1) / weights.sum(1)[..., None]).nan_to_num().to(q.dtype)


def flash_attn_func(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), mask_mod=None):
    rows = zip(q, k, v, strict=True)
    return torch.stack([one_sequence(*row, causal, window_size, softmax_scale) for row in rows])


def flash_attn_kvpacked_func(q, kv, causal=True, window_size=(None, None)):
    """Its default differs from the real one's, as a program's own kernel's may."""
    return torch.stack([one_sequence(x, *y.unbind(1), causal, window_size) for x, y in zip(q, kv, strict=True)])


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    max_seqlen_q=None,
    max_seqlen_k=None,
    seqused_q=None,
    seqused_k=None,
    page_table=None,
    softmax_scale=None,
    causal=False,
    window_size=(None, None),
):
    def pieces(x, edges, counts):
        rows = x if edges is None else x.tensor_split(edges[1:-1].tolist())
        return rows if counts is None else [row[:count] for row, count in zip(rows, counts, strict=True)]

    if page_table is not None:
        k, v, cu_seqlens_k = k[page_table].flatten(1, 2), v[page_table].flatten(1, 2), None
    out, keys, values = torch.zeros_like(q), pieces(k, cu_seqlens_k, seqused_k), pieces(v, cu_seqlens_k, seqused_k)
    for row, query in enumerate(pieces(q, cu_seqlens_q, seqused_q)):
        mixed = one_sequence(query, keys[row], values[row], causal, window_size, softmax_scale)
        pieces(out, cu_seqlens_q, seqused_q)[row].copy_(mixed)
    return out, None


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, cache_leftpad=None, page_table=None, causal=False
):
    out = []
    for row, query in enumerate(q):
        slots = torch.arange(int(cache_seqlens[row]) + (0 if k is None else k.shape[1]))
        size = k_cache.shape[1]
        pages = torch.full_like(slots, row) if page_table is None else page_table[row, slots // size]
        if k is not None:
            new = pages[-len(query) :], slots[-len(query) :] % size
            k_cache[new], v_cache[new] = k[row], v[row]
        first = 0 if cache_leftpad is None else int(cache_leftpad[row])
        keys, values = (x[pages, slots % size][first:] for x in (k_cache, v_cache))
        out.append(one_sequence(query, keys, values, causal, (-1, -1)))
    return torch.stack(out)


def varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size=(-1, -1), enable_gqa=False):
    """As torch has it."""
    edges = (cu_seq_q, cu_seq_k, cu_seq_k)
    rows = zip(
        *(x.tensor_split(at[1:-1].tolist()) for x, at in zip((query, key, value), edges, strict=True)), strict=True
    )
    return torch.cat([one_sequence(*row, False, window_size) for row in rows])
