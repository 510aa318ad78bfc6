"""Jobs that integrate, minimise or look for a fixed point."""

import torch
from job import BATCH, Job, Model, job, mlp, with_slope
from torch import nn


@job("POT")
def transport_cost():
    """The entropic transport cost of two point clouds, and its gradient"""
    import ot

    def cost(self, x, y):
        a, b = x.new_ones(len(x)) / len(x), y.new_ones(len(y)) / len(y)
        return ot.sinkhorn2(a, b, ot.dist(x, y), reg=0.1, numItermax=100, stopThr=1e-6)

    inputs = [(torch.rand(n, 2).double(), torch.rand(m, 2).double()) for n, m in ((8, 9), (14, 6))]
    return Job(with_slope(cost), inputs, [{0: "points"}, {0: "targets"}])


@job("pypose")
def pose_error():
    """The gradient of a point alignment's error for a rigid motion"""
    import pypose as pp

    def error(self, twist, points):
        return (pp.se3(twist).Exp().Act(points) - 1).square().sum(-1)

    return Job(
        with_slope(error), [(torch.randn(n, 6), torch.randn(n, 3)) for n in (4, 7)], [BATCH] * 2
    )


@job("torchode")
def parallel_ode():
    """A neural ODE's sensitivity, with adaptive steps for each sample"""
    import torchode as to

    net = mlp(2, 8, 2).double()
    term = to.ODETerm(lambda t, y: net(y))
    solver = to.AutoDiffAdjoint(
        to.Dopri5(term=term), to.IntegralController(atol=1e-6, rtol=1e-3, term=term)
    )

    def end(self, y):
        problem = to.InitialValueProblem(
            y0=y, t_start=y.new_zeros(len(y)), t_end=y.new_full((len(y),), 2.0)
        )
        return self.solver.solve(problem).ys[:, -1]

    return Job(
        with_slope(end, solver=solver, net=net),
        [(torch.randn(3, 2).double(),), (3 * torch.randn(5, 2).double(),)],
        [BATCH],
    )


@job("torchdeq")
def equilibrium():
    """The implicit gradient of a deep equilibrium model"""
    from torchdeq import get_deq

    deq = get_deq(
        ift=True,
        f_solver="fixed_point_iter",
        f_max_iter=20,
        f_tol=1e-6,
        b_solver="fixed_point_iter",
        b_max_iter=20,
        b_tol=1e-6,
    )

    def fixed_point(self, x):
        z, _ = self.deq(lambda z: torch.tanh(0.5 * self.layer(z) + x), torch.zeros_like(x))
        return z[-1]

    model = with_slope(fixed_point, deq=deq, layer=nn.Linear(4, 4)).train()
    return Job(model, [(torch.randn(3, 4),), (torch.randn(6, 4),)], [BATCH])


@job("torchcde")
def controlled_ode():
    """A neural CDE's sensitivity to its time series"""
    import torchcde

    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp(4, 8, 8)

        def forward(self, t, z):
            return self.net(z).tanh().view(z.size(0), 4, 2)

    def end(self, series):
        path = torchcde.CubicSpline(
            torchcde.hermite_cubic_coefficients_with_backward_differences(series)
        )
        start = self.first(path.evaluate(path.interval[0]))
        return torchcde.cdeint(
            X=path,
            z0=start,
            func=self.field,
            t=path.interval,
            adjoint=False,
            method="rk4",
            options={"step_size": 1.0},
        )[:, -1]

    return Job(
        with_slope(end, field=Field(), first=nn.Linear(2, 4)),
        [(torch.randn(3, 6, 2),), (torch.randn(5, 6, 2),)],
        [BATCH],
    )


@job("torchquad")
def integral_slope():
    """The gradient of a double integral for its bounds"""
    from torchquad import Simpson

    def integral(self, domain):
        return Simpson().integrate(
            lambda x: self.net(x)[:, 0], dim=2, N=81, integration_domain=domain
        )

    inputs = [(torch.tensor([[0.0, 1.0], [-1.0, 1.0]]),), (torch.tensor([[0.5, 3.0], [0.0, 2.0]]),)]
    return Job(with_slope(integral, net=mlp(2, 8, 1)), inputs, [{}])


@job("pytorch-minimize")
def bfgs_minimum():
    """A minimum found by BFGS with a line search

    Its line search is guarded, so the file fails for inputs that take other steps than the example.
    """
    from torchmin import minimize

    def solve(self, target):
        return minimize(
            lambda x: (x - target).square().sum() + x.cosh().sum(),
            torch.zeros_like(target),
            method="bfgs",
            max_iter=20,
        ).x

    return Job(Model(solve), [(torch.randn(4).double(),), (3 * torch.randn(4).double(),)], [{}])
