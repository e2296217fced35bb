"""For each model with a shard plan, jobs whose tokens 2, 3 and 4 ranks divide unevenly."""

from dataclasses import dataclass, field

import torch
from comfy.nested_tensor import NestedTensor

from slipstream.harness.demo.sampling import random_text

from ..patches import FixedControl, seeded
from ..zoo import TEXT, WIDTH, ZOO, specimen_model


@dataclass(frozen=True)
class Job:
    model: str  # in the zoo
    what: str = "text"
    conditioning: dict = field(default_factory=dict)
    size: tuple[int, int, int] = (5, 10, 14)  # frames, where the model has any
    kept: tuple[slice, ...] | None = None  # of the latent's last three axes, as a start frame is
    cfg: float = 2.0  # 1 where ComfyUI itself fails on a batch

    def __str__(self):
        return f"{self.model}: {self.what}"

    def keywords(self):
        """For `sample`."""
        form, audio = specimen_model(self.model).model.latent_format, ZOO[self.model].audio
        latent = seeded(1, form.latent_channels, *self.size[-form.latent_dimensions :])
        if self.model == "MiniMax H3":  # its format counts the audio's channels
            latent = latent[:, :24]
        keywords = {"latent": NestedTensor((latent, torch.zeros(audio))) if audio else latent}
        if self.kept:
            keywords["noise_mask"] = mask = torch.ones_like(latent[:, :1])
            mask[(..., *self.kept)] = 0
        texts = [random_text(seed, 7, **self.conditioning) for seed in (1, 2)]
        return keywords | {"positive": texts[0], "negative": texts[1]}


def references(*shapes, method=None):
    latents = [seeded(1, *shape, seed=index) for index, shape in enumerate(shapes)]
    return {"reference_latents": latents} | ({"reference_latents_method": method} if method else {})


ZERO = "index_timestep_zero"
ONE, SMALL, FIRST_FRAME = (1, 10, 14), (5, 5, 7), (slice(1), slice(None), slice(None))
TEXT_MASK = {"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 0, 0]])}
REGIONS = {"attention_mask": seeded(1, 42, 42) * 3, "attention_mask_img_shape": (5, 7)}
CONTROL = {"control": FixedControl(WIDTH)}
GUIDE = {
    "keyframe_idxs": seeded(1, 3, 35, 2).abs().mul(20).long(),
    "guide_attention_entries": [{"pre_filter_count": 35, "strength": 0.4, "pixel_mask": None}],
}
LAST_FRAME = (slice(-1, None), slice(None), slice(None))
KEYFRAME = {
    "minimax_keyframes": [{"resolved_frame_index": 0, "latent": seeded(1, 24, *ONE)}],
    "minimax_token_tags": torch.tensor([1, 1, 0, 0, 0, 1, 1]),
}
H3_REFERENCES = {
    "minimax_refs": [
        {"kind": "image", "latent_h": 6, "latent_w": 6, "latent": seeded(1, 24, 1, 6, 6)},
        {"kind": "audio", "ref_audio_t": 3, "audio_latent": seeded(1, 32, 2, 3)},
    ]
}
VIDEO, FRAME = seeded(1, 16, 5, 10, 14), references((16, *ONE))
POSE = {"pose_video_latent": seeded(1, 16, 5, 4, 6)}

JOBS = [
    Job("FLUX.1 dev, schnell, Fill", "ControlNet", CONTROL),
    Job("FLUX.1 dev, schnell, Fill", "attention mask", REGIONS),
    Job("FLUX.1 Kontext", "reference", references((16, 6, 10))),
    Job("FLUX.2", "references", references((128, 4, 4), (128, 3, 5)), SMALL),
    Job("FLUX.2", ZERO, references((128, 4, 4), (128, 3, 5), method=ZERO), SMALL, cfg=1),
    Job("Chroma", "ControlNet", CONTROL),
    Job("Chroma Radiance"),
    Job("Qwen-Image", "text mask, ControlNet", TEXT_MASK | CONTROL, ONE),
    Job("Qwen-Image-Edit", ZERO, references((16, 1, 8, 8), (16, 1, 4, 4), method=ZERO), ONE),
    Job("HunyuanVideo", "text mask", TEXT_MASK, cfg=1),
    Job("HunyuanVideo", "reference", {"ref_latent": seeded(1, 16, 1, 6, 4)}, cfg=1),
    Job("HunyuanVideo I2V", "start frame", {"guiding_frame_index": 0}),
    Job("LTX-Video", "start frame", TEXT_MASK, SMALL, FIRST_FRAME),
    Job("LTX-Video", "guide", TEXT_MASK | GUIDE, SMALL, LAST_FRAME),
    Job("LTX-2", size=SMALL),
    Job("LTX-2", "start frame", {}, SMALL, FIRST_FRAME),
    Job("LTX-2", "inpainting", {}, SMALL, (slice(None), slice(2), slice(3))),
    Job("LTX-2", "guide", GUIDE, SMALL, LAST_FRAME),
    Job("MiniMax H3", "start frame", KEYFRAME),
    Job("MiniMax H3", "references", H3_REFERENCES),
    Job("Krea 2", "text", {}, (1, 10, 12)),
    Job("Krea 2", ZERO, references((16, 1, 10, 10), method=ZERO), ONE),
    Job("Lumina2", "text", {}, (1, 10, 12)),
    Job("Z-Image"),
    Job(
        "Z-Image",
        "references",
        references((16, 6, 6)) | {"reference_latents_text_embeds": [seeded(1, 4, TEXT)]},
    ),
    Job("Wan 2.1 and 2.2 T2V, I2V, 5B"),
    Job("Wan VACE", "control video", {"vace_frames": [seeded(1, 32, 5, 10, 14)]}),
    Job("Wan Fun Camera", "camera", {"camera_conditions": seeded(1, 24, 5, 80, 112)}),
    Job(
        "Wan S2V",
        "audio, reference",
        references((16, 1, 10, 14)) | {"audio_embed": seeded(1, 25, 16, 4)},
        ONE,
    ),
    Job(
        "Wan S2V",
        "audio, motion",
        FRAME | {"audio_embed": seeded(1, 25, 16, 20), "reference_motion": seeded(1, 16, 19, 8, 8)},
    ),
    Job("Wan HuMo", "audio, reference", FRAME | {"audio_embed": seeded(1, 5, 8, 5, 1280)}),
    Job(
        "Wan Animate",
        "pose, face",
        {"pose_video_latent": VIDEO, "face_video_pixels": seeded(1, 3, 13, 16, 16)},
    ),
    Job("Wan SCAIL", "pose, reference", FRAME | POSE),
    Job("Wan SCAIL-2", "pose, reference", FRAME | POSE),
    Job("WanDancer", "music", {"audio_embed": seeded(1, 20, 35)}, (5, 4, 8)),
]
