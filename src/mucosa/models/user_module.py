"""A user's own `nn.Module` as an ensemble member. It is always passed in, never imported by a stored name."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from mucosa.artifacts.model_metadata import OutputType
from mucosa.errors import InputError
from mucosa.models.base import Features, MemberModel, Outputs
from mucosa.models.builder import EnsembleBuilder, ModelSpec, UserModule
from mucosa.models.checkpoint import fork_seeded_rng
from mucosa.models.device import DeviceConfig
from mucosa.models.encoders.spec import EncoderSpec
from mucosa.models.trunk import Normalize, PixelTrunk
from mucosa.recipes.loader import load_recipe
from mucosa.recipes.schema import TrainRecipe
from mucosa.utils.hashing import compute_digest
from mucosa.utils.io import PathLike

# The settings that describe an encoder and its head, with the values that a run on a module stores.
_REPLACED_SETTINGS = {
    "encoder": "module",
    "head": "module",
    "pretrained": False,
    "tuned": 1,
    "encoder_lr": None,
    "taps": (1.0,),
    "detail": False,
    "detector_weights": None,
}
_MEMORY_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


@dataclass(frozen=True)
class UserModuleSpec(EncoderSpec):
    """Stands in for the encoder. `architecture` is a digest of the module's structure."""

    class_name: str = ""

    @property
    def name(self) -> str:
        return self.class_name


def load_module_recipe(
    recipe: PathLike, sections: Sequence[str], overrides: Mapping[str, Any], module: UserModule
) -> tuple[TrainRecipe, UserModuleSpec]:
    """Load a recipe for training `module` on whole frames. See `load_recipe` for the arguments."""
    for key, value in _REPLACED_SETTINGS.items():
        if overrides.get(key, value) != value:
            raise InputError(
                f"{key}={overrides[key]!r} cannot be combined with module=, which replaces the encoder and the head.\n"
                "Leave out one of them."
            )
    settings = {"train_size": None, "max_size": None, **overrides, **_REPLACED_SETTINGS}
    with fork_seeded_rng([0]):
        network = create_network(module)
    spec = UserModuleSpec(_describe_structure(network), class_name=type(network).__name__)
    return load_recipe(TrainRecipe, recipe, sections, settings, "module"), spec


def create_network(module: UserModule) -> nn.Module:
    """Return a copy of `module` on the CPU, or of the result of calling it, which may be an existing instance."""
    network: object = module
    try:
        if callable(module) and not isinstance(module, nn.Module):
            network = module()
        if isinstance(network, nn.Module):
            if any(isinstance(tensor, nn.UninitializedParameter) for tensor in network.parameters()):
                raise InputError("module= has uninitialized lazy parameters.\nCall it once on a batch first.")
            return deepcopy(network).cpu()
    except InputError:
        raise
    except Exception as error:  # the user's code may fail in any way
        raise InputError(
            f"module= cannot be built or copied ({type(error).__name__}: {error}).\n"
            "Pass an nn.Module that copy.deepcopy accepts, or a function without arguments that returns one."
        ) from error
    raise InputError(
        f"module= gave a {type(network).__name__}, not an nn.Module.\n"
        "Pass an nn.Module, or a function without arguments that returns one."
    )


class UserModuleMember(MemberModel):
    def __init__(self, network: nn.Module, output_type: OutputType, class_count: int) -> None:
        super().__init__()
        self.network, self.output_type, self.class_count = network, output_type, class_count

    def forward(self, features: Features) -> Outputs:
        images = features["pixels"].permute(0, 3, 1, 2).contiguous().float() / 255
        output = self.network(images)
        logits = output.get("out", output) if isinstance(output, Mapping) else output
        self._check_logits(logits, images)
        logits = logits.float()
        if self.output_type == "logits":
            return {"logits": logits}
        if logits.shape[1] == 1:
            return {"map": logits}
        # The sigmoid of this logit is one minus the softmax probability of the background.
        background, class_logits = logits[:, :1], logits[:, 1:]
        lesion_logit = class_logits.logsumexp(dim=1, keepdim=True) - background
        return {"map": lesion_logit if self.class_count == 1 else torch.cat([lesion_logit, class_logits], dim=1)}

    def _check_logits(self, logits: Any, images: Tensor) -> None:
        if self.output_type == "logits":
            dimension_count, channel_counts = 2, [self.class_count]
            expected = f"(batch, {self.class_count}), one for each class"
        else:
            dimension_count, channel_counts = 4, [self.class_count + 1]
            expected = f"(batch, {self.class_count + 1}, height, width), for the background and each class"
            if self.class_count == 1:
                channel_counts.append(1)
                expected = f"(batch, 1, height, width), or {expected}"
        if not isinstance(logits, Tensor):
            actual = f"a {type(logits).__name__}"
        elif not logits.is_floating_point():
            actual = f"dtype {logits.dtype}"
        elif (
            logits.ndim != dimension_count
            or logits.shape[1] not in channel_counts
            or logits.shape[0] != images.shape[0]
        ):
            actual = f"shape {tuple(logits.shape)}"
        else:
            return
        raise InputError(
            f"module= returned {actual} for input of shape {tuple(images.shape)}.\nReturn logits of shape {expected}."
        )

    def get_encoder_parameters(self) -> Iterable[nn.Parameter]:
        return ()

    def move_to(self, device_config: DeviceConfig, *, frozen: bool) -> Self:
        # The weights stay in fp32 and in their memory format: `Tensor.view` fails on channels-last activations.
        self.to(device_config.device)
        return self.eval().requires_grad_(False) if frozen else self


class UserModuleBuilder(EnsembleBuilder):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        if spec.module is None:
            raise InputError(
                'A model with head="module" needs its nn.Module, whose code a run does not store.\n'
                "From Python, pass module= to mucosa.train, mucosa.load or mucosa.export. For the command line, "
                "use the directory that mucosa.export writes."
            )
        self._module = spec.module
        self.output_type = "logits" if spec.task == "classify" else "map"
        self.trunk = PixelTrunk(Normalize({"mean": (0, 0, 0), "std": (1, 1, 1)}), [])

    def create_member(self) -> UserModuleMember:
        network = create_network(self._module)
        if _describe_structure(network) != self.spec.encoder.architecture:
            raise InputError(
                f"module= ({type(network).__name__}) does not have the layers and tensor shapes that this run has.\n"
                "Pass the module that the run was trained with, built with the same arguments."
            )
        return UserModuleMember(network, self.output_type, self.spec.class_count)

    def check_trainable(self) -> None:
        if not any(parameter.requires_grad for parameter in self.build_member([self.spec.seed]).parameters()):
            raise InputError("module= has no parameter with requires_grad=True.\nUnfreeze those that should learn.")
        super().check_trainable()

    def get_size_remedy(self) -> str:
        return "Make it accept float RGB of shape (batch, 3, size, size), or change the setting size."

    def compute_identity(self) -> str:
        """Return a string that changes with the module's source code, arguments, weights or frozen parameters."""
        member = self.build_member([self.spec.seed])
        parts = [_MEMORY_ADDRESS.sub("", repr(member))]
        for module_class in dict.fromkeys(type(module) for module in member.modules()):
            if not module_class.__module__.startswith(("torch.", "mucosa.")):
                with suppress(OSError, TypeError):  # a class from an interactive session may have no source
                    parts.append(inspect.getsource(module_class.forward))
        parts += [name for name, parameter in member.named_parameters() if not parameter.requires_grad]
        for tensor in member.state_dict().values():
            parts.append(compute_digest(tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes()))
        return f"{self.spec.encoder.name} {compute_digest(repr(parts).encode())}"


def _describe_structure(network: nn.Module) -> str:
    """Return a digest of the tensors and of PyTorch's own layers. The user's classes may be renamed or moved."""
    tensors = [(name, tuple(tensor.shape)) for name, tensor in network.state_dict().items()]
    layers = [
        (name, type(layer).__name__, [getattr(layer, key, None) for key in ("stride", "padding", "dilation")])
        for name, layer in network.named_modules()
        if type(layer).__module__.startswith("torch.nn.")
    ]
    return f"module {compute_digest(repr((tensors, layers)).encode())}"
