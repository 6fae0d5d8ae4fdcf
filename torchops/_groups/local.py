"""Groups whose positions all lie in the input at hand, so that a table of kernels reduces them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torchops._core import tensors
from torchops._core.arguments import Scalar
from torchops._reduce import gradients, table
from torchops._reduce.groups import Groups
from torchops._reduce.job import How, Terms
from torchops._sequences import order, scan


class Grouped(NamedTuple):
    """Groups, and the tensors that are lined up with them."""

    groups: Groups
    input: Tensor
    weights: Tensor | None


class Local(Groups):
    def at_members(self, values: Tensor, full: bool = False) -> Tensor:
        """A tensor laid out like the user's input, at the positions that these groups count.

        Unless it is ``full``, a size of 1 broadcasts.
        """
        return values

    def reduce(
        self, input: Tensor, how: How, weights: Tensor | None = None, rounded: bool = False
    ) -> Tensor:
        job = self.job(how, input, weights, None, rounded)
        if job.grad and table.is_tuned(job):
            return gradients.Sums.apply(job, self, input, weights, None)
        return table.REDUCE.run(job, job, self, input, weights, None)

    def sum_terms(
        self, input: Tensor, center: Tensor, terms: Terms, weights: Tensor | None = None
    ) -> Sequence[Tensor]:
        job = self.job("sum", input, weights, terms)
        if job.grad and table.is_tuned(job):
            return gradients.Sums.apply(job, self, input, weights, center)
        return table.REDUCE.run(job, job, self, input, weights, center)

    def shift(self, values: Tensor, by: int, before: Tensor | Scalar) -> Tensor:
        return order.shift(self, values, by, before)

    def running_sum(
        self, values: Tensor, discount: Tensor | float, reverse: bool, initial: Tensor | None
    ) -> Tensor:
        if initial is not None:
            values = values + scan.initial_terms(self, initial, discount, reverse)
        return scan.running_sum(self, values, discount, reverse)

    def running_product(self, factors: Tensor, reverse: bool) -> Tensor:
        return scan.running_product(self, factors, reverse)

    def where(self, mask: Tensor, values: Tensor, other: Scalar) -> Tensor:
        if self.plan.route != "cpu":  # which alone has a choice, so the others need no job
            return tensors.where(mask, values, other)
        return table.FILL.run(self.job("sum", values), mask, values, other)
