"""Jobs that integrate, minimise or look for a fixed point."""

import torch
from job import BATCH, Job, Model, atoms, job, mlp, with_slope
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


@job("torchdyn")
def runge_kutta_sensitivity():
    """A neural ODE's sensitivity, through adaptive steps of Tsitouras' method

    Its step changes rank and dtype with the path, so the file needs the example's steps.
    """
    from torchdyn.core import NeuralODE

    def final(self, x):
        return self.ode(x, torch.linspace(0, 1, 2, dtype=x.dtype))[1][-1]

    ode = NeuralODE(mlp(2, 8, 2), solver="tsit5", sensitivity="autograd").double()
    inputs = [(scale * torch.randn(n, 2).double(),) for n, scale in ((4, 1), (7, 3))]
    return Job(with_slope(final, ode=ode), inputs, [BATCH])


@job("tad-multicharge")
def equilibrated_charges():
    """The energy of equilibrated charges, and its gradient for the positions"""
    from tad_multicharge import eeq

    def energy(self, positions, numbers):
        return eeq.get_energy(numbers, positions, positions.new_zeros(()))

    inputs = [(2 * atoms(n, torch.float64), torch.randint(1, 9, (n,))) for n in (5, 8)]
    return Job(with_slope(energy), inputs, [{0: "atoms"}] * 2)


@job("cola-ml")
def structured_solve():
    """A symmetric system, solved by conjugate gradients

    It needs one call before the export, since its first call advances an iterator.
    """
    import cola

    def solve(self, root, right):
        matrix = cola.ops.Dense(root @ root.T + torch.eye(9))
        return cola.linalg.solve(cola.PSD(matrix), right, cola.linalg.CG(tol=1e-9))

    inputs = [(scale * torch.randn(9, 9).double(), torch.randn(9).double()) for scale in (1, 0.1)]
    solve(None, *inputs[0])
    return Job(Model(solve), inputs, [{}, {}], takes_gradients=False)


@job("torch-kf")
def kalman_smoothing():
    """A Kalman filter and a Rauch-Tung-Striebel smoother, and the gradient for the measurements"""
    from torch_kf import GaussianState, KalmanFilter

    motion = torch.eye(4) + torch.eye(4).roll(2, 1).triu()
    model = KalmanFilter(motion, torch.eye(2, 4), 2 * torch.eye(4), 9 * torch.eye(2))

    def smooth(self, measured):
        count = measured.shape[1]
        start = GaussianState(torch.zeros(count, 4, 1), 100 * torch.eye(4).expand(count, 4, 4))
        states = model.filter(start, measured, update_first=True, return_all=True)
        return model.rts_smooth(states).mean.square()

    inputs = [(torch.randn(steps, n, 2, 1),) for steps, n in ((6, 3), (11, 2))]
    return Job(with_slope(smooth), inputs, [{0: "time", 1: "tracks"}])


@job("FDEint")
def fractional_equation():
    """A fractional differential equation's sensitivity to its start, by predictor and corrector"""
    from FDEint import FDEint

    def final(self, start):
        times = torch.linspace(0, 2, 21)
        return FDEint(lambda t, y: self.net(y), times, start, torch.tensor(0.7))[:, -1]

    inputs = [(torch.randn(n, 2),) for n in (3, 5)]
    return Job(with_slope(final, net=mlp(2, 8, 2)), inputs, [BATCH])


@job("torch-tps")
def thin_plate_spline():
    """A thin-plate spline's fit and values, and their gradient for the fitted values"""
    from torch_tps import ThinPlateSpline

    def interpolate(self, values, points, queries):
        spline = ThinPlateSpline(alpha=0.5)
        spline.fit(points, values)
        return spline.transform(queries).square()

    sizes = (9, 4), (14, 6)
    inputs = [(torch.randn(n, 2), torch.randn(n, 3), torch.randn(m, 3)) for n, m in sizes]
    return Job(with_slope(interpolate), inputs, [{0: "points"}, {0: "points"}, {0: "queries"}])


@job("mdot-tnt")
def truncated_newton_transport():
    """The cost of optimal transport, by mirror descent with truncated Newton steps

    Its loops nest too deeply, so the file fails for inputs that take other steps.
    """
    from mdot_tnt import solve_OT

    def cost(self, rows, columns, costs):
        return solve_OT(rows.softmax(0), columns.softmax(0), costs, gamma_f=64)

    inputs = [tuple(torch.rand(s).double() for s in (n, n, (n, n))) for n in (6, 9)]
    dynamic = [{0: "points"}, {0: "points"}, {0: "points", 1: "points"}]
    return Job(Model(cost), inputs, dynamic, takes_gradients=False)


@job("tntorch")
def tensor_train():
    """A tensor's best approximation by a tensor train of rank 2"""
    import tntorch

    model = Model(lambda self, x: tntorch.Tensor(x, ranks_tt=2).torch())
    inputs = [(torch.randn(4, 5, 4).double(),) for _ in range(2)]
    return Job(model, inputs, [{}], takes_gradients=False)


@job("torchdde")
def delay_equation():
    """A delayed logistic equation's sensitivity to its history"""
    from torchdde import RK2, integrate

    def final(self, start):
        times, delays = torch.linspace(0, 3, 13), torch.tensor([1.0])
        problem = (lambda t, y, args, history: y * (1 - history[0])), RK2(), times[0], times[-1]
        options = {"dt0": times[1], "delays": delays, "discretize_then_optimize": True}
        return integrate(*problem, times, lambda t: start, None, **options)[:, -1]

    return Job(with_slope(final), [(0.5 + torch.rand(n, 1),) for n in (4, 6)], [BATCH])


@job("torchsolve")
def gauss_newton_fit():
    """An exponential decay, fitted by the Gauss-Newton method"""
    from torchsolve import gauss_newton

    times = torch.linspace(0, 2, 8).double()

    def fit(self, data):
        start = torch.ones(2).double()
        return gauss_newton(
            lambda p: p[0] * (-p[1] * times).exp(), data, start, iterations=4
        ).solution

    inputs = [(a * (-b * times).exp(),) for a, b in ((2, 0.7), (0.5, 1.8))]
    return Job(Model(fit), inputs, [{}], takes_gradients=False)


@job("torchdae")
def algebraic_equation():
    """A differential-algebraic equation, by backward differences with Newton's method"""
    from torchdae import solve_bdf2

    def residual(t, y, rates):
        forcing = torch.as_tensor(t, dtype=y.dtype).sin()
        return torch.stack([rates[..., 0] + y[..., 0] - y[..., 1], y.sum(-1) - forcing], -1)

    model = Model(lambda self, y: solve_bdf2(residual, t_span=(0.0, 0.4), y0=y, h=0.1).ys[-1])
    inputs = [(torch.tensor([[a, -a]]).double(),) for a in (0.5, 2.0)]
    return Job(model, inputs, [{}], takes_gradients=False)


@job("torch-pca")
def principal_components():
    """Data, rebuilt from its two principal components"""
    from torch_pca import PCA

    def rebuilt(self, x):
        analysis = PCA(n_components=2, svd_solver="full")
        return analysis.inverse_transform(analysis.fit_transform(x))

    inputs = [(torch.randn(n, 4).double(),) for n in (9, 15)]
    return Job(Model(rebuilt), inputs, [{0: "rows"}], takes_gradients=False)


@job("pyharmx")
def polyharmonic_spline():
    """A polyharmonic spline's values and slopes"""
    from pyharmx import PolyHarmInterpolator

    def interpolate(self, queries, points, values):
        return PolyHarmInterpolator(points, values, dtype=torch.float64)(queries)

    sizes = [[(1, m, 2), (1, n, 2), (1, n, 1)] for n, m in ((9, 4), (14, 6))]
    inputs = [tuple(torch.rand(each).double() for each in shapes) for shapes in sizes]
    return Job(with_slope(interpolate), inputs, [{1: "queries"}, {1: "points"}, {1: "points"}])


@job("torch-sla")
def sparse_conjugate_gradients():
    """A sparse system, solved by preconditioned conjugate gradients"""
    from torch_sla import SparseTensor

    ones = torch.ones(7).double()
    matrix = SparseTensor.from_dense(4 * torch.eye(8) - ones.diag(1) - ones.diag(-1))
    model = Model(lambda self, load: matrix.solve(load, backend="pytorch", method="cg"))
    return Job(model, [(torch.randn(8).double(),) for _ in range(2)], [{}], takes_gradients=False)
