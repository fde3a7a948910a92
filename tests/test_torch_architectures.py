"""Frozen stock architectures agree with their originals. `make test-long` installs the libraries."""

import pytest
import torch
from torch import nn

import convengine.torch as cet
from benchmarks.checks import calibrated
from benchmarks.export import find_torchvision
from convengine.torch.agreement import outputs_of

pytestmark = pytest.mark.usefixtures("quick_torch")

TIMM = {
    "resnet10t": {},
    "test_resnet": {},
    "test_efficientnet": {},
    "test_efficientnet_gn": {},
    "test_byobnet": {},
    "test_nfnet": {},
    "test_convnext": {"ls_init_value": 0.5},
    "convnextv2_atto": {"depths": (1, 1, 1, 1)},
    "tf_mobilenetv3_small_minimal_100": {},
    "lcnet_035": {},
    "regnetx_002": {},
    "resnetv2_18": {},
    "densenet121": {"block_config": (2, 2, 2, 2)},
    "ese_vovnet19b_slim_dw": {},
    "cs3darknet_focus_s": {},
    "resnest14d": {},
    "res2net50_26w_4s": {"layers": (1, 1, 1, 1)},
    "resnetblur18": {"layers": (1, 1, 1, 1)},
    "poolformer_s12": {},
}
SMALL = {"hidden_sizes": [16, 32], "depths": [1, 1]}
ATTENTION = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TRANSFORMERS = {
    "ConvNextModel": SMALL | {"num_stages": 2, "layer_scale_init_value": 0.5},
    "BitModel": SMALL
    | {
        "hidden_sizes": [32, 64],
        "embedding_size": 16,
        "num_groups": 4,
        "global_padding": "same",
        "embedding_dynamic_padding": True,
    },
    "Wav2Vec2Model": ATTENTION
    | {
        "conv_dim": [16] * 3,
        "conv_stride": [5, 2, 2],
        "conv_kernel": [10, 3, 2],
        "num_conv_pos_embeddings": 16,
        "num_conv_pos_embedding_groups": 2,
    },
    "MobileNetV1Model": {"depth_multiplier": 0.25},
    "MobileNetV2ForSemanticSegmentation": {"depth_multiplier": 0.25},
    "RegNetModel": SMALL | {"groups_width": 8},
    "SegformerForSemanticSegmentation": SMALL
    | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "decoder_hidden_size": 16},
    "Dinov2Model": ATTENTION | {"image_size": 32, "patch_size": 8},
    "SpeechT5HifiGan": {
        "model_in_dim": 8,
        "upsample_initial_channel": 16,
        "upsample_rates": [4, 2],
        "upsample_kernel_sizes": [8, 4],
        "resblock_kernel_sizes": [3],
        "resblock_dilation_sizes": [[1, 3]],
        "initializer_range": 0.2,
    },
}
SHAPES = {"Wav2Vec2Model": [(2, 400), (2, 731)], "SpeechT5HifiGan": [(2, 9, 8), (2, 14, 8)]}
IMAGES = [(2, 3, 64, 64), (2, 3, 96, 80)]
BLOCKS = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}


def library(name):
    if name in ("timm", "torchvision"):
        find_torchvision()
    return pytest.importorskip(name)


def assert_freezes(model, shapes=IMAGES, method="forward", arguments=lambda x: (x,)):
    """Every convolution must be in a graph, and the result must depend on the input."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.min() == parameter.max():  # A zero at a branch's end would hide the branch.
                parameter.add_(0.2 * torch.rand_like(parameter))

    class Caller(nn.Sequential):
        def forward(self, x):
            return getattr(self[0], method)(*arguments(x))

    calibrated(Caller(model), torch.randn(4, *shapes[0][1:]))
    frozen = cet.freeze(model, arguments(torch.randn(shapes[0])), method=method)
    for shape in shapes * 2:
        x, other = torch.randn(shape), 2 * torch.randn(shape) + 1
        with torch.no_grad():
            found, expected, far = (
                outputs_of(Caller(m)(each)) for m, each in ((frozen, x), (model, x), (model, other))
            )
        assert found.keys() == expected.keys()
        for path, y in expected.items():
            spread = float((y.double() - far[path].double()).abs().max())
            torch.testing.assert_close(found[path], y, rtol=0, atol=2e-3 * spread)
        assert any(not torch.equal(y, far[path]) for path, y in expected.items())
    visits = [visit for visit in getattr(frozen, method).__self__.trip.visits if visit.folded]
    assert any(visit.folded.runs for visit in visits)
    assert not [reason for visit in visits for name, reason in visit.folded.left if name == "convolution"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.long] * (index not in (0, 2)))
        for index, name in enumerate(TRANSFORMERS)
    ],
)
@pytest.mark.sampled(2)
def test_transformers(name):
    kind = getattr(library("transformers"), name)
    assert_freezes(kind(kind.config_class(**TRANSFORMERS[name])), SHAPES.get(name, IMAGES))


@pytest.mark.long
def test_detr():
    transformers = library("transformers")
    backbone = transformers.ResNetConfig(**SMALL, embedding_size=8, out_features=["stage2"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 5, "init_std": 0.2}
    assert_freezes(
        transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, **sizes))
    )


@pytest.mark.long
@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    assert_freezes(library("timm").create_model(name, num_classes=10, **TIMM[name]))


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet18", {}),
        ("squeezenet1_1", {}),
        ("shufflenet_v2_x0_5", {}),
        ("mnasnet0_5", {}),
        ("googlenet", {"aux_logits": False, "init_weights": False, "transform_input": True}),
        ("lraspp_mobilenet_v3_large", {"weights_backbone": None}),
    ],
)
def test_torchvision(name, options):
    assert_freezes(library("torchvision").models.get_model(name, **options))


@pytest.mark.long
@pytest.mark.parametrize("name", ["RetinaNet", "FCOS"])
def test_torchvisions_detectors(name, monkeypatch):
    """The build that fits the tests' PyTorch has no `nms`, so the five best boxes stand in for its choice."""
    torchvision = library("torchvision")
    detection = torchvision.models.detection
    monkeypatch.setattr(
        torchvision.ops.boxes, "batched_nms", lambda boxes, scores, *_: scores.topk(5).indices
    )
    resnet = torchvision.models.ResNet(
        torchvision.models.resnet.BasicBlock, [1] * 4, norm_layer=torchvision.ops.FrozenBatchNorm2d
    )
    extra = torchvision.ops.feature_pyramid_network.LastLevelP6P7(64, 64)
    levels = {"layer2": "0", "layer3": "1", "layer4": "2"}
    backbone = detection.backbone_utils.BackboneWithFPN(resnet, levels, [128, 256, 512], 64, extra)
    model = getattr(detection, name)(backbone, 3, min_size=128, max_size=192, score_thresh=0)
    for layer in model.head.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_uniform_(layer.weight, 1)
    assert_freezes(model, [(1, 3, 64, 64), (1, 3, 96, 80)], arguments=lambda x: ([x[0]],))


@pytest.mark.long
@pytest.mark.parametrize("method", ["encode", "decode"])
def test_an_autoencoder_from_diffusers(method):
    kinds = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = library("diffusers").AutoencoderKL(**BLOCKS, **kinds, latent_channels=3)
    assert_freezes(model, [(2, 3, 16, 16), (2, 3, 24, 20)], method)


@pytest.mark.long
def test_a_tiny_autoencoder_from_diffusers():
    blocks = {f"{side}_block_out_channels": (8, 8) for side in ("encoder", "decoder")}
    model = library("diffusers").AutoencoderTiny(
        **blocks, num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1), latent_channels=3
    )
    assert_freezes(model, [(2, 3, 16, 16), (2, 3, 24, 20)], "decode")


@pytest.mark.long
def test_a_denoiser_from_diffusers():
    kinds = {
        "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
        "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
    }
    model = library("diffusers").UNet2DModel(**BLOCKS, **kinds)
    assert_freezes(model, [(2, 3, 16, 16), (2, 3, 24, 20)], arguments=lambda x: (x, torch.tensor([7])))
