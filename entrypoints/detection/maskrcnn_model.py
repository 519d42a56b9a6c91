"""torchvision's Mask R-CNN on a ResNet FPN, sized by the config, and its inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map
from torchvision import models
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms.v2 import functional as F

from detection.backbones import load_backbone
from detection.coco import Sample
from detection.maskrcnn_config import Config

Target = dict[str, torch.Tensor]


class Detector(MaskRCNN):
    """Takes a list of uint8 images. Gives the five losses in training, and else each image's detections."""

    def __init__(self, config: Config, categories: int, backbone_weights: str) -> None:
        channels, hidden = config["MODEL.BACKBONE.OUT_CHANNELS"], config["MODEL.ROI_BOX_HEAD.MLP_HEAD_DIM"]
        mask_layers = config["MODEL.ROI_MASK_HEAD.CONV_LAYERS"]
        sizes = tuple((size,) for size in config["MODEL.RPN.ANCHOR_SIZES"])
        super().__init__(
            _pyramid(config, backbone_weights),
            rpn_anchor_generator=AnchorGenerator(sizes, ((0.5, 1.0, 2.0),) * len(sizes)),
            rpn_batch_size_per_image=config["MODEL.RPN.BATCH_SIZE_PER_IMAGE"],
            rpn_pre_nms_top_n_train=config["MODEL.RPN.PRE_NMS_TOP_N_TRAIN"],
            rpn_pre_nms_top_n_test=config["MODEL.RPN.PRE_NMS_TOP_N_TEST"],
            rpn_post_nms_top_n_train=config["MODEL.RPN.POST_NMS_TOP_N_TRAIN"],
            rpn_post_nms_top_n_test=config["MODEL.RPN.POST_NMS_TOP_N_TEST"],
            box_head=TwoMLPHead(channels * 7 * 7, hidden),
            box_predictor=FastRCNNPredictor(hidden, categories + 1),
            box_batch_size_per_image=config["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE"],
            box_score_thresh=config["MODEL.ROI_HEADS.SCORE_THRESH"],
            box_nms_thresh=config["MODEL.ROI_HEADS.NMS"],
            box_detections_per_img=config["MODEL.ROI_HEADS.DETECTIONS_PER_IMG"],
            mask_head=MaskRCNNHeads(channels, mask_layers, dilation=1),
            mask_predictor=MaskRCNNPredictor(mask_layers[-1], mask_layers[-1], categories + 1),
        )
        self._train_sizes = config["INPUT.MIN_SIZE_TRAIN"], config["INPUT.MAX_SIZE_TRAIN"]
        self._test_sizes = (config["INPUT.MIN_SIZE_TEST"],), config["INPUT.MAX_SIZE_TEST"]
        # torchvision computes anchors and boxes in the dtype of these outputs, and in bfloat16 a coordinate past 1024
        # is a multiple of 8.
        for part in (self.backbone, self.rpn.head, self.roi_heads.box_predictor, self.roi_heads.mask_predictor):
            part.register_forward_hook(_to_float32)

    def forward(self, images: list[torch.Tensor], targets: list[Target] | None = None) -> Any:
        self.transform.min_size, self.transform.max_size = self._train_sizes if self.training else self._test_sizes
        return super().forward([image / 255 for image in images], targets)


def _to_float32(module: nn.Module, inputs: Any, output: Any) -> Any:
    return tree_map(torch.Tensor.float, output)


def _pyramid(config: Config, weights: str) -> BackboneWithFPN:
    name = config["MODEL.BACKBONE.NAME"]
    # Frozen whatever the weights: a device's few images give poor statistics, and a checkpoint must fit either way.
    resnet = models.get_model(name, norm_layer=FrozenBatchNorm2d)
    stages = [resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4]
    closing_norms = [[getattr(block, "bn3", block.bn2) for block in stage] for stage in stages]
    if weights == "random":
        # With nothing to normalise it, each block would double the variance.
        for norms in closing_norms:
            for norm in norms:
                norm.weight.fill_(0.25)
    else:
        load_backbone(resnet, name, weights)
    for part in [resnet.conv1, *stages][: config["MODEL.BACKBONE.FREEZE_CONV_BODY_AT"]]:
        part.requires_grad_(False)
    return BackboneWithFPN(
        resnet,
        return_layers={f"layer{index + 1}": str(index) for index in range(4)},
        in_channels_list=[len(norms[0].weight) for norms in closing_norms],
        out_channels=config["MODEL.BACKBONE.OUT_CHANNELS"],
    )


def training_input(sample: Sample, flip_chance: float) -> tuple[torch.Tensor, Target]:
    """The image and its targets, mirrored by chance. The model resizes them, on the device."""
    image, boxes, masks = F.pil_to_tensor(sample.image), sample.boxes, sample.masks
    assert masks is not None
    if torch.rand(()) < flip_chance:
        left, top, right, bottom = boxes.unbind(1)
        boxes = torch.stack([sample.image.width - right, top, sample.image.width - left, bottom], dim=1)
        image, masks = image.flip(-1), masks.flip(-1)
    return image, {"boxes": boxes, "labels": sample.labels, "masks": masks}


def evaluation_input(sample: Sample) -> tuple[torch.Tensor, int]:
    return F.pil_to_tensor(sample.image), sample.image_id


def as_lists(pairs: list[tuple[Any, Any]]) -> tuple[list[Any], list[Any]]:
    """Collates images of different sizes."""
    return [first for first, _ in pairs], [second for _, second in pairs]
