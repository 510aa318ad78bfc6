"""Jobs in training, explaining and attacking networks."""

import torch
import torch.nn.functional as F
from job import BATCH, IMAGES, Job, Model, classifier, job, labelled_images, mlp, with_slope
from torch import nn
from torch.autograd import grad


@job("foolbox")
def foolbox_attack():
    """A projected gradient attack, and whether it succeeds"""
    import foolbox

    def attack(self, x, y):
        return self.attack(self.victim, x, y, epsilons=0.03)[1:]

    victim = foolbox.PyTorchModel(classifier(), bounds=(0, 1), device="cpu")
    pgd = foolbox.attacks.L2PGD(steps=4, random_start=False)
    return Job(Model(attack, victim=victim, attack=pgd), labelled_images(), [IMAGES, BATCH])


@job("torchopt")
def maml_gradient():
    """MAML's outer gradient, through two differentiable steps of Adam"""
    import torchopt

    def outer(self, x, y, query, answer):
        weights, before = list(self.net.parameters()), torchopt.extract_state_dict(self.net)
        inner = torchopt.MetaAdam(self.net, lr=0.05, eps_root=1e-6)
        for _ in range(2):
            inner.step(F.mse_loss(self.net(x), y))
        loss = F.mse_loss(self.net(query), answer)
        slopes = grad(loss, weights)
        torchopt.recover_state_dict(self.net, before)
        return loss, *slopes

    inputs = [(*torch.randn(2, n, 1), *torch.randn(2, m, 1)) for n, m in ((5, 4), (8, 9))]
    axes = [{0: "support"}] * 2 + [{0: "query"}] * 2
    return Job(Model(outer, net=mlp(1, 8, 1)), inputs, axes)


@job("monai")
def dice_gradient_of_a_volume():
    """A 3-D U-Net's Dice and cross-entropy loss, and its gradient for the volume"""
    from monai.losses import DiceCELoss
    from monai.networks.nets import UNet

    net = UNet(3, 1, 2, channels=(4, 8, 8), strides=(2, 2), num_res_units=1)
    loss = DiceCELoss(to_onehot_y=True, softmax=True)
    sizes = (2, 1, 8, 8, 8), (1, 1, 12, 8, 16)
    inputs = [(torch.randn(each), torch.randint(2, each)) for each in sizes]
    model = with_slope(lambda self, x, y: self.loss(self.net(x), y), net=net, loss=loss)
    return Job(model, inputs, [{0: "batch", 2: "depth", 3: "height", 4: "width"}] * 2)


@job("snntorch")
def spiking_gradients():
    """A spiking network's surrogate gradients through time"""
    import snntorch
    from snntorch import functional, surrogate, utils

    def gradients(self, currents, labels):
        utils.reset(self.net)
        spikes = torch.stack([self.net(step)[0] for step in currents])
        loss = functional.ce_rate_loss()(spikes, labels)
        return loss, *grad(loss, list(self.net.parameters()))

    def neurons(**settings):
        return snntorch.Leaky(0.9, spike_grad=surrogate.atan(), init_hidden=True, **settings)

    net = nn.Sequential(nn.Linear(5, 12), neurons(), nn.Linear(12, 3), neurons(output=True))
    inputs = [(3 * torch.rand(t, n, 5), torch.randint(3, (n,))) for t, n in ((6, 2), (11, 4))]
    return Job(Model(gradients, net=net), inputs, [{0: "time", 1: "batch"}, BATCH])


@job("captum")
def integrated_gradients():
    """Integrated gradients and DeepLIFT for a chosen class"""
    from captum.attr import DeepLift, IntegratedGradients

    def explain(self, x, y):
        path = IntegratedGradients(self.net).attribute(x, target=y, n_steps=12)
        return path, DeepLift(self.net).attribute(x, target=y)

    return Job(Model(explain, net=classifier()), labelled_images(), [IMAGES, BATCH])


@job("grad-cam")
def class_activation_map():
    """Grad-CAM's heat map

    It resizes the map in OpenCV's compiled code. Captum's `LayerGradCam` exports.
    """
    from pytorch_grad_cam import GradCAM

    def explain(self, x):
        with GradCAM(self.net, [self.net[2]]) as method:
            return torch.from_numpy(method(x, targets=None))

    inputs = [(x[:1],) for x, _ in labelled_images()]
    return Job(Model(explain, net=classifier()), inputs, [{2: "height", 3: "width"}])


@job("captum")
def layer_grad_cam():
    """Grad-CAM's heat map, at the image's size"""
    from captum.attr import LayerAttribution, LayerGradCam

    def explain(self, x, y):
        heat = LayerGradCam(self.net, self.net[2]).attribute(x, target=y)
        return LayerAttribution.interpolate(heat, x.shape[2:], "bilinear")

    return Job(Model(explain, net=classifier()), labelled_images(), [IMAGES, BATCH])


@job("opacus")
def per_sample_gradients():
    """Each sample's own gradient"""
    from opacus import GradSampleModule

    def gradients(self, x, y):
        self.net.train().zero_grad(set_to_none=True)
        F.cross_entropy(self.net(x), y).backward()
        return [weight.grad_sample for weight in self.net.parameters()]

    inputs = [(torch.randn(n, 6), torch.randint(3, (n,))) for n in (4, 7)]
    return Job(Model(gradients, net=GradSampleModule(mlp(6, 8, 3))), inputs, [BATCH] * 2)


@job("torchattacks")
def momentum_attack():
    """The momentum iterative attack"""
    import torchattacks

    model = Model(lambda self, x, y: torchattacks.MIFGSM(self.net, steps=4)(x, y), net=classifier())
    return Job(model, labelled_images(), [IMAGES, BATCH])


@job("peft")
def lora_training():
    """Successive AdamW steps on a small GPT-2's LoRA weights"""
    import peft
    import transformers

    def step(self, tokens):
        loss = self.net(tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    sizes = transformers.GPT2Config(vocab_size=50, n_positions=32, n_embd=16, n_layer=2, n_head=2)
    base = transformers.GPT2LMHeadModel(sizes)
    net = peft.get_peft_model(base, peft.LoraConfig(r=2, fan_in_fan_out=True))
    optimizer = torch.optim.AdamW([x for x in net.parameters() if x.requires_grad], 0.05)
    inputs = [(torch.randint(50, size),) for size in ((2, 7), (3, 12), (1, 5))]
    return Job(Model(step, net=net, optimizer=optimizer), inputs, [BATCH | {1: "length"}])


@job("diffusers")
def guided_sampling():
    """Four steps of DDIM with a classifier's guidance"""
    import diffusers

    def sample(self, x, y):
        for t in self.scheduler.timesteps:
            x = x.detach().requires_grad_()
            (push,) = grad(F.cross_entropy(self.judge(x), y, reduction="sum"), x)
            x = self.scheduler.step(self.net(x, t).sample + 5 * push, t, x).prev_sample
        return x

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    net = diffusers.UNet2DModel(block_out_channels=[16], norm_num_groups=4, **blocks)
    scheduler = diffusers.DDIMScheduler()
    scheduler.set_timesteps(4)
    model = Model(sample, net=net, judge=classifier(), scheduler=scheduler)
    return Job(model, labelled_images(), [IMAGES, BATCH])


@job("normflows")
def flow_score():
    """The score of a neural spline flow"""
    import normflows as nf

    layers = []
    for _ in range(2):
        layers += [
            nf.flows.AutoregressiveRationalQuadraticSpline(2, 1, 16, init_identity=False),
            nf.flows.LULinearPermute(2),
        ]
    flow = nf.NormalizingFlow(nf.distributions.DiagGaussian(2), layers)
    return Job(
        with_slope(lambda self, x: self.flow.log_prob(x), flow=flow),
        [(torch.randn(5, 2),), (2.5 * torch.randn(9, 2),)],
        [BATCH],
    )


@job("torchcam")
def class_activation():
    """Grad-CAM++ for the predicted class"""
    from torchcam.methods import GradCAMpp

    def heat(self, x):
        with GradCAMpp(self.net, "2") as extractor:
            scores = self.net(x)
            return extractor(scores.squeeze(0).argmax().item(), scores)[0]

    inputs = [(torch.rand(1, 3, h, w),) for h, w in ((16, 16), (20, 13), (12, 14))]
    return Job(Model(heat, net=classifier()), inputs, [{2: "height", 3: "width"}])


@job("backpack-for-pytorch")
def curvature():
    """Each sample's gradient, the variance and the diagonal of the Gauss-Newton matrix"""
    from backpack import backpack, extend, extensions

    def quantities(self, x, y):
        self.net.zero_grad()
        loss = self.loss(self.net(x), y)
        with backpack(extensions.BatchGrad(), extensions.Variance(), extensions.DiagGGNExact()):
            loss.backward()
        return [(p.grad_batch, p.variance, p.diag_ggn_exact) for p in self.net.parameters()]

    model = Model(quantities, net=extend(mlp(4, 8, 3)), loss=extend(nn.CrossEntropyLoss()))
    return Job(model, [(torch.randn(n, 4), torch.randint(3, (n,))) for n in (5, 8)], [BATCH] * 2)


@job("posteriors")
def laplace_fisher():
    """The diagonal Fisher information of a Laplace approximation"""
    import posteriors

    net = mlp(4, 8, 3)

    def log_posterior(params, batch):
        logits = torch.func.functional_call(net, params, batch[0])
        return -nn.functional.cross_entropy(logits, batch[1]) + posteriors.diag_normal_log_prob(
            params
        ) / 100, logits

    def precision(self, x, y):
        transform = posteriors.laplace.diag_fisher.build(log_posterior)
        state = transform.update(transform.init(dict(self.net.named_parameters())), (x, y))
        state = state[0] if isinstance(state, tuple) and len(state) == 2 else state
        return [state.prec_diag[k] for k, _ in self.net.named_parameters()]

    return Job(
        Model(precision, net=net),
        [(torch.randn(n, 4), torch.randint(3, (n,))) for n in (5, 8)],
        [BATCH] * 2,
    )


@job("torchjd")
def jacobian_descent():
    """The gradients that Jacobian descent aggregates from two losses"""
    from torchjd import aggregation, autojac

    def step(self, x, y):
        self.net.zero_grad()
        out = self.net(x)
        losses = [nn.functional.mse_loss(out[:, i], y[:, i]) for i in range(2)]
        autojac.backward(losses)
        autojac.jac_to_grad(self.net.parameters(), aggregation.ConFIG())
        return [p.grad for p in self.net.parameters()]

    return Job(
        Model(step, net=mlp(4, 8, 2)),
        [(torch.randn(n, 4), torch.randn(n, 2)) for n in (5, 8)],
        [BATCH] * 2,
    )


@job("pytorch-metric-learning")
def mined_triplets():
    """The gradient of a triplet loss on mined pairs"""
    from pytorch_metric_learning import losses, miners

    def loss(self, x, labels):
        embeddings = self.net(x)
        return self.loss(embeddings, labels, self.miner(embeddings, labels))

    model = with_slope(
        loss, net=mlp(4, 8, 5), loss=losses.TripletMarginLoss(), miner=miners.MultiSimilarityMiner()
    )
    return Job(model, [(torch.randn(n, 4), torch.arange(n) % 3) for n in (8, 13)], [BATCH] * 2)
