"""Add the prototype prior to a third-party encoder and decoder."""

import copy
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any, Self

import torch
from torch import Tensor, nn

from ssp3d.errors import InputError
from ssp3d.images.crop import Framing
from ssp3d.images.preprocessing import Preprocessing
from ssp3d.models.pix2vox.encoder_decoder import CallingConvention, EncoderDecoder, KeyPath
from ssp3d.models.priors import UnfittedPrototypeBank, validate_encoder_resolution
from ssp3d.runtime.rng import preserve_rng_state
from ssp3d_layers import PrototypeAdapter, PrototypeAttention, PrototypeBank

# Prior layouts. In "channelwise", every token or pixel is a query, and all share the weights. In
# "flattened", each view's flattened features are one query, so the weights grow with their size.
CHANNELWISE, FLATTENED = "channelwise", "flattened"
_MAX_FLATTENED_FEATURES = 256 * 8 * 8  # Pix2Vox-A's feature map
_DEFAULT_EMBED_DIMS = {CHANNELWISE: 256, FLATTENED: 512}
_PRIOR_MODULE_NAMES = {CHANNELWISE: ("adapter",), FLATTENED: ("prior", "projection")}


@torch.inference_mode(False)
def wrap_pix2vox(
    encoder: nn.Module,
    decoder: nn.Module,
    bank: PrototypeBank | None = None,
    *,
    feature_merger: Callable[[Tensor], Tensor] | None = None,
    merger: nn.Module | None = None,
    refiner: nn.Module | None = None,
    bgr: bool = False,
    image_size: int = 224,
    mean: Sequence[float] = (0.5, 0.5, 0.5),
    std: Sequence[float] = (0.5, 0.5, 0.5),
    feature_key: str | int | KeyPath = (),
    channel_dim: int | None = None,
    query_points: Tensor | None = None,
    call_decoder: Callable[..., Any] | None = None,
    occupied_channel: int | None = None,
    returns_probabilities: bool | None = None,
    embed_dim: int | None = None,
    num_heads: int = 2,
) -> "WrappedNetwork":
    """Copy a network's parts, and add a prototype prior to the features that its decoder takes.

    The parts run in the order encoder, `feature_merger`, prior, decoder, `merger`, `refiner`. The
    prior starts as the identity, so the result initially predicts the original's occupancy.

    Args:
        encoder: Takes images `(B, 3, H, W)` or `(B, V, 3, H, W)`, as `pixel_values` if it has that
            parameter. Returns features `(B, ...)`, or a list, tuple or mapping that contains them.
        decoder: Takes the encoder's output, or the features alone. Returns grids `(B, N, N, N)`,
            a tuple that ends in them, a `Bernoulli` distribution or a mapping with `"logits"`.
        bank: The prototypes. By default `fit` selects them from its labelled shapes.
        feature_merger: Merges the views' features `(B, V, ...)` before the decoder.
        merger: Takes all of the decoder's outputs, and returns grids.
        refiner: Takes grids `(B, N, N, N)` and returns refined ones.
        bgr: Whether the encoder expects BGR images, as Pix2Vox's published weights do.
        image_size: The height and width of the encoder's input.
        mean: The normalization's mean for pixels in [0, 1], in the encoder's channel order.
        std: The normalization's standard deviation, likewise.
        feature_key: The key or index of the features in the encoder's output, or a tuple of them
            for nested containers. By default a list's last item, `"last_hidden_state"`, or the
            last of `"feature_maps"`.
        channel_dim: The channel axis of the features, after `feature_merger`. By default the last
            axis of tokens and `(B, H, H, C)` maps, and otherwise the first after B and V. Giving
            it selects the channelwise prior, whose size does not depend on the other axes.
        query_points: `(N, N, N, 3)`, the coordinates at which an implicit decoder is queried for
            each voxel. It is called as `decoder(points, features)` with points `(B, N³, 3)`, and
            returns `(B, N³)`.
        call_decoder: Replaces that call: `call_decoder(decoder, features)`, or
            `call_decoder(decoder, points, features)`. Its `decoder` is the copy that is trained.
        occupied_channel: The index of "occupied", 0 or 1, in an output that has two channels.
        returns_probabilities: Whether the output is probabilities rather than logits. By default
            trial passes detect it.
        embed_dim: The width of the prior. By default 256 if it is channelwise, and otherwise 512.
        num_heads: The number of attention heads.

    Returns:
        A module from RGB images and categories to logits, for `fit` or your own training loop.

    Raises:
        InputError: If an argument is invalid or a trial pass fails. A part's own exception is the
            error's `__cause__`.
    """
    parts = {
        "encoder": encoder,
        "feature_merger": feature_merger,
        "decoder": decoder,
        "merger": merger,
        "refiner": refiner,
    }
    _validate_parts(parts)
    if occupied_channel not in (None, 0, 1):
        raise InputError(f"occupied_channel: got {occupied_channel!r}; expected 0 or 1")
    if query_points is not None:
        query_points = _as_query_points(query_points)
    order = -1 if bgr else 1  # images are RGB until they reach the encoder
    preprocessing = Preprocessing(
        image_size, Framing(image_size, "centre"), tuple(mean)[::order], tuple(std)[::order]
    )
    convention = CallingConvention(
        bgr, feature_key, call_decoder, occupied_channel, returns_probabilities
    )
    network = WrappedNetwork(
        parts, query_points, convention, preprocessing, bank, channel_dim, embed_dim, num_heads
    )
    return network.train(encoder.training)


def get_prior_layout(network: nn.Module) -> str | None:
    """Return the prior layout of `network`'s wrapped parts, or None if it has none.

    If the parts differ, their layouts are joined by commas.
    """
    layouts = [part.prior_layout for part in _find_wrapped_parts(network)]
    return ",".join(layouts if len(set(layouts)) > 1 else layouts[:1]) or None


def set_prior_layout(network: nn.Module, layout: str) -> None:
    """Give `network`'s wrapped parts the `layout` that `get_prior_layout` returned, in place.

    A prior whose layout changes is initialized again. The RNG state is preserved.
    """
    for part, part_layout in zip(_find_wrapped_parts(network), cycle(layout.split(","))):
        part.replace_prior(part_layout)


class WrappedNetwork(EncoderDecoder):
    """An encoder and a decoder with a prototype prior between them; see `wrap_pix2vox`."""

    adapter: PrototypeAdapter  # in the channelwise layout
    prior: PrototypeAttention  # with `projection`, in the flattened layout
    projection: nn.Linear

    def __init__(
        self,
        parts: Mapping[str, Any],
        query_points: Tensor | None,
        convention: CallingConvention,
        preprocessing: Preprocessing,
        bank: PrototypeBank | None,
        channel_dim: int | None,
        embed_dim: int | None,
        num_heads: int,
    ) -> None:
        super().__init__(parts, query_points, convention, preprocessing.size)
        self.preprocessing, self.embed_dim, self.num_heads = preprocessing, embed_dim, num_heads
        self.channel_dim = self._resolve_channel_dim(channel_dim)
        if bank is None:
            validate_encoder_resolution(self.resolution, "decoder: its grids")
            bank = UnfittedPrototypeBank(self.resolution)
        self.prior_layout = self._choose_prior_layout() if channel_dim is None else CHANNELWISE
        device = next((weight.device for weight in self.parameters()), torch.device("cpu"))
        for name, module in self._build_prior(self.prior_layout, copy.deepcopy(bank)).items():
            self.add_module(name, module.to(device))

    def forward(self, images: Tensor, categories: Tensor | None = None) -> Tensor:
        """Predict occupancy logits.

        Args:
            images: Normalized RGB images `(B, 3, H, W)`, or `(B, V, 3, H, W)` for V views.
            categories: `(B,)` indices. With -1 or None, the prior attends over all prototypes.

        Returns:
            Logits `(B, N, N, N)`, or `(B, V, N, N, N)` if V > 1 and no part merges the views.
        """
        if images.ndim not in (4, 5) or images.shape[-3] != 3:
            raise InputError(
                f"images: got shape {tuple(images.shape)}; expected (B, 3, H, W) or (B, V, 3, H, W)"
            )
        encoder_output, features = self.encode_images(images)
        has_views = images.ndim == 5
        if has_views and categories is not None and features.shape[0] != images.shape[0]:
            categories = torch.as_tensor(categories).repeat_interleave(images.shape[1])
        logits = self.decode_logits(encoder_output, self._add_prior(features, categories))
        if has_views and logits.shape[0] != images.shape[0]:
            return logits.unflatten(0, images.shape[:2])
        return logits

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, except that frozen batch norms keep their running statistics."""
        super().train(mode)
        for parent in self.modules():
            for norm in (child for child in parent.children() if hasattr(child, "running_mean")):
                # A conditional batch norm has no weights: its parent computes the scale and shift.
                weights = list(norm.parameters())[:1] or list(parent.parameters())
                if weights and not any(weight.requires_grad for weight in weights):
                    norm.eval()
        return self

    def replace_prior(self, layout: str) -> None:
        """Replace the prior with a new one of `layout`, unless it has that layout already."""
        if layout not in _PRIOR_MODULE_NAMES:
            raise InputError(
                f"prior_layout: got {layout!r}; expected one of {list(_PRIOR_MODULE_NAMES)}"
            )
        if layout == self.prior_layout:
            return
        names = _PRIOR_MODULE_NAMES[self.prior_layout]
        previous = nn.ModuleList(map(self.get_submodule, names))
        bank = next(module for module in previous.modules() if isinstance(module, PrototypeBank))
        with preserve_rng_state():
            prior = self._build_prior(layout, bank).train(self.training)
        # Both layouts have the same parameters in other shapes. Reusing the objects keeps their
        # device and `requires_grad`, and an optimizer that was created before loading stays valid.
        pairs = zip(previous.parameters(), list(prior.named_parameters()), strict=True)
        for parameter, (name, initial) in pairs:
            parameter.grad, parameter.data = None, initial.data.to(parameter)
            owner, _, attribute = name.rpartition(".")
            prior.get_submodule(owner).register_parameter(attribute, parameter)
        for name in names:
            delattr(self, name)
        for name, module in prior.items():
            self.add_module(name, module)
        self.prior_layout = layout

    @property
    def _view_shape(self) -> torch.Size:
        """The shape of one view's features, without the batch and view axes."""
        shape = self.feature_shape
        # A `feature_merger` may keep the axis, and an encoder that takes both inputs may add it.
        takes_views = self.accepts_views or self.feature_merger is not None
        has_view_axis = takes_views and len(shape) > 1 and shape[0] == 1
        return shape[1:] if has_view_axis else shape

    def _resolve_channel_dim(self, channel_dim: int | None) -> int:
        """Return the channel axis as a negative index, which holds for any number of views."""
        if channel_dim is None:
            shape = self._view_shape
            # Where H == W == C the shape is ambiguous, but timm declares the order of the axes.
            is_nhwc = getattr(self.encoder, "output_fmt", None) == "NHWC"
            is_square_map = len(shape) == 3 and shape[0] == shape[1]
            is_channels_last_map = is_square_map and (shape[1] != shape[2] or is_nhwc)
            return -1 if len(shape) <= 2 or is_channels_last_map else -len(shape)
        ndim = len(self.feature_shape) + 1
        if not -ndim < channel_dim < ndim or channel_dim % ndim < ndim - len(self._view_shape):
            raise InputError(
                f"channel_dim: got {channel_dim}; expected an axis of the features "
                f"(B, {', '.join(map(str, self.feature_shape))}) after the batch and view axes"
            )
        return channel_dim % ndim - ndim

    def _choose_prior_layout(self) -> str:
        """Return "flattened" for a small vector or channels-first map, else "channelwise".

        Pix2Vox-style decoders reshape the map into a volume, so they learn faster from a prior
        that sees the whole map and has an output for each of its elements.
        """
        shape = self._view_shape
        is_channels_first = self.channel_dim == -len(shape)
        is_small = shape.numel() <= _MAX_FLATTENED_FEATURES
        return (
            FLATTENED if is_channels_first and is_small and not self.feature_path else CHANNELWISE
        )

    def _build_prior(self, layout: str, bank: PrototypeBank) -> nn.ModuleDict:
        """Create the submodules of a prior that is initially the identity."""
        embed_dim = _DEFAULT_EMBED_DIMS[layout] if self.embed_dim is None else self.embed_dim
        options: dict[str, Any] = {
            "embed_dim": embed_dim,
            "num_heads": self.num_heads,
            "validate_args": False,
        }
        if layout == CHANNELWISE:
            channels = self.feature_shape[self.channel_dim]
            adapter = PrototypeAdapter(channels, bank, channel_dim=self.channel_dim, **options)
            return nn.ModuleDict({"adapter": adapter})
        width = self.feature_shape.numel()
        prior, projection = PrototypeAttention(width, bank, **options), nn.Linear(embed_dim, width)
        nn.init.zeros_(projection.weight)
        nn.init.zeros_(projection.bias)
        return nn.ModuleDict({"prior": prior, "projection": projection})

    def _add_prior(self, features: Tensor, categories: Tensor | None) -> Tensor:
        if self.prior_layout == CHANNELWISE:
            return self.adapter(features, categories)
        queries = features.flatten(1).unflatten(1, (-1, self.feature_shape.numel()))  # one per view
        return features + self.projection(self.prior(queries, categories)).view(features.shape)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Torch visits the submodules after this call, so they can still be replaced.
        for layout, names in _PRIOR_MODULE_NAMES.items():
            if any(key.startswith(f"{prefix}{names[0]}.") for key in state_dict):
                self.replace_prior(layout)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _find_wrapped_parts(network: nn.Module) -> list[WrappedNetwork]:
    return [module for module in network.modules() if isinstance(module, WrappedNetwork)]


def _validate_parts(parts: Mapping[str, Any]) -> None:
    for name, part in parts.items():
        is_omitted = part is None and name not in ("encoder", "decoder")
        is_function = callable(part) and not isinstance(part, type) and name != "encoder"
        if not (isinstance(part, nn.Module) or is_function or is_omitted):
            raise InputError(f"{name}: got {part!r:.80}; expected an instance of torch.nn.Module")


def _as_query_points(query_points: Tensor) -> Tensor:
    """Return a float32 copy of `query_points`, after checking that it is `(N, N, N, 3)`."""
    points = torch.as_tensor(query_points).detach().to(torch.float32, copy=True)
    if points.ndim != 4 or points.shape != (*points.shape[:1] * 3, 3):
        raise InputError(
            f"query_points: got shape {tuple(points.shape)}; expected (N, N, N, 3), the "
            "coordinates of each voxel"
        )
    return points
