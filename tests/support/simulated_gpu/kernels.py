"""CUDA's own operators as formulas, with the checks that their real kernels make."""

import itertools

import torch

from .state import Device, Fault, calls, host_waits, is_gpu, launches, place_of, tensors_in

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)
SMALL_MATRIX = 64  # the kernel for shorter rows costs next to nothing


def require(condition, message):
    if not condition:
        raise Fault(message)


def check_flash(query, key, value, query_offsets, key_offsets, longest_query, longest_key):
    """As flash_api.cpp's `mha_varlen_fwd`, which reads beyond the tensors where the offsets or lengths are wrong."""
    parts, offsets = (query, key, value), (query_offsets, key_offsets)
    require(Device.capability >= (8, 0), "flash attention needs an Ampere GPU or a newer one")
    require(all(is_gpu(place_of(part)) for part in (*parts, *offsets)), "flash attention needs tensors on the GPU")
    require(query.dtype in HALVES and query.dtype == key.dtype == value.dtype, "flash attention needs fp16 or bf16")
    require(all(part.dim() == 3 and part.stride(-1) == 1 for part in parts), "a head must be contiguous")
    require(query.shape[2] % 8 == 0 and query.shape[2] <= 256, "a head's size must be a multiple of 8, up to 256")
    require(query.shape[1] % key.shape[1] == 0, "the key heads must divide the query heads")
    for part, edges, longest in zip(parts, offsets, (longest_query, longest_key), strict=False):
        require(edges.dtype == torch.int32 and edges.is_contiguous(), "cu_seqlens must be contiguous int32")
        spans = _spans(edges)
        require(spans[0].start == 0 and spans[-1].stop == len(part), "cu_seqlens must cover the tokens")
        require(isinstance(longest, int), "max_seqlen must be a number on the host")
        require(all(0 <= span.stop - span.start <= longest for span in spans), "max_seqlen is too small")


def _spans(offsets):
    with torch._C.DisableTorchFunction():
        return [slice(*pair) for pair in itertools.pairwise(offsets.tolist())]


def attention_weights(*arguments):
    return attention_scores(*arguments).softmax(-1)


def attention_scores(query, key, query_offsets, key_offsets, scale, causal, left, right, cap=0.0):
    """[heads, queries, keys] in fp32. As in flash attention, an example's last query lines up with its last key."""
    visible = query.new_zeros(len(query), len(key), dtype=torch.bool)
    right = 0 if causal else right
    for rows, columns in zip(_spans(query_offsets), _spans(key_offsets), strict=True):
        block = visible[rows, columns].fill_(True)
        shift = block.shape[1] - block.shape[0]
        if right is not None and right >= 0:
            block.tril_(shift + right)
        if left is not None and left >= 0:
            block.triu_(shift - left)
    scores = by_head(query, query) @ by_head(key, query).mT * (scale or query.shape[2] ** -0.5)
    scores = cap * torch.tanh(scores / cap) if cap else scores
    return scores.masked_fill(~visible, -torch.inf)


def by_head(part, query):
    return part.float().repeat_interleave(query.shape[1] // part.shape[1], dim=1).transpose(0, 1)


def _flash_forward(query, key, value, *rest, scale=None, window_size_left=None, window_size_right=None):
    *lengths, dropout, causal, _ = rest
    require(causal or window_size_right == 0, "only causal attention is simulated")
    require(not dropout, "dropout in torch's kernel is not simulated")
    calls["torch's variable-length kernel"] += 1
    options = dict(scale=scale, window_size_left=window_size_left, window_size_right=window_size_right)
    return *flash_outputs(query, key, value, lengths, **options), *(query.new_zeros(0) for _ in range(3))


def flash_outputs(query, key, value, lengths, scale, window_size_left, window_size_right):
    """The output, and the log-sum-exp as [heads, tokens]."""
    check_flash(query, key, value, *lengths)
    scores = attention_scores(query, key, *lengths[:2], scale, True, window_size_left, window_size_right)
    output = (scores.softmax(-1) @ by_head(value, query)).transpose(0, 1).to(query.dtype).contiguous()
    return output, scores.logsumexp(-1)


def flash_backward(gradient, query, key, value, *rest, scale=None, window_size_left=None, window_size_right=None):
    lengths, causal, scale = rest[2:6], rest[7], scale or query.shape[2] ** -0.5
    check_flash(query, key, value, *lengths)
    require(gradient.dtype == query.dtype, "the gradient must have the query's dtype")
    output, sums = rest[:2]  # The real kernel rebuilds the weights from these.
    require(output.dtype == query.dtype and output.stride(-1) == 1, "the output must be as the forward pass gave it")
    require(sums.dtype == torch.float32 and sums.is_contiguous(), "the log-sum-exp must be contiguous fp32")
    scores = attention_scores(query, key, *lengths[:2], scale, causal, window_size_left, window_size_right)
    weights = (scores - sums.unsqueeze(2)).exp()
    gradient = by_head(gradient, query)
    for_weights = gradient @ by_head(value, query).mT
    for_scores = weights * (for_weights - (gradient * by_head(output, query)).sum(-1, keepdim=True)) * scale
    found = for_scores @ by_head(key, query), for_scores.mT @ by_head(query, query), weights.mT @ gradient
    return tuple(
        part.transpose(0, 1).unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype).contiguous()
        for part, like in zip(found, (query, key, value), strict=True)
    )


def _wide_addmm(total, left, right, out_dtype, *, out):
    require(Device.capability >= (8, 0), "addmm's out_dtype needs an Ampere GPU or a newer one")
    require(left.dtype == right.dtype and left.dtype in HALVES, "addmm's out_dtype needs two 16-bit factors")
    require(total.dtype == out.dtype == out_dtype == torch.float32, "addmm's out_dtype must be that of the sum")
    calls["matmul into fp32"] += 1
    return out.copy_(total + left.float() @ right.float())


def _grouped_mm(left, right, ends):
    """As GroupMM.cu and its checks. Any other case is a loop that reads the offsets on the host."""
    if Device.capability < (9, 0) or left.dtype != torch.bfloat16:
        host_waits("grouped_mm without its kernel")
    require(ends.dtype == torch.int32 and left.dtype == right.dtype, "grouped_mm needs int32 offsets, and one dtype")
    for matrix in (left, right):
        short, long = sorted(matrix.stride()[-2:])
        require(short == 1 and long * matrix.element_size() % 16 == 0, "grouped_mm needs strides of 16 bytes")
        require(matrix.data_ptr() % 16 == 0, "grouped_mm expected data_ptr to be aligned to 16 bytes")
    calls["grouped matmul"] += 1
    spans = _spans(torch.cat([ends.new_zeros(1), ends]))
    if right.dim() == 2:
        return torch.stack([left[:, span] @ right[span] for span in spans])
    require(len(spans) == len(right) and spans[-1].stop == len(left), "grouped_mm would leave rows unwritten")
    return torch.cat([left[span] @ matrix for span, matrix in zip(spans, right, strict=True)])


def _dequantize_into(*arguments):
    """bitsandbytes has this form only for GPUs."""
    *arguments, out = arguments
    require(out.is_contiguous(), "dequantize_4bit writes a contiguous matrix")
    out.copy_(torch.ops.bitsandbytes.dequantize_4bit.default(*arguments))


REPLACED = {
    aten._grouped_mm.default: _grouped_mm,
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: flash_backward,
    aten.addmm.dtype_out: _wide_addmm,
}


def run(operator, args, kwargs):
    require(operator.namespace != "mkldnn", "oneDNN runs only on the CPU")
    if "empty" not in operator.name() and operator is not aten._unsafe_view.default:
        launches[operator.overloadpacket.__name__] += 1
    is_into = operator.name() == "bitsandbytes::dequantize_4bit.out"
    result = (_dequantize_into if is_into else REPLACED.get(operator, operator))(*args, **kwargs)
    if operator.overloadpacket in (aten.mm, aten.addmm, aten.addmm_):
        for matrix in tensors_in(args, result):
            row = max(matrix.stride())
            is_slow = (
                matrix.dtype in HALVES
                and matrix.dim() == 2
                and min(matrix.shape) > 1
                and row > SMALL_MATRIX
                and row % 8
            )
            require(not is_slow, f"cuBLAS takes a slow kernel for rows of {row} numbers")
    return result


def check_sdpa():
    calls["SDPA"] += 1
    takes_cudnn = Device.capability >= (9, 0) and torch.backends.cuda.cudnn_sdp_enabled()
    require(not takes_cudnn, "SDPA would take cuDNN, which builds a plan for each new shape")
