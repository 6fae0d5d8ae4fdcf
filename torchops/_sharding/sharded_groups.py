"""Groups whose positions lie on several ranks.

Each rank reduces its own positions, and the ranks then combine those partial results: sums are
added up, and extremes and products are gathered and reduced once more. An op that runs along each
group, such as a running sum, gathers the last value of each rank's part and continues from those of
the earlier ranks. Either way, only tensors with a few values for each group are exchanged.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchops._core import bounds, dtypes, shapes, tensors
from torchops._core.arguments import Scalar
from torchops._core.shapes import Shape
from torchops._mesh.ranks import Ranks
from torchops._reduce import scatter
from torchops._reduce.groups import Groups, GroupsPlan
from torchops._reduce.job import Reduction, Terms
from torchops._sequences import scaled, scan
from torchops._sequences.scaled import Scaled


class GroupShard(NamedTuple):
    """Where this rank's part of each grouped dim lies, and which ranks hold the other parts."""

    ranks: Ranks
    starts: Shape
    local_sizes: Shape  # A rank with a size of 0 takes part with one position of padding.
    whole_sizes: Shape
    has_ordered_segments: bool = False  # Whether there are segments, and their ids never fall.


class ShardedGroups(Groups):
    """Groups that combine the results of this rank's positions with those of the other ranks."""

    def __init__(self, local: Groups, shard: GroupShard) -> None:
        self.plan, self.mask_shape = local.plan, local.mask_shape
        self._local, self._shard, self._ranks = local, shard, shard.ranks

    def local(self) -> Groups:
        return self._local

    def sum_over_ranks(self, *parts: Tensor) -> Sequence[Tensor]:
        return self._ranks.all_reduce_sum(torch.stack(list(parts))).unbind()

    def user_mask(self) -> Tensor | None:
        return self._local.user_mask()

    def mask(self) -> Tensor | None:
        return self._local.mask()

    def with_mask(self, mask: Tensor | None, plan: GroupsPlan | None = None) -> "ShardedGroups":
        return ShardedGroups(self._local.with_mask(mask, plan), self._shard)

    def restricted_to(self, valid: Tensor) -> "ShardedGroups":
        return ShardedGroups(self._local.restricted_to(valid), self._shard)

    def total_weight(self, weights: Tensor) -> Tensor:
        return self._ranks.all_reduce_sum(self._local.total_weight(weights))

    def expand_to_positions(self, values: Tensor) -> Tensor:
        return self._local.expand_to_positions(values)

    def where(self, mask: Tensor, values: Tensor, other: Scalar) -> Tensor:
        return self._local.where(mask, values, other)

    def to_input_index(self, position: Tensor) -> Tensor:
        return position

    def broadcast(self, values: Tensor) -> Tensor:
        return self._local.broadcast(self._ranks.all_reduce_grad(values))

    def count(self) -> Tensor:
        if self._count is None:
            self._count = self._ranks.all_reduce_sum(self._local.count())
        return self._count

    def reduce(
        self,
        input: Tensor,
        reduction: Reduction,
        weights: Tensor | None = None,
        rounded: bool = False,
    ) -> Tensor:
        if reduction in ("sum", "mean"):
            total = self._ranks.all_reduce_sum(self._local.reduce(input, "sum", weights))
            return total / self.divisor() if reduction == "mean" else total
        if reduction == "prod":
            return self._product(input)
        return self._extreme(input, reduction)

    def _extreme(self, input: Tensor, reduction: Reduction) -> Tensor:
        """Return each group's maximum or minimum, or the first position that holds it."""
        part, nonempty = self._local.reduce(input, reduction), self._local.count() > 0
        returns_position = reduction in ("argmax", "argmin")
        values = self._local.pick(input, part) if returns_position else part
        neutral = dtypes.identity(reduction, values.dtype)
        of_ranks = self._ranks.all_gather(tensors.where(nonempty, values, neutral))
        extreme = of_ranks.amax(0) if reduction.endswith("max") else of_ranks.amin(0)
        if not returns_position:
            return extreme
        holds_extreme = (values == extreme) | (values != values)  # A NaN beats every number.
        return self._first_or_last_position(part, nonempty & holds_extreme, last=False)

    def _product(self, input: Tensor) -> Tensor:
        """Multiply the ranks' parts. They travel scaled, since a part alone may leave the dtype."""
        local, plan = self._local, self.plan
        part = local.reduce(input, "prod")
        if not dtypes.is_fractional(part.dtype) or 0 in plan.reduced_shape:
            return self._ranks.all_gather(part).prod(0)
        if bounds.is_known_finite_nonzero(part) or len(plan.dims) > 1 or local.index is not None:
            mantissa, exponent = [tensor[0] for tensor in scaled.split(part[None], 0)]
        else:
            nonempty, last = local.count() > 0, local.first_or_last(last=True)[0]
            running = scan.scaled_running_product(local, tensors.to(input, part.dtype), False)
            mantissa = torch.where(nonempty, local.pick(running.mantissas, last), 1)
            exponent = nonempty * local.pick(running.exponents, last)
        mantissa = self._ranks.all_gather(mantissa).prod(0)
        total = Scaled(mantissa, self._ranks.all_reduce_sum(exponent))
        return tensors.to(scaled.to_plain(total), part.dtype)

    def sum_terms(
        self, input: Tensor, center: Tensor, terms: Terms, weights: Tensor | None = None
    ) -> Sequence[Tensor]:
        return self.sum_over_ranks(*self._local.sum_terms(input, center, terms, weights))

    def _first_or_last_position(self, local_position: Tensor, counts: Tensor, last: bool) -> Tensor:
        """Return the first or last of the ranks' positions, numbered as in the whole input.

        Each rank offers its ``local_position`` for the groups where ``counts`` is true. A position
        is a flat index into the grouped dims.
        """
        shard, position = self._shard, torch.zeros_like(local_position)
        places = tensors.unravel_index(local_position, [max(size, 1) for size in shard.local_sizes])
        for place, start, size in zip(places, shard.starts, shard.whole_sizes, strict=True):
            position = position * size + place + start
        neutral = 0 if last else shapes.product(shard.whole_sizes) - 1
        of_ranks = self._ranks.all_gather(torch.where(counts, position, neutral))
        return of_ranks.amax(0) if last else of_ranks.amin(0)

    def first_or_last(self, last: bool) -> tuple[Tensor, Tensor | None]:
        position, nonempty = self._local.first_or_last(last)[0], self._local.count() > 0
        return self._first_or_last_position(position, nonempty, last), self.nonempty()

    def pick(self, input: Tensor, position: Tensor) -> Tensor:
        """Read each group's value at a position in the whole input, on the rank that holds it."""
        shard, local_position = self._shard, torch.zeros_like(position)
        is_owner = torch.ones_like(position, dtype=torch.bool)
        places = tensors.unravel_index(position, shard.whole_sizes)
        for place, start, size in zip(places, shard.starts, shard.local_sizes, strict=True):
            is_owner = is_owner & (place >= start) & (place < start + size)
            local_position = local_position * size + place - start
        part = self._local.pick(input, local_position * is_owner)
        return self._ranks.select_from_owner(is_owner, part)

    def _earlier_ranks(self, reverse: bool, *running: Tensor) -> Iterator[Sequence[Tensor]]:
        """Yield what each rank hands on to this one, in the order of the positions.

        The first tensor says which groups that rank has positions of, and is all false unless it
        comes before this rank. The others hold each of ``running`` at the last such position.
        Every rank goes through all ranks, so that all backward passes have the same collectives.
        """
        local, ranks, (dim,) = self._local, self._ranks, self.plan.dims
        this_rank, rank_count = ranks.rank_and_count()
        position, at_edge = local.first_or_last(last=not reverse)[0], None
        parts = [
            local.count() > 0,
            *[local.pick(local.expand_to_positions(t), position) for t in running],
        ]
        # Of ordered segments, only the one at a rank's edge goes on to the next rank.
        if self._shard.has_ordered_segments:
            slots, segments = local.with_mask(None).slots(), self.plan.reduced_shape[dim]
            edge = slots.narrow(dim, 0 if reverse else slots.shape[dim] - 1, 1)
            parts = [scatter.gather(part, edge.clamp_max(segments - 1), dim) for part in parts]
            at_edge = ranks.all_gather(edge) == tensors.arange_along(
                edge.ndim, dim, segments, edge.device
            )
        nonempty, *tails = [ranks.all_reduce_grad(ranks.all_gather(part)) for part in parts]
        nonempty = nonempty if at_edge is None else nonempty & at_edge
        for rank in range(rank_count)[:: -1 if reverse else 1]:
            is_earlier = rank > this_rank if reverse else rank < this_rank
            yield nonempty[rank] & is_earlier, *[tail[rank] for tail in tails]

    def _value_from_earlier_ranks(
        self, values: Tensor, reverse: bool, before: Tensor | Scalar
    ) -> Tensor:
        """Return each group's last kept value on the ranks before this one, or else ``before``."""
        if not isinstance(before, Tensor):
            before = values.new_full([1] * values.ndim, before)
        if 0 in self.plan.reduced_shape:
            return before
        for hands_on, tail in self._earlier_ranks(reverse, values):
            before = tensors.where(hands_on, tail, before)
        return before

    def shift(self, values: Tensor, by: int, before: Tensor | Scalar) -> Tensor:
        """Shift by one place at a time, so that one value of each group crosses between ranks."""
        step = (by > 0) - (by < 0)
        for _ in range(min(abs(by), self._shard.whole_sizes[0]) or 1):
            values = self._local.shift(
                values, step, self._value_from_earlier_ranks(values, by < 0, before)
            )
        return values if isinstance(before, Tensor) else self.fill(values, before)

    def forward_fill(self, values: Tensor, reverse: bool, before: Tensor | Scalar) -> Tensor:
        result = self._local.forward_fill(
            values, reverse, self._value_from_earlier_ranks(values, reverse, before)
        )
        return result if isinstance(before, Tensor) else self.with_mask(None).fill(result, before)

    def running_sum(
        self, values: Tensor, discount: Tensor | float, reverse: bool, initial: Tensor | None
    ) -> Tensor:
        """Scan twice: once to find what each rank hands on, and once from what comes in.

        A rank's whole part acts as one step of the recurrence. Its value is the part's own sum,
        and its discount is the product of the part's discounts.
        """
        local = self._local
        if 0 in self.plan.reduced_shape:
            return local.running_sum(values, discount, reverse, initial)
        carry = values.new_zeros([1] * values.ndim) if initial is None else initial
        has_carry = torch.full_like(carry, initial is not None, dtype=torch.bool)
        running = [local.running_sum(values, discount, reverse, None)]
        if isinstance(discount, Tensor) or discount != 1:
            running += scan.discount_products(local, values, discount, reverse)
        for hands_on, total, *product in self._earlier_ranks(reverse, *running):
            if product:
                mantissa = torch.where(hands_on, torch.where(has_carry, product[0], 0), 1)
                carry = torch.where(carry.isfinite() | (mantissa != 0), carry, 0)
                carry = scaled.multiply(carry, Scaled(mantissa, hands_on * product[1]))
            carry, has_carry = torch.where(hands_on, total, 0) + carry, has_carry | hands_on
        entering = scan.initial_terms(local, tensors.to(carry, values.dtype), discount, reverse)
        values = values + torch.where(local.broadcast(has_carry), entering, 0)
        return local.running_sum(values, discount, reverse, None)

    def running_product(self, factors: Tensor, reverse: bool) -> Tensor:
        """Multiply this rank's running product by the products of the earlier ranks' parts.

        A part's product may leave the dtype where no result does, so it travels scaled.
        """
        local = self._local
        if 0 in self.plan.reduced_shape:
            return local.running_product(factors, reverse)
        if not dtypes.is_fractional(factors.dtype):
            products = local.running_product(factors, reverse)
            carry = products.new_ones([1] * products.ndim)
            for hands_on, total in self._earlier_ranks(reverse, products):
                carry = carry * torch.where(hands_on, total, 1)
            return products * local.broadcast(carry)
        mantissas, exponents = scan.scaled_running_product(local, factors, reverse)
        carry = mantissas.new_ones([1] * factors.ndim)
        carry_exponent = exponents.new_zeros(carry.shape)
        for hands_on, mantissa, exponent in self._earlier_ranks(reverse, mantissas, exponents):
            carry = carry * torch.where(hands_on, mantissa, 1)
            carry_exponent = carry_exponent + hands_on * exponent
        # Filling keeps padding, whose gradient is 0, from meeting an infinite or NaN factor.
        mantissas = local.fill(mantissas) * local.fill(
            local.expand_to_positions(local.broadcast(carry))
        )
        exponents = exponents + local.broadcast(carry_exponent)
        return tensors.to(scaled.to_plain(Scaled(mantissas, exponents)), factors.dtype)
