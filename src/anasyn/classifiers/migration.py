"""Files of formats 1 and 2, brought up to today's. No other code knows their layout.

Those formats recorded no constants. The numbers here are the ones that their releases used, and
must never change.
"""

import math
from typing import Any

import torch
from torch import Tensor

Document = dict[str, Any]
Tensors = dict[str, Tensor]

LIKELIHOOD = {"target_length": 10.0, "noise": 0.002, "blur": 0.1, "min_blur": 1.5, "window": 0.25}
LIKELIHOOD |= {"smoothing": 0.0, "sharp_share": 1.0}
DECODER = {"features": 24, "hidden": 32, "warp_amount": 0.06}
ENCODER = {"encoder_channels": 32, "min_log_deviation": -3.0, "max_log_deviation": 0.5}
DISCRIMINATOR = {"discriminator_width": 64, "discriminator_weight": 4.0}
SEARCH = {
    "bank_dimensions": 64,
    "bank_kept_share": 0.9,
    "shortlist_factor": 1.45,
    "start_factor": None,
}
LIMITS = {"max_shortlist": 24, "beam_gap": 20.0, "linearised_groups": 100_000}
ABSENT = {"selector_size": 0, "graded_latents": False, "encoder_blocks": 0, "bank_growth": 0.0}
ABSENT |= {"two_stage": False}
UNUSED = {"key_length": 1.0, "blended_templates": 1, "template_rate": 1.0, "nominees": 1}
NETWORK = DECODER | ENCODER | DISCRIMINATOR | SEARCH | LIMITS | ABSENT | UNUSED


def migrated(header: Document, tensors: Tensors) -> tuple[Document, Tensors]:
    if header["format"] not in (1, 2):
        return header, tensors
    config = header["config"] | {"likelihood": header["config"].get("likelihood") or "pixels"}
    calibration = dict(header["calibration"])
    seen = {"seen": tensors.pop("seen")} if "seen" in tensors else {}
    scales = calibration.pop("scales")
    if header["method"] == "atlas":
        config["lens"] = "subspace"
        constants: Document = LIKELIHOOD | {"blur": 0.06, "window": 0.2}
        owners = {name: "lens" if name in ("mean", "axes") else "charts" for name in tensors}
        weights = {f"{owners[name]}.{name}": tensor for name, tensor in tensors.items()}
    else:
        config |= {"warp": config.get("warp") or 0, "exact_bank": config["descent"] == "adam"}
        constants = LIKELIHOOD | NETWORK | _layout(config, header["shape"], tensors)
        weights = {f"generator.{name}": tensor for name, tensor in tensors.items()}
        if header["method"] in ("abs", "eabs"):
            ones = [1.0] * len(header["classes"]["values"])
            weights["decision.scales"] = torch.tensor(ones if scales is None else scales).float()
    if header["method"] == "tree":
        config["beam"] = 1
    if scales is not None and "decision.scales" not in weights:
        raise ValueError("only abs and eabs have scales")
    header = {"preparation": {"fit": "stretch", "resample": "BILINEAR"}} | header
    header |= {"config": config, "constants": constants, "calibration": calibration}
    return header | {"held_out_by_position": True}, weights | seen


def _layout(config: Document, shape: Document, tensors: Tensors) -> Document:
    """What those releases chose from the number of groups. A shared layer's weight has two axes."""

    def is_shared(layer: str) -> bool:
        return f"{layer}.weight" in tensors and tensors[f"{layer}.weight"].ndim == 2

    has_encoder = "encoders.dense.weight" in tensors
    templates = is_shared("decoders.second") and len(tensors["decoders.second.bias"]) > 1
    return {
        "patch": max(2, math.ceil(max(shape["height"], shape["width"]) / 8)),
        "shared_features": is_shared("decoders.second"),
        "feature_bias_rate": 6.0 if templates and config["warp"] else 1.0,
        "has_encoder": has_encoder,
        "encoder_width": tensors["encoders.dense.weight"].shape[-1] if has_encoder else 1,
        "shared_head": is_shared("encoders.head"),
        "shared_discriminator": is_shared("discriminator.first"),
    }
