"""Jobs that plan, decode, simulate or sample. Those that draw random numbers seed them."""

import torch
from job import BATCH, Job, Model, job, mlp, with_slope


def _pendulum(state, action):
    speed = state[..., 1] + 0.1 * (action[..., 0] - state[..., 0].sin())
    return torch.stack([state[..., 0] + 0.1 * speed, speed], -1)


def _controller(planner):
    def command(self, state):
        torch.manual_seed(0)
        return self.planner.command(state)

    inputs = [(torch.randn(2),) for _ in range(3)]
    return Job(Model(command, planner=planner), inputs, [{}], takes_gradients=False)


@job("pytorch-mppi")
def path_integral_control():
    """Successive commands of model predictive path integral control"""
    from pytorch_mppi import MPPI

    limits = {"u_min": torch.tensor([-2.0]), "u_max": torch.tensor([2.0])}
    parts = _pendulum, lambda state, action: state.square().sum(-1), 2, torch.eye(1)
    return _controller(MPPI(*parts, num_samples=32, horizon=8, **limits))


@job("pytorch-icem")
def cross_entropy_planning():
    """Successive commands of the improved cross-entropy method"""
    from pytorch_icem import iCEM

    parts = _pendulum, lambda states, actions: states.square().sum((-1, -2)), 2, 1
    sizes = {"num_samples": 32, "num_elites": 4, "horizon": 6, "warmup_iters": 3, "online_iters": 2}
    return _controller(iCEM(*parts, sigma=torch.ones(1), **sizes))


@job("torch-struct")
def chain_decoding():
    """The marginals and the best path of a linear-chain CRF"""
    from torch_struct import LinearChainCRF

    def decode(self, potentials):
        chain = LinearChainCRF(potentials)
        return chain.marginals, chain.argmax

    inputs = [(torch.randn(n, length, 3, 3),) for n, length in ((2, 6), (3, 11))]
    return Job(Model(decode), inputs, [{0: "batch", 1: "length"}])


@job("fdtd")
def electromagnetic_field():
    """The field of a pulse after any number of steps, between absorbing layers"""
    import fdtd

    fdtd.set_backend("torch")

    def simulate(self, permittivity, steps):
        grid = fdtd.Grid((16, 12, 1), permittivity=permittivity)
        grid[0:3, :, :], grid[-3:, :, :] = fdtd.PML(), fdtd.PML()
        grid[8, 6, 0] = fdtd.PointSource(period=10)
        grid.run(int(steps), progress_bar=False)
        return grid.E

    inputs = [(1 + torch.rand(16, 12, 1).double(), torch.tensor(n)) for n in (4, 15)]
    return Job(Model(simulate), inputs, [{}, {}], takes_gradients=False)


@job("cheetah-accelerator")
def beam_tracking():
    """The gradient of a particle beam's size for the strengths of two magnets"""
    import cheetah

    beam = cheetah.ParticleBeam.from_parameters(num_particles=50)
    drift = cheetah.Drift(length=torch.tensor(0.4))

    def size(self, strengths):
        first, second = (cheetah.Quadrupole(torch.tensor(0.122), k1=k) for k in strengths)
        return cheetah.Segment([first, drift, second]).track(beam).sigma_x

    return Job(with_slope(size), [(8 * torch.randn(2),) for _ in range(2)], [{}])


@job("torchsparsegradutils")
def conjugate_gradients():
    """A sparse system's solution by conjugate gradients, and its gradient"""
    from torchsparsegradutils import sparse_generic_solve
    from torchsparsegradutils.utils import linear_cg

    ring = torch.eye(12).double().roll(1, 0)
    matrix = (3 * torch.eye(12) - ring - ring.T).to_sparse()

    def solution(self, b):
        return sparse_generic_solve(matrix, b, solve=linear_cg).square()

    inputs = [(torch.randn(12, n).double(),) for n in (2, 5)]
    return Job(with_slope(solution), inputs, [{1: "loads"}])


@job("pfhedge")
def hedging_loss():
    """The gradient of a learnt hedge's risk over simulated prices, for the first price"""
    from pfhedge.instruments import BrownianStock, EuropeanOption
    from pfhedge.nn import Hedger

    option = EuropeanOption(BrownianStock(cost=1e-4), maturity=6 / 250)
    hedger = Hedger(mlp(3, 8, 1), ["log_moneyness", "time_to_maturity", "prev_hedge"])

    def risk(self, price):
        torch.manual_seed(0)
        return hedger.compute_loss(option, n_paths=20, init_state=(price,))

    return Job(with_slope(risk), [(torch.tensor(x),) for x in (1.0, 1.03)], [{}])


@job("flow-matching")
def flow_likelihood():
    """A flow's exact likelihood, by the midpoint rule"""
    from flow_matching.solver import ODESolver

    net = mlp(3, 8, 2)
    solver = ODESolver(lambda x, t: net(torch.cat([x, t.expand(len(x), 1)], 1)))

    def likelihood(self, x):
        options = {"step_size": 0.25, "method": "midpoint", "exact_divergence": True}
        return solver.compute_likelihood(x, lambda z: -z.square().sum(1) / 2, **options)

    return Job(Model(likelihood, net=net), [(torch.randn(n, 2),) for n in (3, 7)], [BATCH])


@job("torchebm")
def langevin_sampling():
    """Langevin dynamics in a double well"""
    from torchebm.core import DoubleWellModel
    from torchebm.samplers import LangevinDynamics

    def sample(self, x):
        torch.manual_seed(0)
        return self.sampler.sample(x=x, n_steps=10)

    sampler = LangevinDynamics(DoubleWellModel(), step_size=0.01)
    return Job(Model(sample, sampler=sampler), [(torch.randn(6, 2),) for _ in range(2)], [{}])


@job("pygmtools")
def soft_assignment():
    """A soft matching by Sinkhorn's method, and its gradient"""
    import pygmtools

    def matching(self, scores):
        return pygmtools.sinkhorn(scores, tau=0.5, backend="pytorch").square()

    inputs = [(torch.rand(n, 4, 5),) for n in (2, 3)]
    return Job(with_slope(matching), inputs, [BATCH])
