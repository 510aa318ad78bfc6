"""Whole networks: each job gives a loss, and its gradients for the input and for every weight."""

import torch
import torch.nn.functional as F
from job import BATCH, IMAGES, Job, Model, job
from torch import Tensor, nn

TOKENS = {0: "batch", 1: "length"}


def all_gradients(net, loss, inputs, dynamic, tolerance=1e-3):
    def run(self, first, *others):
        first = first.detach().requires_grad_()
        value = loss(self.net, first, *others)
        weights = [weight for weight in self.net.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(value, [first, *weights], allow_unused=True)
        return value, *(gradient for gradient in gradients if gradient is not None)

    return Job(Model(run, net=net), inputs, dynamic, tolerance, leading=2)


def text(batch: int, length: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """A perturbation of the embeddings, the tokens, and a mask that pads the last row."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length - 2 :] = 0
    return torch.randn(batch, length, width) / 100, torch.randint(1000, 9000, mask.shape), mask


def language_model(net: nn.Module, width: int) -> Job:
    def loss(net: nn.Module, nudge: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
        embeddings = net.get_input_embeddings()(tokens) + nudge
        return net(inputs_embeds=embeddings, attention_mask=mask, labels=tokens).loss

    return all_gradients(net, loss, [text(2, 9, width), text(3, 14, width)], [TOKENS] * 3)


@job("transformers")
def distilgpt2() -> Job:
    """All gradients of the pretrained `distilbert/distilgpt2`"""
    from transformers import AutoModelForCausalLM

    return language_model(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), 768)


@job("transformers")
def distilbert() -> Job:
    """All gradients of the pretrained `distilbert/distilbert-base-uncased`"""
    from transformers import AutoModelForMaskedLM

    name = "distilbert/distilbert-base-uncased"
    return language_model(AutoModelForMaskedLM.from_pretrained(name), 768)


@job("transformers")
def t5() -> Job:
    """All gradients of the pretrained `google-t5/t5-small`"""
    from transformers import AutoModelForSeq2SeqLM

    return language_model(AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"), 512)


@job("transformers")
def vit() -> Job:
    """All gradients of the pretrained `google/vit-base-patch16-224`"""
    from transformers import AutoModelForImageClassification

    return all_gradients(
        AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"),
        lambda net, images, labels: net(images, labels=labels).loss,
        [(torch.randn(n, 3, 224, 224), torch.randint(1000, (n,))) for n in (2, 1)],
        [BATCH, BATCH],
    )


@job("transformers")
def whisper() -> Job:
    """All gradients of the pretrained `openai/whisper-tiny`"""
    from transformers import AutoModelForSpeechSeq2Seq

    return all_gradients(
        AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny"),
        lambda net, features, tokens: net(features, labels=tokens).loss,
        [(torch.randn(n, 80, 3000), torch.randint(9000, (n, t))) for n, t in ((2, 5), (1, 8))],
        [BATCH, TOKENS],
    )


@job("timm")
def resnet50() -> Job:
    """All gradients of the pretrained `resnet50.a1_in1k`"""
    """The tolerance allows for a ReLU or a maximum that rounding flips."""
    import timm

    sizes = ((2, 3, 128, 128), (1, 3, 161, 110))
    return all_gradients(
        timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True),
        lambda net, images, labels: F.cross_entropy(net(images), labels),
        [(torch.randn(size), torch.randint(1000, size[:1])) for size in sizes],
        [IMAGES, BATCH],
        tolerance=5e-2,
    )


@job("diffusers")
def unet() -> Job:
    """All gradients of a `UNet2DModel`"""
    from diffusers import UNet2DModel

    net = UNet2DModel(
        block_out_channels=(32, 64, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    )
    sizes = ((2, 3, 32, 32), (3, 3, 16, 24))
    return all_gradients(
        net,
        lambda net, images, steps: (net(images, steps).sample - images).square().sum(),
        [(torch.randn(size), torch.randint(100, size[:1])) for size in sizes],
        [IMAGES, BATCH],
    )


def molecules(count: int, atoms: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Positions, species, the molecule of each atom, and all edges within each molecule."""
    molecule = torch.arange(count).repeat_interleave(atoms)
    neighbours = (molecule[:, None] == molecule).fill_diagonal_(False)
    positions, species = torch.rand(count * atoms, 3) * 3, torch.randint(3, molecule.shape)
    return positions, species, molecule, neighbours.nonzero().T.contiguous()


ATOMS = [{0: "atoms"}, {0: "atoms"}, {0: "atoms"}, {1: "edges"}]


class GivenEdges(nn.Module):
    """SchNet's `interaction_graph`. Its default searches for neighbours in a compiled extension."""

    edges: Tensor

    def forward(self, positions: Tensor, _molecule: Tensor) -> tuple[Tensor, Tensor]:
        return self.edges, (positions[self.edges[0]] - positions[self.edges[1]]).norm(dim=-1)


@job("torch_geometric")
def schnet() -> Job:
    """All gradients of SchNet, with the edges as an input"""
    from torch_geometric.nn.models import SchNet

    def loss(
        net: nn.Module, positions: Tensor, species: Tensor, molecule: Tensor, edges: Tensor
    ) -> Tensor:
        net.interaction_graph.edges = edges
        return net(species + 1, positions, molecule).square().sum()

    net = SchNet(64, 64, num_interactions=3, interaction_graph=GivenEdges())
    return all_gradients(net, loss, [molecules(2, 5), molecules(3, 7)], ATOMS)


@job("mace-torch")
def mace() -> Job:
    """All gradients of a loss on MACE's energy and forces"""
    import numpy as np
    from mace import modules  # First, as it lets e3nn load its constants.

    # isort: split
    from e3nn import o3

    net = modules.MACE(
        r_max=5.0,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=2,
        interaction_cls=modules.RealAgnosticResidualInteractionBlock,
        interaction_cls_first=modules.RealAgnosticInteractionBlock,
        num_interactions=2,
        num_elements=3,
        hidden_irreps=o3.Irreps("16x0e + 16x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=np.array([-1.0, -2.0, -3.0]),
        avg_num_neighbors=4.0,
        atomic_numbers=[1, 6, 8],
        correlation=3,
        gate=F.silu,
    )

    def loss(
        net: nn.Module,
        positions: Tensor,
        species: Tensor,
        molecule: Tensor,
        edges: Tensor,
        starts: Tensor,
    ) -> Tensor:
        shifts = positions.new_zeros(edges.shape[1], 3)
        batch = {
            "positions": positions,
            "node_attrs": F.one_hot(species, 3).float(),
            "batch": molecule,
            "ptr": starts,
            "edge_index": edges,
            "shifts": shifts,
            "unit_shifts": shifts,
            "cell": positions.new_zeros(3 * (starts.shape[0] - 1), 3),
        }
        result = net(batch, training=True)
        return result["energy"].sum() + result["forces"].square().sum()

    inputs = [(*molecules(n, atoms), torch.arange(n + 1) * atoms) for n, atoms in ((2, 5), (3, 7))]
    return all_gradients(net, loss, inputs, [*ATOMS, {0: "starts"}])
