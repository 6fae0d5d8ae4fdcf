"""Groups that are the rows of a padded batch.

A row is all the positions along the grouped dims, for one index in each of the other dims. It keeps
the positions where the mask is true, or those before its length, and the rest are padding. A mask
may have holes, which are dropped positions between kept ones.
"""

import numpy as np
import torch
from torch import Tensor

from torchops._core import dtypes, masks, runtime, shapes, sorting, tensors
from torchops._core.arguments import Scalar
from torchops._groups.local import Local
from torchops._reduce.groups import GroupsPlan
from torchops._sequences import order

# On the CPU, a mask with at least this many elements is counted faster as bytes than as bools.
_MIN_BYTE_COUNT_NUMEL = 2**16


class Padded(Local):
    """Each group is a row of the input, without its padding.

    Lengths are turned into a mask only on demand, since they give counts and ends more cheaply.
    """

    def __init__(
        self, plan: GroupsPlan, mask: Tensor | None, lengths: Tensor | None = None
    ) -> None:
        """Take an aligned bool mask, or aligned lengths, or neither if nothing is padding."""
        self.plan = plan
        self._mask = mask
        self._lengths = lengths
        if lengths is not None:
            self.mask_shape = plan.mask_shape
        else:
            self.mask_shape = None if mask is None else mask.shape

    def mask(self) -> Tensor | None:
        """Return which positions are kept, or None if all are."""
        if self._mask is None and self._lengths is not None:
            shape = self.plan.shape
            (dim,) = self.plan.dims
            positions = tensors.arange_along(len(shape), dim, shape[dim], self.plan.device)
            self._mask = positions < self._lengths
        return self._mask

    # Only the caller's mask or lengths drop positions from a row, so the two masks are the same.
    user_mask = mask

    def with_mask(self, mask: Tensor | None, plan: GroupsPlan | None = None) -> "Padded":
        """Return the same rows with ``mask`` in place of their mask or lengths."""
        return Padded(plan or self.plan, mask)

    def to_input_index(self, position: Tensor) -> Tensor:
        """Return ``position`` unchanged, since a row counts its positions as the user does."""
        return position

    def broadcast(self, values: Tensor) -> Tensor:
        """Return ``values`` unchanged, since one value for each row broadcasts by itself."""
        return values

    def _expand_grouped_dims(self, values: Tensor) -> Tensor:
        """Expand ``values`` to the input's sizes in the grouped dims."""
        plan = self.plan
        shape = values.shape
        expanded = shapes.resized(shape, plan.dims, [plan.shape[dim] for dim in plan.dims])
        # Under a trace, comparing the sizes would tie the graph to the outcome.
        if plan.route != "traced" and list(shape) == expanded:
            return values
        return values.expand(*expanded)

    def expand_to_positions(self, values: Tensor) -> Tensor:
        """Expand ``values`` along the grouped dims, and along each dim that the mask has."""
        values = self._expand_grouped_dims(values)
        mask = self.mask()
        if mask is not None:
            values, _ = torch.broadcast_tensors(values, mask)
        return values

    def count(self) -> Tensor:
        """Return how many positions each row keeps, as int64."""
        plan = self.plan
        if self._lengths is not None:
            return self._lengths
        if self._mask is None:
            length = shapes.product([plan.shape[dim] for dim in plan.dims])
            return torch.full([1] * len(plan.shape), length, device=plan.device)
        if self._count is None:
            self._count = self._count_true(self._mask, torch.int64)
        return self._count

    def _count_true(self, mask: Tensor, dtype: torch.dtype) -> Tensor:
        """Count the true positions in each row of ``mask``, in ``dtype``."""
        mask = self._expand_grouped_dims(mask)
        dims = self.plan.dims
        # The CPU's sum converts all of its input first, which is slow for bools.
        if self.plan.route == "cpu" and _MIN_BYTE_COUNT_NUMEL <= mask.numel() < 2**31:
            return masks.as_bytes(mask).sum(dims, keepdim=True, dtype=torch.int32).to(dtype)
        return mask.sum(dims, keepdim=True, dtype=dtype)

    def divisor(self) -> Tensor:
        """Return each row's count, but at least 1, in the dtype of sums."""
        plan = self.plan
        mask = self._mask if self._lengths is None else None
        # Counting in the final dtype saves an eager call the launch of a conversion.
        if self._divisor is None and mask is not None and plan.route != "traced":
            self._divisor = self._count_true(mask, dtypes.real(plan.acc_dtype)).clamp_min(1)
        return super().divisor()

    def nonempty(self) -> Tensor | None:
        """Return which rows keep a position, or None if nothing is padding."""
        if self._lengths is not None:
            return self._lengths > 0
        if self._mask is None:
            return None
        dims = self.plan.dims
        if self.plan.route == "cpu" and self._mask.numel():  # The CPU's any is five times slower.
            return self._mask.amax(dims, keepdim=True)
        return tensors.to(tensors.exportable(self._mask).any(dims, keepdim=True), torch.bool)

    def first_or_last(self, last: bool) -> tuple[Tensor, Tensor | None]:
        """Return each row's first or last kept position, and which rows have one."""
        if self._lengths is not None or self._mask is None:
            count = self.count()
            position = (count - 1).clamp_min(0) if last else torch.zeros_like(count)
            return position, self.nonempty()

        dims = self.plan.dims
        mask = self._expand_grouped_dims(self._mask)
        # On bytes, the argmax that torch 2.16 compiles for AVX2 can point past the end.
        traced = runtime.is_traced()
        flat_mask = tensors.flatten_dims(mask.int() if traced else mask, dims)
        # max finds the first true position, so the last one is found in the flipped mask.
        nonempty, position = (flat_mask.flip(dims[0]) if last else flat_mask).max(dims[0], True)
        if last:
            position = flat_mask.shape[dims[0]] - 1 - position
        if traced:
            nonempty = nonempty.bool()
        return tensors.unsqueeze_dims(position, dims), tensors.unsqueeze_dims(nonempty, dims)

    def pick(self, input: Tensor, position: Tensor) -> Tensor:
        """Read ``input`` at one position of each row, counted row-major over the grouped dims."""
        dims = self.plan.dims
        source = tensors.move_together(input, dims)
        coordinates = [position]
        if len(dims) > 1:
            position = position.squeeze(dims[1:])
            adjacent_dims = range(dims[0], dims[0] + len(dims))
            if tensors.may_flatten(source, adjacent_dims):
                source = source.flatten(adjacent_dims[0], adjacent_dims[-1])
                coordinates = [position]
            else:
                coordinates = tensors.unravel_index(position, [input.shape[dim] for dim in dims])

        # In half precision, the backward of the CPU's gather copies the whole gradient to float32.
        if (
            input.dtype in dtypes.HALVES
            and self.plan.route == "cpu"
            and runtime.records_grad(input)
        ):
            picked = tensors.take_by_indexing(source, coordinates, dims[0])
        else:
            picked = tensors.take(source, coordinates, dims[0])
        return tensors.unsqueeze_dims(picked, dims)

    def segment_tensors(self) -> tuple[None, None]:
        """Return None for the segment ids and the segment lengths, since there are no segments."""
        return None, None

    def _mask_if_holes(self) -> Tensor | None:
        """Return the expanded mask, or None if each row's kept positions are surely adjacent."""
        if self._lengths is not None or self._mask is None:
            return None
        mask = self._expand_grouped_dims(self._mask)
        if self.plan.route == "cpu" and not _has_holes(mask, self.plan.dims[0]):
            return None
        return mask

    def grouped_order(self) -> Tensor | None:
        """Return each row's positions with the kept ones first, or None if it has no holes."""
        mask = self._mask_if_holes()
        return None if mask is None else order.kept_first(mask, self.plan.dims[0])

    def argsort(self, values: Tensor, descending: bool) -> Tensor:
        """Return each row's kept positions in the stable order of ``values``, then its padding."""
        dims = self.plan.dims
        dim = dims[0]
        mask = self.mask()
        # If all kept values are finite, infinite padding sorts last, which saves the second step.
        readable = self.plan.route == "cpu" and values.is_floating_point()
        if mask is not None and readable and self.reduce(values, "sum").isfinite().all():
            values = self.fill(values, -torch.inf if descending else torch.inf)
            mask = None
        ranking = sorting.stable_argsort(tensors.flatten_dims(values, dims), dim, descending)
        if mask is not None:  # Move the padding to the end, and keep the order of the rest.
            kept = tensors.flatten_dims(self._expand_grouped_dims(mask), dims).expand_as(ranking)
            ranking = ranking.gather(dim, order.kept_first(kept.gather(dim, ranking), dim))
        return tensors.unsqueeze_dims(ranking, dims)

    def shift(self, values: Tensor, by: int, before: Tensor | Scalar) -> Tensor:
        """Give each position the value ``by`` kept places earlier, or else ``before``."""
        # A shift by one only needs the previous kept position. Off the CPU, finding that takes
        # fewer launches than ordering all the positions.
        mask = self._mask_if_holes() if abs(by) == 1 and self.plan.route != "cpu" else None
        if mask is None:
            return super().shift(values, by, before)
        dim = self.plan.dims[0]
        sources, has_source = order.last_kept(mask, dim, reverse=by < 0, step=1)
        moved = tensors.take(values, (sources,), dim)
        return order.selected(self, has_source.logical_and(mask), moved, before)

    def forward_fill(self, values: Tensor, reverse: bool, before: Tensor | Scalar) -> Tensor:
        """Give every position the last kept value so far in its row, or else ``before``."""
        (dim,) = self.plan.dims
        mask = self.mask()
        assert mask is not None
        sources, has_source = order.last_kept(self._expand_grouped_dims(mask), dim, reverse, step=0)
        return order.selected(self, has_source > 0, order.read_often(values, sources, dim), before)


def _has_holes(mask: Tensor, dim: int) -> bool:
    """Return whether some row of a CPU mask keeps more than one run of adjacent positions."""
    kept = masks.as_bytes(mask).numpy().view(bool).swapaxes(0, dim)
    run_starts = np.count_nonzero(kept[1:] > kept[:-1]) + np.count_nonzero(kept[0])
    nonempty_rows = np.count_nonzero(kept.any(0))
    return bool(run_starts > nonempty_rows)
