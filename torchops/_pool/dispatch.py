"""Groups whose reductions come from the kernel tables."""

from torch import Tensor

from torchops._pool import gradients
from torchops._pool.groups import Groups, Terms, exponentials, powers
from torchops._pool.kernels import Reductions


class Dispatching(Groups):
    """Autograd differentiates the portable kernels, and ``gradients.py`` the eager ones."""

    tables: Reductions

    def sum(self, mean: bool = False) -> Tensor:
        kernel = self.tables.sum.choose(self.plan).run
        eager = kernel is not self.tables.sum.portable.run and self.plan.route != "traced"
        if eager and self.records_grad():
            return gradients.Sum.apply(self.input, self.weights, self, mean)
        return kernel(self, mean)

    def centered_sums(self, center: Tensor, terms: Terms) -> list[Tensor]:
        table = self.tables.exp_sum if terms is exponentials else self.tables.moments
        return table.choose(self.plan).run(self, center, terms)

    def squares(self, center: Tensor, mass: Tensor, terms: Terms = powers) -> tuple[Tensor, Tensor]:
        table = self.tables.moments
        if self.records_grad() and table.choose(self.plan).run is not table.portable.run:
            return gradients.Squares.apply(self.input, self.weights, self, center, mass, terms)
        return super().squares(center, mass, terms)

    def exp_sum(self, center: Tensor) -> Tensor:
        table = self.tables.exp_sum
        if self.records_grad() and table.choose(self.plan).run is not table.portable.run:
            return gradients.ExpSum.apply(self.input, self, center)
        return super().exp_sum(center)

    def extreme(self, largest: bool) -> Tensor:
        return self.tables.extreme.choose(self.plan).run(self, largest)

    def arg_extreme(self, largest: bool) -> Tensor:
        return self.tables.arg_extreme.choose(self.plan).run(self, largest)
