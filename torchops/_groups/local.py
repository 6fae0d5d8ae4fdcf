"""The base class of groups whose positions all lie in the input on this rank.

A group is a set of positions that are reduced together. The subclasses say where those positions
are, and this class hands their reductions and scans to the tables of kernels.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torchops._core import tensors
from torchops._core.arguments import Scalar
from torchops._reduce import gradients, table
from torchops._reduce.groups import Groups
from torchops._reduce.job import Reduction, Terms
from torchops._sequences import order, scan


class Grouped(NamedTuple):
    """This holds groups, with the input and the weights lined up with their positions."""

    groups: Groups
    input: Tensor
    weights: Tensor | None


class Local(Groups):
    """These groups need no other rank, and their input is an ordinary tensor of positions."""

    def at_members(self, values: Tensor, full: bool = False) -> Tensor:
        """Return ``values``, which are laid out like the user's input, at the groups' positions.

        Only segments change anything: spans may overlap, so their members are read out end to end.
        A size of 1 in the grouped dim is left to broadcast, unless ``full`` is true.
        """
        return values

    def reduce(
        self,
        input: Tensor,
        reduction: Reduction,
        weights: Tensor | None = None,
        rounded: bool = False,
    ) -> Tensor:
        """Reduce each group of ``input`` with the kernel that the table chooses."""
        job = self.job(reduction, input, weights, rounded=rounded)
        # A tuned kernel is hidden from autograd, so it needs the hand-written backward pass.
        if job.needs_grad and table.is_tuned(job):
            return gradients.Sums.apply(job, self, input, weights, None)
        return table.REDUCE.run(job, job, self, input, weights, None)

    def sum_terms(
        self, input: Tensor, center: Tensor, terms: Terms, weights: Tensor | None = None
    ) -> Sequence[Tensor]:
        """Return each group's weighted sum of each of the ``terms`` of ``input - center``."""
        job = self.job("sum", input, weights, terms)
        if job.needs_grad and table.is_tuned(job):
            return gradients.Sums.apply(job, self, input, weights, center)
        return table.REDUCE.run(job, job, self, input, weights, center)

    def shift(self, values: Tensor, by: int, before: Tensor | Scalar) -> Tensor:
        """Give each position the value ``by`` kept places earlier, or else ``before``."""
        return order.shift(self, values, by, before)

    def running_sum(
        self, values: Tensor, discount: Tensor | float, reverse: bool, initial: Tensor | None
    ) -> Tensor:
        """Compute ``y[t] = values[t] + discount * y[t - 1]`` in each group, from ``initial``."""
        if initial is not None:
            values = values + scan.initial_terms(self, initial, discount, reverse)
        return scan.running_sum(self, values, discount, reverse)

    def running_product(self, factors: Tensor, reverse: bool) -> Tensor:
        """Compute ``y[t] = factors[t] * y[t - 1]`` in each group."""
        return scan.running_product(self, factors, reverse)

    def where(self, mask: Tensor, values: Tensor, other: Scalar) -> Tensor:
        """Return ``values`` where ``mask`` is true, and the number ``other`` elsewhere."""
        # Only the CPU has kernels to choose from, so the other routes skip making a job.
        if self.plan.route != "cpu":
            return tensors.where(mask, values, other)
        return table.FILL.run(self.job("sum", values), mask, values, other)
