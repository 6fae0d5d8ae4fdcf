"""Every op as a function. Each is also importable from ``torchops`` itself.

An op returns new tensors and leaves its arguments alone, unless its name ends in ``_`` or it is
given ``out=``. Indices, starts, lengths and masks may be tensors, NumPy arrays or nested lists.
"""

from torchops.ops._copies import (
    copy_contiguous_slices,
    copy_contiguous_slices_,
    copy_element_to_larger_slice,
    copy_element_to_larger_slice_,
    copy_element_to_slice,
    copy_element_to_slice_,
    copy_slice_to_element,
)
from torchops.ops._gathering import batch_gathering, batch_gathering_nd, gathering, gathering_where
from torchops.ops._logits import gathering_log_softmax, linear_gathering_log_softmax
from torchops.ops._ordering import forward_fill, masked_flip, masked_sort
from torchops.ops._packing import pack_padded, pad_packed, repad
from torchops.ops._padding import sequence_mask, stack_padded, unstack_padded
from torchops.ops._picks import (
    global_first_pool,
    global_last_pool,
    global_max_pool,
    global_min_pool,
)
from torchops.ops._quantiles import global_quantile_pool
from torchops.ops._scattering import batch_scattering, batch_scattering_
from torchops.ops._sequences import masked_cumprod, masked_cumsum, masked_shift
from torchops.ops._softmax import (
    global_logsumexp_pool,
    masked_entropy,
    masked_log_softmax,
    masked_softmax,
)
from torchops.ops._standardizing import masked_standardize
from torchops.ops._sums import global_avg_pool, global_prod_pool, global_sum_pool
from torchops.ops._topk import masked_topk
from torchops.ops._variance import global_std_pool, global_var_pool
from torchops.ops._windows import batch_slice, batch_slice_update, batch_slice_update_

__all__ = [
    "batch_gathering",
    "batch_gathering_nd",
    "batch_scattering",
    "batch_scattering_",
    "batch_slice",
    "batch_slice_update",
    "batch_slice_update_",
    "copy_contiguous_slices",
    "copy_contiguous_slices_",
    "copy_element_to_larger_slice",
    "copy_element_to_larger_slice_",
    "copy_element_to_slice",
    "copy_element_to_slice_",
    "copy_slice_to_element",
    "forward_fill",
    "gathering",
    "gathering_log_softmax",
    "gathering_where",
    "global_avg_pool",
    "global_first_pool",
    "global_last_pool",
    "global_logsumexp_pool",
    "global_max_pool",
    "global_min_pool",
    "global_prod_pool",
    "global_quantile_pool",
    "global_std_pool",
    "global_sum_pool",
    "global_var_pool",
    "linear_gathering_log_softmax",
    "masked_cumprod",
    "masked_cumsum",
    "masked_entropy",
    "masked_flip",
    "masked_log_softmax",
    "masked_shift",
    "masked_softmax",
    "masked_sort",
    "masked_standardize",
    "masked_topk",
    "pack_padded",
    "pad_packed",
    "repad",
    "sequence_mask",
    "stack_padded",
    "unstack_padded",
]
