"""Each calling convention that `wrap_pix2vox` supports, against the unwrapped network."""

import copy
import random

import pytest
import timm
import torch
from torch import nn
from torch.distributions import Bernoulli
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import ssp3d
from ssp3d.models.pix2vox.wrapper import get_prior_layout, set_prior_layout
from ssp3d_layers import PrototypeAttention, PrototypeBank

RESOLUTION = 8
CUBE = (RESOLUTION,) * 3
AXES = [torch.linspace(-extent, extent, RESOLUTION) for extent in (0.5, 1, 2)]
QUERY_POINTS = torch.stack(torch.meshgrid(*AXES, indexing="ij"), dim=-1)


@pytest.fixture(autouse=True)
def seeded_rng():
    torch.manual_seed(0)


@pytest.fixture
def images(seeded_rng):
    return torch.randn(3, 3, 16, 16)


@pytest.fixture
def views(seeded_rng):
    return torch.randn(3, 2, 3, 16, 16)


class Lambda(nn.Module):
    """Calls `function(*modules, *inputs)`, with `modules` as submodules."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


class ImplicitDecoder(nn.Module):
    """A conditional batch norm on point features, and a latent code that is not used."""

    def __init__(self):
        super().__init__()
        self.embed, self.output = nn.Linear(3, 6), nn.Conv1d(6, 1, 1)
        self.norm, self.scale = nn.BatchNorm1d(6, affine=False), nn.Linear(4, 6)

    def forward(self, points, latent_code, condition):
        hidden = self.norm(self.embed(points).mT) * self.scale(condition)[..., None]
        return Bernoulli(logits=self.output(hidden.tanh())[:, 0])


def build_map_encoder():
    """Images `(B, 3, 16, 16)` to maps `(B, 4, 2, 2)`."""
    return nn.Conv2d(3, 4, 8, 8)


def build_token_encoder(patch_size=4):
    """Images to tokens `(B, T, 4)`."""
    return Lambda(lambda patch, x: patch(x).flatten(2).mT, nn.Conv2d(3, 4, patch_size, patch_size))


def build_multi_view_encoder(encoder):
    return Lambda(lambda f, views: torch.stack([f(x) for x in views.unbind(1)], 1), encoder)


def build_decoder(width=16, shape=CUBE):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(width, torch.Size(shape).numel()), nn.Unflatten(1, shape)
    )


def build_token_decoder(channels=4):
    return Lambda(lambda decode, tokens: decode(tokens.tanh().mean(1)), build_decoder(channels))


def build_bank():
    return PrototypeBank(torch.rand(4, *CUBE) > torch.rand(4, 1, 1, 1), [0, 0, 1, 1])


def wrap_parts(encoder, decoder, **options):
    options = {"image_size": 16, "embed_dim": 8, **options}
    return ssp3d.wrap_pix2vox(encoder, decoder, build_bank(), **options)


def count_parameters(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters())


def get_attention(model):
    return next(module for module in model.modules() if isinstance(module, PrototypeAttention))


def perturb_prior(model):
    """Replace the zero output weights of the prior, which are the model's last two parameters."""
    for weight in list(model.parameters())[-2:]:
        nn.init.normal_(weight)
    return model


def assert_prior_trains(model, inputs):
    """After one step has moved the zero projection, gradients reach the prototype encoder."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (model(inputs).sigmoid() - 1).square().mean().backward()
        optimizer.step()
    attention = get_attention(model)
    assert attention.value.weight.grad.any() and attention.query.weight.grad.any()


def test_prior_size_is_independent_of_token_count(images):
    sizes = set()
    for patch_size in 2, 4, 16:
        encoder, decoder = build_token_encoder(patch_size), build_token_decoder()
        model = wrap_parts(encoder, decoder)
        assert torch.equal(model(images), decoder(encoder(images)))
        sizes.add(count_parameters(model) - count_parameters(encoder, decoder))
    assert len(sizes) == 1
    assert_prior_trains(model, images)


@pytest.mark.parametrize("channels", [192, 768, 1280])
def test_default_prior_adds_under_four_million_parameters(channels):
    encoder = timm.create_model(
        "deit_tiny_patch16_224", num_classes=0, global_pool="", depth=0, embed_dim=channels
    )
    decoder = build_token_decoder(channels)
    model = ssp3d.wrap_pix2vox(encoder, decoder, PrototypeBank(torch.ones(1, 32, 32, 32)))
    assert count_parameters(model) - count_parameters(encoder, decoder) < 4_000_000


@pytest.mark.parametrize(
    ("shape", "channel_dim", "channels"),
    [
        ((36,), None, 36),
        ((9, 4), None, 4),
        ((4, 9), 1, 4),
        ((4, 3, 3), None, 36),  # a small map is flattened
        ((4, 3, 3), 1, 4),
        ((3, 3, 4), None, 4),
        ((3, 3, 4), 1, 3),
        ((6, 1, 2, 3), 1, 6),
    ],
)
@pytest.mark.parametrize("has_view_axis", [False, True])
def test_prior_attends_from_channel_axis(shape, channel_dim, channels, has_view_axis):
    encoder = nn.Sequential(nn.Conv2d(3, 36, 16), nn.Flatten(), nn.Unflatten(1, shape))
    if has_view_axis:
        encoder, channel_dim = build_multi_view_encoder(encoder), channel_dim and channel_dim + 1
    model = wrap_parts(encoder, build_decoder(36), channel_dim=channel_dim)
    assert get_attention(model).query_dim == channels


@pytest.mark.parametrize(("channels", "query_dim"), [(256, 256 * 8 * 8), (257, 257)])
def test_map_larger_than_that_of_pix2vox_gets_channelwise_prior(images, channels, query_dim):
    encoder = nn.Conv2d(3, channels, 2, 2)
    decoder = Lambda(lambda f, maps: f(maps.view(len(maps), 64, -1)), build_token_decoder(channels))
    model = wrap_parts(encoder, decoder)
    assert get_attention(model).query_dim == query_dim
    assert torch.equal(model(images), decoder(encoder(images)))


def test_prior_layout_round_trips_for_parts_that_differ():
    parts = (build_token_encoder(), build_token_decoder()), (build_map_encoder(), build_decoder())
    network = nn.ModuleList(wrap_parts(*pair) for pair in parts)
    layout = get_prior_layout(network)
    set_prior_layout(network, "flattened")
    assert [get_attention(part).query_dim for part in network] == [64, 16]
    set_prior_layout(network, layout)
    assert [get_attention(part).query_dim for part in network] == [4, 16]


@pytest.mark.parametrize("takes_whole_output", [False, True])
def test_wrap_accepts_hugging_face_output(images, takes_whole_output):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "image_size": 16, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    encoder, head = transformers.ViTModel(config).eval(), build_token_decoder()
    decoder = Lambda(lambda f, output: f(output.last_hidden_state), head)
    model = wrap_parts(encoder, decoder if takes_whole_output else head)
    assert torch.equal(model(images), decoder(encoder(pixel_values=images)))
    assert_prior_trains(model, images)


@pytest.mark.parametrize("feature_key", [(), "feature_maps"])
def test_wrap_accepts_hugging_face_backbone(images, feature_key):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    encoder = transformers.ResNetBackbone(config).eval()
    decoder = Lambda(lambda f, output: f(output.feature_maps[-1]), build_decoder(64))
    model = wrap_parts(encoder, decoder, feature_key=feature_key)
    assert torch.equal(model(images), decoder(encoder(images)))
    assert_prior_trains(model, images)


def test_channel_axis_of_cubic_feature_map_follows_timm_format(images):
    sizes = {"img_size": 16, "embed_dim": 4, "depths": (1,), "num_heads": (1,), "window_size": 2}
    encoder = timm.create_model(
        "swin_tiny_patch4_window7_224", features_only=True, out_indices=(0,), **sizes
    ).eval()
    model = wrap_parts(encoder, build_decoder(64))
    assert encoder(images)[0].shape == (3, 4, 4, 4) and model.adapter.channel_dim == -1


def test_feature_merger_that_keeps_view_axis_gets_prior_on_token_channels(views):
    encoder, decoder = build_token_encoder(), build_decoder(64)
    model = wrap_parts(encoder, decoder, feature_merger=lambda x: x.mean(1, keepdim=True))
    assert get_attention(model).query_dim == 4
    assert_prior_trains(model, views)


def compile_forward(module):
    module.forward = torch.compile(module.forward, backend="eager")
    return module


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "modify",
    [
        compile_forward,
        lambda module: torch.compile(module, backend="eager"),
        lambda module: prune.l1_unstructured(module, "weight", amount=0.5),
        nn.utils.weight_norm,
        parametrizations.weight_norm,
    ],
)
def test_training_leaves_compiled_or_reparametrized_original_unchanged(images, modify):
    encoder, decoder = build_map_encoder(), build_decoder()
    model = wrap_parts(modify(encoder), decoder)
    with torch.no_grad():
        assert_close(model(images), decoder(nn.Conv2d.forward(encoder, images)))
    assert_prior_trains(model, images)
    assert all(weight.grad is not None for weight in model.encoder.parameters())
    assert all(weight.grad is None for weight in encoder.parameters())


def test_weights_shared_between_parts_stay_shared():
    norm = nn.GroupNorm(1, 4)
    model = wrap_parts(
        nn.Sequential(build_map_encoder(), norm), nn.Sequential(norm, build_decoder())
    )
    assert model.encoder[1] is model.decoder[0] and model.encoder[1] is not norm


@pytest.mark.parametrize(
    "activation",
    [
        lambda x: nn.functional.interpolate(x.sigmoid(), scale_factor=2, mode="trilinear")[:, 0],
        lambda x: x.softmax(1)[:, 1],
        lambda x: (x[:, 0].tanh() + 1) / 2,
        lambda x: nn.functional.hardsigmoid(x[:, 0]),
    ],
)
def test_wrap_detects_probabilities_after_normalization_layer(images, activation):
    encoder, head = build_map_encoder(), build_decoder(16, (2, *CUBE))
    nn.init.normal_(head[1].weight, std=0.01)
    decoder = nn.Sequential(nn.GroupNorm(1, 4), head, Lambda(activation))
    assert_close(wrap_parts(encoder, decoder)(images).sigmoid(), decoder(encoder(images)))


def test_wrap_keeps_logits_in_unit_interval_after_hidden_activation(images):
    encoder, head = build_map_encoder(), build_decoder()
    nn.init.normal_(head[1].weight, std=0.01)
    nn.init.constant_(head[1].bias, 0.5)
    decoder = nn.Sequential(nn.Tanh(), head)
    assert torch.equal(wrap_parts(encoder, decoder)(images), decoder(encoder(images)))


def test_sigmoid_of_learned_grid_is_kept_for_batch_of_one(images):
    def decode(f, gate, features):
        return (f(features) * gate.weight.view(CUBE).sigmoid()).sigmoid()

    encoder, decoder = build_map_encoder(), Lambda(decode, build_decoder(), nn.Embedding(8, 64))
    assert_close(wrap_parts(encoder, decoder)(images[:1]).sigmoid(), decoder(encoder(images[:1])))


def test_wrap_passes_pixel_values_by_keyword(images):
    class Encoder(nn.Conv2d):
        def forward(self, input_ids=None, pixel_values=None):
            return {"pooled": super().forward(pixel_values), "ids": input_ids}

    encoder, decoder = Encoder(3, 4, 8, 8), build_decoder()
    model = wrap_parts(encoder, decoder, feature_key="pooled")
    assert torch.equal(model(images), decoder(encoder(pixel_values=images)["pooled"]))


def test_wrap_accepts_timm_feature_list(images):
    encoder = timm.create_model("test_resnet", features_only=True, out_indices=(1, 2)).eval()
    fine, coarse = encoder(images)
    fine_head, coarse_head = build_decoder(fine[0].numel()), build_decoder(coarse[0].numel())
    assert torch.equal(wrap_parts(encoder, coarse_head)(images), coarse_head(coarse))
    assert torch.equal(wrap_parts(encoder, fine_head, feature_key=0)(images), fine_head(fine))

    def decode_pyramid(fine_head, coarse_head, maps):
        return fine_head(maps[0]) + coarse_head(maps[1])

    decoder = Lambda(decode_pyramid, fine_head, coarse_head)
    model = wrap_parts(encoder, decoder)
    assert torch.equal(model(images), decoder([fine, coarse]))
    assert get_attention(model).query_dim == coarse.shape[1]
    assert_prior_trains(model, images)


def test_feature_key_selects_item_of_nested_containers(images):
    encoder = Lambda(lambda f, x: {"maps": (f(x), x)}, build_map_encoder())
    decoder = Lambda(lambda f, output: f(output["maps"][0]), build_decoder())
    model = wrap_parts(encoder, decoder, feature_key=("maps", 0))
    assert torch.equal(model(images), decoder(encoder(images)))
    assert_prior_trains(model, images)


def test_feature_merger_runs_before_prior_and_decoder(images, views):
    encoder = build_multi_view_encoder(build_token_encoder())
    merger = Lambda(lambda f, tokens: f(tokens.flatten(1, 2)), nn.Linear(4, 6))
    decoder = nn.Sequential(build_token_decoder(6), nn.Sigmoid())
    model = wrap_parts(encoder, decoder, feature_merger=merger)
    assert_close(model(views).sigmoid(), decoder(merger(encoder(views))))
    assert torch.equal(model(images).sigmoid(), decoder(merger(encoder(images[:, None]))))
    assert get_attention(model).query_dim == 6
    assert_prior_trains(model, views)


def test_feature_merger_merges_views_of_single_view_encoder(views):
    encoder, decoder = build_token_encoder(), build_token_decoder()
    model = wrap_parts(encoder, decoder, feature_merger=lambda tokens: tokens.mean(1))
    assert_close(model(views), decoder((encoder(views[:, 0]) + encoder(views[:, 1])) / 2))


@pytest.mark.parametrize("layout", ["channelwise", "flattened"])
def test_merger_averages_probabilities_of_views(views, layout):
    """With one view the output is a plain sigmoid; with two it must not become a mean of logits."""
    encoder = build_multi_view_encoder(build_map_encoder())
    decoder = build_multi_view_encoder(nn.Sequential(build_decoder(), nn.Sigmoid()))
    model = wrap_parts(encoder, decoder, merger=Lambda(lambda grids: grids.mean(1)), bgr=True)
    set_prior_layout(model, layout)
    assert_close(model(5 * views).sigmoid(), decoder(encoder(5 * views.flip(2))).mean(1))
    assert_prior_trains(model, views)


def test_encoder_with_optional_view_axis_receives_views(images, views):
    def encode(f, x):
        return f(x) if x.ndim == 4 else f(x.flatten(0, 1)).unflatten(0, x.shape[:2]).amax(1)

    encoder, decoder = Lambda(encode, build_map_encoder()), build_decoder()
    model = wrap_parts(encoder, decoder)
    for inputs in images, views:
        assert torch.equal(model(inputs), decoder(encoder(inputs)))


@pytest.mark.parametrize("has_view_axis", [False, True])
def test_unmerged_views_get_grids_conditioned_on_their_category(views, has_view_axis):
    parts = [build_map_encoder(), build_decoder()]
    model = wrap_parts(*map(build_multi_view_encoder, parts) if has_view_axis else parts)
    model, categories = perturb_prior(model), torch.tensor([0, 1, -1])
    expected = torch.stack([model(images, categories) for images in views.unbind(1)], dim=1)
    assert_close(model(views, categories), expected)
    assert not torch.allclose(model(views, categories.flip(0)), expected)


@pytest.mark.parametrize("occupied_channel", [0, 1])
@pytest.mark.parametrize("dim", [1, -1])
@pytest.mark.parametrize("activation", ["none", "softmax", "log_softmax", "sigmoid"])
def test_two_channels_give_logit_of_occupied_channel(images, occupied_channel, dim, activation):
    activations = {
        "none": nn.Identity(),
        "softmax": nn.Softmax(dim),
        "log_softmax": nn.LogSoftmax(dim),
        "sigmoid": nn.Sigmoid(),
    }
    encoder, head = build_map_encoder(), build_decoder(16, (2, *CUBE) if dim == 1 else (*CUBE, 2))
    decoder = nn.Sequential(head, activations[activation])
    model = wrap_parts(encoder, decoder, occupied_channel=occupied_channel)
    scores = head(encoder(images))
    expected = scores.sigmoid() if activation == "sigmoid" else scores.softmax(dim)
    assert_close(model(images).sigmoid(), expected.select(dim, occupied_channel))
    assert_prior_trains(model, images)


def test_returns_probabilities_overrides_detection(images):
    encoder = build_map_encoder()
    decoder = Lambda(lambda f, x: 0.5 + f(x).sin() / 10, build_decoder())
    expected = decoder(encoder(images))
    assert_close(
        wrap_parts(encoder, decoder, returns_probabilities=True)(images).sigmoid(), expected
    )
    decoder = nn.Sequential(build_decoder(), nn.Hardtanh(0, 1))
    model = wrap_parts(encoder, decoder, returns_probabilities=False)
    assert torch.equal(model(images), decoder(encoder(images)))


@pytest.mark.parametrize("trailing_shape", [(), (1,)])
def test_implicit_decoder_is_queried_at_each_voxel(images, trailing_shape):
    def decode(f, points, features):
        logits = points @ f(features.flatten(1))[..., None]
        return logits.view(*points.shape[:2], *trailing_shape).sigmoid()

    encoder, normal = build_map_encoder(), nn.Linear(16, 3)
    model = wrap_parts(encoder, Lambda(decode, normal), query_points=QUERY_POINTS)
    x, y, z = normal(encoder(images).flatten(1)).T[..., None, None, None]
    assert_close(model(images), x * AXES[0][:, None, None] + y * AXES[1][:, None] + z * AXES[2])
    assert_prior_trains(model, images)


def test_implicit_decoder_with_distribution_trains_and_reloads(
    images, tmp_path, make_tiny_fit_settings
):
    encoder, decoder = nn.Sequential(nn.Conv2d(3, 4, 16), nn.Flatten()), ImplicitDecoder()

    def build_model():
        return ssp3d.wrap_pix2vox(
            encoder,
            decoder,
            image_size=16,
            query_points=QUERY_POINTS,
            call_decoder=lambda decoder, points, features: decoder(points, None, features),
        )

    model, points = build_model(), QUERY_POINTS.view(1, -1, 3).expand(3, -1, -1)
    for is_training in False, True:
        expected = decoder.train(is_training)(points, None, encoder(images)).logits
        assert_close(model.train(is_training)(images).flatten(1), expected)

    items = [(torch.rand(3, 16, 16), torch.rand(CUBE) > 0.5) for _ in range(4)]
    settings = make_tiny_fit_settings(autoencoder_steps=1)
    ssp3d.fit(model, items, [image for image, _ in items], out=tmp_path, settings=settings)
    loaded = ssp3d.load(tmp_path, build_model(), device="cpu").copy_network()
    assert_close(loaded.eval()(images), model.cpu().eval()(images))
    assert not torch.equal(loaded.decoder.scale.weight, decoder.scale.weight)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_conditional_batch_norm_updates_statistics_unless_frozen(images, is_frozen):
    model = wrap_parts(
        nn.Sequential(nn.Conv2d(3, 4, 16), nn.Flatten()),
        ImplicitDecoder().requires_grad_(not is_frozen),
        query_points=QUERY_POINTS,
        call_decoder=lambda decoder, points, features: decoder(points, None, features),
    )
    assert_prior_trains(model.train(), images)
    assert model.decoder.norm.running_mean.any() != is_frozen


def test_wrap_preserves_modules_and_rng_state_of_stochastic_network(images):
    def add_noise(x):
        return x + torch.rand_like(x) + random.random()

    encoder = nn.Sequential(build_map_encoder(), nn.BatchNorm2d(4))
    decoder = nn.Sequential(build_decoder(), Lambda(add_noise), nn.Sigmoid())
    bank, state_dict = build_bank(), copy.deepcopy(encoder.state_dict())
    python_state, torch_states = random.getstate(), []
    for part in decoder[0], decoder:
        torch.manual_seed(1)
        model = ssp3d.wrap_pix2vox(encoder, part, bank, image_size=16)
        torch_states.append(torch.get_rng_state())
    assert torch.equal(*torch_states) and random.getstate() == python_state
    assert encoder.training and model.training
    assert_close(encoder.state_dict(), state_dict, atol=0, rtol=0)
    assert_close(model.encoder.state_dict(), state_dict, atol=0, rtol=0)
    nn.init.constant_(model.decoder[0][1].bias, 200)
    assert model(images).min() > 100  # the sigmoid was detected despite the noise


def test_load_state_dict_adopts_flattened_layout_and_keeps_optimizer(images):
    encoder, decoder = build_token_encoder(), build_token_decoder()
    source, model = (nn.Sequential(wrap_parts(encoder, decoder)) for _ in range(2))
    rng_state = torch.get_rng_state()
    set_prior_layout(source, "flattened")
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert [name for name, _ in source[0].named_children()][-2:] == ["prior", "projection"]
    assert source[0].projection.weight.shape == (16 * 4, 8)

    optimizer = torch.optim.SGD(model.parameters())
    assert get_prior_layout(model) == "channelwise" and get_prior_layout(encoder) is None
    model.load_state_dict(perturb_prior(source).state_dict())
    assert get_prior_layout(model) == "flattened"
    assert torch.equal(model(images), source(images))
    optimized = optimizer.param_groups[0]["params"]
    assert list(map(id, optimized)) == list(map(id, model.parameters()))

    with pytest.raises(ssp3d.InputError, match="'spiral'"):
        set_prior_layout(model, "spiral")


@pytest.mark.parametrize("name", ["encoder", "feature_merger", "decoder", "merger", "refiner"])
def test_error_names_failing_part_and_chains_its_exception(name):
    def raise_error(*inputs):
        raise KeyError("missing_setting")

    parts = {"encoder": build_map_encoder(), "decoder": build_decoder(), name: Lambda(raise_error)}
    with pytest.raises(ssp3d.InputError, match=f"^{name}: .*missing_setting") as raised:
        wrap_parts(**parts)
    assert isinstance(raised.value.__cause__, KeyError) and "image_size" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"encoder": nn.Conv2d}, "^encoder: .*Conv2d"),
        ({"encoder": Lambda(lambda x: (x, x))}, r"^encoder: .*\(2, 3, 16, 16\).*feature_key"),
        ({"encoder": Lambda(lambda x: {"a": x})}, "^encoder: .*'a'.*feature_key"),
        ({"encoder": Lambda(lambda x: x.transpose(0, -3))}, r"^encoder: .*\(3, 2, 16, 16\)"),
        ({"feature_key": 0}, "^feature_key: got 0"),
        ({"feature_merger": lambda x: x.mean(0)}, r"^feature_merger: .*\(1, 4, 2, 2\)"),
        ({"merger": Lambda(lambda grids: grids.mean(1))}, "^merger: .*view axis.*feature_merger"),
        ({"encoder": Lambda(lambda x: x.bfloat16())}, "^encoder: .*bfloat16"),
        ({"channel_dim": 0}, "^channel_dim: got 0"),
        ({"channel_dim": 4}, "^channel_dim: got 4"),
        ({"decoder": ImplicitDecoder()}, "^decoder: .*condition.*query_points"),
        ({"decoder": build_decoder(16, (2, *CUBE))}, r"\(2, 2, 8, 8, 8\).*occupied_channel"),
        ({"decoder": build_decoder(16, (8, 8, 9))}, r"\(2, 8, 8, 9\).*cubic"),
        ({"decoder": build_decoder(16, (100, 3))}, r"^decoder: .*\(2, 100, 3\)"),
        ({"decoder": Lambda(lambda x: {"grids": x})}, "^decoder: .*'grids'"),
        ({"occupied_channel": 1}, r"\(2, 8, 8, 8\).*occupied_channel"),
        ({"occupied_channel": 2}, "^occupied_channel: got 2"),
        ({"query_points": QUERY_POINTS.view(-1, 3)}, r"^query_points: .*\(512, 3\)"),
        ({"call_decoder": lambda _, x, other=build_decoder(): other(x)}, "Linear outside"),  # noqa: B008
        ({"decoder": build_decoder().forward}, "Linear outside"),
        (
            {
                "encoder": Lambda(lambda f, x: [f(x), x], build_map_encoder()),
                "decoder": Lambda(lambda f, maps: f(maps[0]), build_decoder()),
            },
            r"^feature_key: .*\[-1\]",
        ),
    ],
)
def test_wrap_rejects_unsupported_network(options, pattern):
    with pytest.raises(ssp3d.InputError, match=pattern) as raised:
        wrap_parts(**{"encoder": build_map_encoder(), "decoder": build_decoder(), **options})
    assert "image_size" not in str(raised.value)


def test_error_names_image_size_for_shape_mismatch():
    with pytest.raises(ssp3d.InputError, match=r"^decoder: .*\(2, 4, 4, 4\).*image_size=32"):
        wrap_parts(build_map_encoder(), build_decoder(), image_size=32)


def test_wrapped_network_exports_with_dynamic_batch_size(images):
    decoder = nn.Sequential(build_token_decoder(), nn.Sigmoid())
    model = perturb_prior(wrap_parts(build_token_encoder(), decoder)).eval()
    program = torch.export.export(model, (images,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert_close(program.module()(images[:2]), model(images[:2]))


def test_network_wrapped_in_inference_mode_trains(images):
    encoder, decoder = build_token_encoder(), build_token_decoder()
    with torch.inference_mode():
        model = wrap_parts(encoder, decoder)
    assert_prior_trains(model, images)
