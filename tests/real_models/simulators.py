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
    """Successive commands of the improved cross-entropy method

    Its coloured noise needs complex NumPy arrays.
    """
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
    """A sparse system's solution by conjugate gradients, and its gradient

    Its custom Function uses a sparse tensor in its backward.
    """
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


@job("norse")
def recurrent_spikes():
    """The surrogate gradient of a recurrent spiking layer"""
    from norse.torch import LIFRecurrent

    model = with_slope(lambda self, x: self.net(x)[0], net=LIFRecurrent(3, 4))
    inputs = [(9 * torch.rand(length, n, 3),) for length, n in ((6, 2), (13, 3))]
    return Job(model, inputs, [{0: "time", 1: "batch"}])


@job("spikingjelly")
def spiking_steps():
    """The surrogate gradient of a spiking network in its multi-step mode

    Its own operator needs a [decomposition](custom-operators.md#a-decomposition).
    """
    from spikingjelly.activation_based import functional, layer, neuron

    net = torch.nn.Sequential(layer.Linear(3, 4), neuron.LIFNode(tau=2.0))
    functional.set_step_mode(net, "m")

    def rate(self, x):
        spikes = self.net(x)
        functional.reset_net(self.net)
        return spikes.mean(0)

    inputs = [(5 * torch.randn(length, n, 3),) for length, n in ((6, 2), (13, 3))]
    return Job(with_slope(rate, net=net).train(), inputs, [{0: "time", 1: "batch"}])


@job("azula")
def diffusion_sampling():
    """Eight steps of DDIM with a Karras denoiser"""
    from azula.denoise import KarrasDenoiser
    from azula.noise import VPSchedule
    from azula.sample import DDIMSampler

    backbone = Model(lambda self, x, t: self.net(x) * t.cos(), net=mlp(3, 8, 3))
    sampler = DDIMSampler(KarrasDenoiser(backbone, VPSchedule()).eval(), steps=8)
    model = Model(lambda self, x: sampler(x), backbone=backbone)
    return Job(model, [(torch.randn(n, 3),) for n in (2, 5)], [BATCH], takes_gradients=False)


@job("denoising-diffusion-pytorch")
def sequence_sampling():
    """A sample of a one-dimensional diffusion model, from a seed"""
    from denoising_diffusion_pytorch import GaussianDiffusion1D, Unet1D

    net = Unet1D(dim=8, dim_mults=(1,), channels=2)
    diffusion = GaussianDiffusion1D(net, seq_length=8, timesteps=20, sampling_timesteps=3)

    def sample(self, scale):
        torch.manual_seed(0)
        return scale * self.diffusion.sample(batch_size=2)

    model = Model(sample, diffusion=diffusion)
    return Job(model, [(torch.rand(()),) for _ in range(2)], [{}], takes_gradients=False)


@job("torchnmf")
def matrix_factorisation():
    """Successive fits of a non-negative factorisation, each until it converges"""
    from torchnmf.nmf import NMF

    def fit(self, target):
        self.net.fit(target, max_iter=30)
        return self.net().detach()

    return Job(Model(fit, net=NMF((6, 5), rank=2)), [(torch.rand(6, 5),) for _ in range(2)], [{}])


@job("pomegranate")
def hidden_states():
    """The posterior and the Viterbi path of a hidden Markov model"""
    from pomegranate.distributions import Normal
    from pomegranate.hmm import DenseHMM

    states = [Normal([mean], [1.0], covariance_type="diag") for mean in (-1.0, 1.0)]
    net = DenseHMM(states, [[0.8, 0.1], [0.2, 0.7]], [0.5, 0.5], [0.1, 0.1])
    model = Model(lambda self, x: (self.net.predict_proba(x), self.net.viterbi(x)), net=net)
    inputs = [(torch.randn(n, length, 1),) for n, length in ((2, 5), (3, 12))]
    return Job(model, inputs, [{0: "batch", 1: "length"}], takes_gradients=False)


@job("torchfsm")
def spectral_burgers():
    """Burgers' equation by a Fourier method, and the gradient for its first values"""
    from torchfsm.mesh import MeshGrid
    from torchfsm.pde import Burgers

    burgers, mesh = Burgers(0.05), MeshGrid([(0, 1, 16)])
    model = with_slope(lambda self, u: burgers.integrate(u, mesh=mesh, dt=0.01, step=5).square())
    return Job(model, [(torch.rand(n, 1, 16),) for n in (2, 3)], [BATCH])


@job("torch-kmeans")
def batched_clusters():
    """Lloyd's iteration on a batch of point sets, from given centres"""
    from torch_kmeans import KMeans

    def centres(self, x):
        return self.net(x, centers=x[:, None, :3]).centers

    net = KMeans(n_clusters=3, num_init=1, verbose=False)
    inputs = [(torch.randn(2, n, 2),) for n in (12, 30)]
    return Job(Model(centres, net=net), inputs, [{1: "points"}], takes_gradients=False)


@job("fast-pytorch-kmeans")
def cluster_labels():
    """The labels of k-means, from given centres"""
    from fast_pytorch_kmeans import KMeans

    model = Model(lambda self, x: KMeans(n_clusters=3).fit_predict(x, centroids=x[:3].clone()))
    inputs = [(torch.randn(n, 2),) for n in (12, 30)]
    return Job(model, inputs, [{0: "points"}], takes_gradients=False)


@job("torch-fem")
def cantilever_compliance():
    """The gradient of a cantilever's compliance for its thickness

    It solves the system in SciPy's compiled code.
    """
    from torchfem import Planar
    from torchfem.materials import IsotropicElasticityPlaneStress

    nodes = torch.cartesian_prod(torch.arange(2.0), torch.arange(3.0)).flip(1)
    material = IsotropicElasticityPlaneStress(E=1000.0, nu=0.3)
    beam = Planar(nodes, torch.tensor([[0, 1, 4, 3], [1, 2, 5, 4]]), material)
    beam.forces[5, 1], beam.constraints[[0, 3], :] = -1.0, True

    def compliance(self, thickness):
        beam.thickness = thickness
        return (beam.solve(differentiable_parameters=thickness)[0] * beam.forces).sum()

    return Job(with_slope(compliance), [(1 + torch.rand(2),) for _ in range(2)], [{}])


@job("torch-harmonics")
def shallow_water():
    """The shallow-water equations on a sphere, for any number of steps"""
    from torch_harmonics.examples import ShallowWaterSolver

    def advance(self, fields, steps):
        return self.solver.spec2grid(self.solver.timestep(self.solver.grid2spec(fields), steps))

    solver = ShallowWaterSolver(16, 32, 60.0, lmax=8, mmax=8)
    starts = [solver.spec2grid(solver.random_initial_condition()) for _ in range(2)]
    inputs = [(x, torch.tensor(steps)) for x, steps in zip(starts, (4, 9), strict=True)]
    return Job(Model(advance, solver=solver), inputs, [{}, {}], takes_gradients=False)


@job("pyqtorch")
def quantum_circuit():
    """The expectation of a quantum circuit, and its gradient for the angles"""
    import pyqtorch as pyq

    def expectation(self, angles):
        values = {"theta": angles[:, 0], "phi": angles[:, 1]}
        return pyq.expectation(self.circuit, pyq.zero_state(2), values, self.observable)

    gates = [pyq.RX(0, "theta"), pyq.H(1), pyq.CNOT(0, 1), pyq.RY(1, "phi"), pyq.CNOT(1, 0)]
    parts = {"circuit": pyq.QuantumCircuit(2, gates), "observable": pyq.Observable(pyq.Z(0))}
    inputs = [(torch.randn(n, 2).double(),) for n in (3, 5)]
    return Job(with_slope(expectation, **parts), inputs, [BATCH])


@job("tmm-fast")
def thin_films():
    """The reflectance of a stack of thin films, and its gradient for their thicknesses"""
    from tmm_fast import coh_tmm

    def reflectance(self, thicknesses):
        ends = thicknesses.new_full((len(thicknesses), 1), torch.inf)
        layers = torch.cat([ends, 1e-9 * thicknesses, ends], 1)
        indices = torch.tensor([1, 2.1 + 0.02j, 1.4, 1.5], dtype=torch.complex128)
        indices = indices[None, :, None].expand(len(layers), 4, 9)
        angles, colours = torch.tensor([0.0, 0.5]).double(), torch.linspace(4e-7, 8e-7, 9).double()
        return coh_tmm("s", indices, layers, angles, colours)["R"]

    inputs = [(80 + 100 * torch.rand(n, 2).double(),) for n in (2, 5)]
    return Job(with_slope(reflectance), inputs, [{0: "stacks"}])


@job("vmas")
def robots_in_a_plane():
    """Successive steps of robots that push a package, in four worlds at once"""
    import vmas

    def step(self, actions):
        observations, rewards, done, _ = self.world.step(list(actions))
        return torch.stack(observations), torch.stack(rewards), done

    world = vmas.make_env("transport", num_envs=4, seed=0, n_agents=2)
    inputs = [(2 * torch.rand(2, 4, 2) - 1,) for _ in range(3)]
    return Job(Model(step, world=world), inputs, [{}], takes_gradients=False)


@job("lettucecfd")
def lattice_boltzmann():
    """Successive runs of a Taylor-Green vortex by the lattice Boltzmann method"""
    import lettuce

    context = lettuce.Context("cpu", torch.float64, use_native=False)
    flow = lettuce.TaylorGreenVortex(context, [12, 12], 100, 0.05, stencil=lettuce.D2Q9)
    collision = lettuce.BGKCollision(tau=flow.units.relaxation_parameter_lu)

    def advance(self, push):
        self.simulation.flow.f = self.simulation.flow.f + push
        self.simulation(num_steps=3)
        return self.simulation.flow.u()

    model = Model(advance, simulation=lettuce.Simulation(flow, collision, []))
    inputs = [(1e-3 * torch.rand(9, 12, 12).double(),) for _ in range(3)]
    return Job(model, inputs, [{}], takes_gradients=False)


@job("odak")
def hologram():
    """The gradient of a propagated beam's intensity for a hologram's phase

    Its phases of 60,000 radians are float32, which rounds them by 0.004.
    """
    from odak.learn import wave

    def intensity(self, phase):
        field = wave.generate_complex_field(torch.ones_like(phase), phase)
        beam = wave.propagate_beam(field, wave.wavenumber(515e-9), 5e-3, 8e-6, 515e-9)
        return wave.calculate_amplitude(beam) ** 4

    return Job(with_slope(intensity), [(6 * torch.rand(16, 16),) for _ in range(2)], [{}], 1e-2)


@job("sionna-no-rt")
def viterbi_decoding():
    """Viterbi decoding of a convolutional code"""
    from sionna.phy.fec.conv import ViterbiDecoder

    decoder = ViterbiDecoder(rate=1 / 2, constraint_length=3)
    model = Model(lambda self, ratios: self.decoder(ratios), decoder=decoder)
    return Job(model, [(torch.randn(n, 20),) for n in (3, 5)], [BATCH], takes_gradients=False)


@job("mrphy")
def bloch_equations():
    """The gradient of spins' magnetisation for the field, by the Bloch equations

    Its loop writes into the parts of a split, so the number of steps is guarded.
    """
    from mrphy.sims import blochsim

    def magnetisation(self, field):
        start = torch.tensor([0.0, 0.0, 1.0]).repeat(1, field.shape[1], 1)
        return blochsim(start, field, T1=torch.tensor([[1.0]]), T2=torch.tensor([[0.04]]))

    inputs = [(torch.randn(1, spins, steps, 3),) for spins, steps in ((4, 6), (3, 11))]
    return Job(with_slope(magnetisation), inputs, [{1: "spins", 2: "time"}])


@job("psf-generator")
def microscope():
    """A microscope's point spread function, for its aberrations"""
    from psf_generator.propagators import ScalarCartesianPropagator

    def field(self, aberrations):
        sizes = {"n_pix_pupil": 15, "n_pix_psf": 11, "n_defocus": 3}
        propagator = ScalarCartesianPropagator(zernike_coefficients=aberrations, **sizes)
        return propagator.compute_focus_field().abs()

    return Job(Model(field), [(torch.rand(5),) for _ in range(2)], [{}], takes_gradients=False)


@job("caustics")
def gravitational_lens():
    """A lensed galaxy's image, and its gradient for the lens's parameters"""
    import caustics

    lens = caustics.SIE(cosmology=caustics.FlatLambdaCDM(), name="lens", z_l=0.5, z_s=1.0)
    source = caustics.Sersic(name="source", x0=0.0, y0=0.0, q=0.5, phi=-1.0, n=1.3, Re=1.0, Ie=5.0)
    sky = caustics.LensSource(lens=lens, source=source, pixelscale=0.3, pixels_x=12)
    inputs = [(torch.tensor([-0.2, 0.1, 0.4, 1.5, 1.7]) + 0.1 * torch.rand(5),) for _ in range(2)]
    return Job(with_slope(lambda self, x: self.sky(x), sky=sky), inputs, [{}])


@job("deepquantum")
def quantum_classifier():
    """A variational quantum circuit's gradient for the data that it encodes"""
    import deepquantum

    def expectation(self, x):
        self.circuit(x)
        return self.circuit.expectation()

    circuit = deepquantum.QubitCircuit(3)
    circuit.rxlayer(encode=True)
    circuit.cnot_ring()
    circuit.rylayer()
    circuit.observable(0)
    inputs = [(torch.randn(n, 3),) for n in (4, 2)]
    return Job(with_slope(expectation, circuit=circuit), inputs, [BATCH])


@job("rectified-flow-pytorch")
def rectified_flow():
    """Samples of a rectified flow, from given noise

    A dynamic batch is guarded, since einx writes code for each size.
    """
    from rectified_flow_pytorch import RectifiedFlow, Unet

    def sample(self, noise):
        return self.flow.sample(len(noise), steps=3, noise=noise)

    flow = RectifiedFlow(Unet(dim=8, dim_mults=(1, 2)), data_shape=(3, 8, 8))
    inputs = [(torch.randn(n, 3, 8, 8),) for n in (2, 2)]
    return Job(Model(sample, flow=flow), inputs, [{}], takes_gradients=False)


@job("pytorchfire")
def wildfire():
    """Successive steps of a wildfire's cellular automaton, in a changing wind"""
    from pytorchfire import WildfireModel

    def step(self, wind):
        torch.manual_seed(0)
        self.fire.wind_velocity = wind
        self.fire.compute()
        return self.fire.state

    fields = "p_veg", "p_den", "wind_velocity", "wind_towards_direction"
    land = {name: torch.zeros(10, 10) for name in fields} | {"slope": torch.zeros(10, 10, 3, 3)}
    lit = torch.zeros(10, 10, dtype=torch.bool).index_fill(0, torch.tensor([4]), True)
    model = Model(step, fire=WildfireModel(land | {"initial_ignition": lit}))
    inputs = [(5 * torch.rand(10, 10),) for _ in range(3)]
    return Job(model, inputs, [{}], takes_gradients=False)


@job("qandle")
def embedded_angles():
    """A quantum circuit's probabilities, and their gradient for the embedded angles"""
    import qandle

    gates = [qandle.RX(qubit=1), qandle.RY(qubit=0), qandle.CNOT(control=0, target=1)]
    layers = [qandle.AngleEmbedding(name="x", qubits=[0, 1]), *gates, qandle.MeasureProbability()]
    model = with_slope(lambda self, x: self.circuit(x=x), circuit=qandle.Circuit(layers=layers))
    return Job(model, [(torch.rand(n, 2),) for n in (3, 5)], [BATCH])


@job("torchcontrol")
def feedback_loop():
    """Successive steps of second-order plants under PID control"""
    from torchcontrol.controllers import PID, PIDCfg
    from torchcontrol.plants import InputOutputSystem, InputOutputSystemCfg

    common = {"dt": 0.01, "num_envs": 4}
    fraction = {"numerator": [1.0], "denominator": [1.0, 2.0, 1.0]}
    plant = InputOutputSystem(
        InputOutputSystemCfg(initial_state=torch.rand(4, 1), **fraction, **common)
    )
    pid = PID(PIDCfg(Kp=120.0, Ki=600.0, Kd=30.0, state_dim=1, action_dim=1, plant=plant, **common))
    model = Model(lambda self, target: self.pid.step(target), pid=pid)
    return Job(model, [(torch.rand(4, 1),) for _ in range(3)], [{}], takes_gradients=False)


@job("torchrir")
def room_acoustics():
    """A room's impulse response by image sources, for a source's position"""
    from torchrir import MicrophoneArray, Room, Source, StaticScene
    from torchrir.config import SimulationConfig
    from torchrir.sim import simulate

    def response(self, position):
        room = Room.shoebox(size=[6.0, 4.0, 3.0], fs=4000, beta=[0.9] * 6)
        microphones = MicrophoneArray.from_positions([[2.0, 2.0, 1.5]])
        scene = StaticScene(room=room, sources=Source.from_positions(position), mics=microphones)
        return simulate(scene, SimulationConfig(max_order=2, tmax=0.05)).rirs

    inputs = [(0.2 + torch.rand(1, 3),) for _ in range(2)]
    return Job(Model(response), inputs, [{}], takes_gradients=False)
