"""The example workflows: their nodes, links and notes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from critic_core.kontext import checkpoint

HUB_URL = "https://huggingface.co"


class Model(NamedTuple):
    directory: str
    repository: str
    path: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def url(self) -> str:
        return f"{HUB_URL}/{self.repository}/resolve/main/{self.path}"


KONTEXT = Model(
    "diffusion_models",
    "Comfy-Org/flux1-kontext-dev_ComfyUI",
    "split_files/diffusion_models/flux1-dev-kontext_fp8_scaled.safetensors",
)
CLIP_L = Model("text_encoders", "comfyanonymous/flux_text_encoders", "clip_l.safetensors")
T5 = Model("text_encoders", "comfyanonymous/flux_text_encoders", "t5xxl_fp16.safetensors")
VAE = Model("vae", "Comfy-Org/Lumina_Image_2.0_Repackaged", "split_files/vae/ae.safetensors")
LORA = Model("loras", checkpoint.REPOSITORY, checkpoint.LORA_FILE)
ENCODER = Model("loras", checkpoint.REPOSITORY, checkpoint.ENCODER_FILE)
KLEIN = Model("diffusion_models", "Comfy-Org/flux2-klein", "split_files/diffusion_models/flux-2-klein-4b.safetensors")
QWEN = Model("text_encoders", "Comfy-Org/flux2-klein", "split_files/text_encoders/qwen_3_4b.safetensors")
FLUX2_VAE = Model("vae", "Comfy-Org/flux2-dev", "split_files/vae/flux2-vae.safetensors")


class Link(NamedTuple):
    node_key: str
    output_index: int = 0


class Node:
    """Links refer to a node by `key`. An input is a Link, a Model or a widget's value."""

    def __init__(
        self,
        key: str,
        class_type: str,
        title: str | None = None,
        min_size: tuple[int, int] = (270, 0),
        **inputs: object,
    ) -> None:
        self.key = key
        self.class_type = class_type
        self.title = title
        self.min_size = min_size
        self.inputs = inputs

    @property
    def models(self) -> list[Model]:
        return [value for value in self.inputs.values() if isinstance(value, Model)]


@dataclass(frozen=True)
class Design:
    """The initial view shows `input_nodes`, the review, the note and the result. `pipeline` lies below, in columns."""

    name: str
    title: str
    note: str
    input_nodes: list[Node]
    pipeline: list[list[Node]]
    review: Node

    @property
    def models(self) -> list[Model]:
        return [model for column in self.pipeline for node in column for model in node.models]


def create_image_loader(key: str, title: str, file_name: str) -> Node:
    return Node(key, "LoadImage", title, (260, 390), image=f"imagecritic_{file_name}")


def create_prompt(text: str, min_size: tuple[int, int] = (270, 170)) -> Node:
    return Node("prompt", "CLIPTextEncode", "Prompt", min_size, clip=Link("clip"), text=text)


def create_plain_sampler(conditioning: Link, latent: Link, output_key: str) -> list[Node]:
    """Return the nodes that sample Kontext without the critic's LoRA."""
    settings = {"seed": 0, "steps": 20, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"}
    links = {"model": Link("kontext"), "positive": Link("guided"), "negative": Link("prompt"), "latent_image": latent}
    return [
        Node("guided", "FluxGuidance", conditioning=conditioning, guidance=2.5),
        Node("sampler", "KSampler", None, (270, 460), **links, **settings),
        Node(output_key, "VAEDecode", samples=Link("sampler"), vae=Link("vae")),
    ]


def create_reference_latent(key: str, pixels: Link, conditioning: Link) -> list[Node]:
    """Return the nodes that add an image to Kontext's conditioning."""
    return [
        Node(f"{key} latent", "VAEEncode", pixels=pixels, vae=Link("vae")),
        Node(key, "ReferenceLatent", conditioning=conditioning, latent=Link(f"{key} latent")),
    ]


GENERATED = create_image_loader("generated", "Generated picture", "generated.png")
REFERENCE = create_image_loader("reference", "Reference photo", "reference.jpg")
IMAGE_LINKS: dict[str, Any] = {
    "image": Link("generated"),
    "reference": Link("reference"),
    "reference_mask": Link("reference", 1),
}
LOADED_IMAGE_LINKS: dict[str, Any] = IMAGE_LINKS | {"image_mask": Link("generated", 1)}
DETECT = Node("detect", "InconsistencyDetect", None, **LOADED_IMAGE_LINKS)
REVIEW = Node("review", "CriticReview", None, (900, 840), findings=Link("detect"))
AGENT_REVIEW = Node("review", "CriticReview", None, REVIEW.min_size)
AGENT_LINKS: dict[str, Any] = LOADED_IMAGE_LINKS | {"decisions": Link("review", 1)}
FIND = Node("find", "ReferenceFind", findings=Link("review"))
TRANSFER = Node("patches", "DetailTransfer", crops=Link("find"))
COMPOSITE = Node("composite", "PatchComposite", crops=Link("find"), patches=Link("patches"))
VERIFY = Node("result", "CriticVerify", crops=Link("find"), edited=Link("composite"))
SAVE = Node("save", "SaveImage", "Result", (320, 350), images=Link("result"), filename_prefix="ImageCritic")
REPORT = Node("report", "PreviewAny", "Report", (320, 300), source=Link("result", 2))

KONTEXT_LOADERS = [
    Node("kontext", "UNETLoader", unet_name=KONTEXT),
    Node("clip", "DualCLIPLoader", clip_name1=CLIP_L, clip_name2=T5, type="flux"),
    Node("vae", "VAELoader", vae_name=VAE),
]
KLEIN_LOADERS = [
    Node("model", "UNETLoader", unet_name=KLEIN),
    Node("clip", "CLIPLoader", clip_name=QWEN, type="flux2"),
    Node("vae", "VAELoader", vae_name=FLUX2_VAE),
]
KLEIN_LINKS: dict[str, Any] = {node.key: Link(node.key) for node in KLEIN_LOADERS}
CRITIC = Node("critic", "LoadCriticLoRA", model=Link("kontext"), lora_name=LORA, detail_encoder_name=ENCODER)
ENCODE = Node(
    "encode", "DetailEncode", crops=Link("find"), clip=Link("clip"), vae=Link("vae"), detail_encoder=Link("critic", 1)
)
CORRECT = Node("patches", "CriticCorrect", encoded=Link("encode"), model=Link("critic"), vae=Link("vae"))

DESIGNS = [
    Design(
        "quick_fix",
        "Quick fix",
        """Press **Run**. A sample is loaded, and no diffusion weights are needed. The first run downloads about 120 MB
of small models.

Then load your own **generated picture**, and a **reference photo** of the real product at full resolution.

Reject, accept or add regions in **Critic Review**, and press **Run** again.

The nodes that do the work are below.""",
        [GENERATED, REFERENCE],
        [[DETECT], [FIND, TRANSFER], [COMPOSITE, VERIFY]],
        REVIEW,
    ),
    Design(
        "critic",
        "The critic",
        """The paper's corrector redraws each defect with FLUX.1 Kontext and the critic's LoRA. Its models and nodes are
below.

Set **tag** on Detail Encode to what the product is, such as `bottle`. Another **seed** gives another attempt.

An image without defects loads no large model.""",
        [GENERATED, REFERENCE],
        [KONTEXT_LOADERS, [DETECT], [FIND, CRITIC], [ENCODE, CORRECT], [COMPOSITE, VERIFY]],
        REVIEW,
    ),
    Design(
        "generate_then_critic",
        "Generate, then correct",
        """Kontext puts the product into the scene that the **prompt** describes. The critic then corrects its details.

Both use one loaded model: the critic's LoRA does not modify it. The models and nodes are below.""",
        [
            create_prompt("Put this tin on a kitchen shelf in morning light. Keep its label as it is.", (260, 390)),
            REFERENCE,
        ],
        [
            KONTEXT_LOADERS,
            [
                Node("scaled", "ImageScaleToTotalPixels", image=Link("reference"), upscale_method="lanczos"),
                *create_reference_latent("product", Link("scaled"), Link("prompt")),
                Node("blank", "EmptySD3LatentImage", width=1024, height=1024),
            ],
            create_plain_sampler(Link("product"), Link("blank"), "generated"),
            [Node("detect", "InconsistencyDetect", None, **IMAGE_LINKS), CRITIC],
            [FIND, ENCODE, CORRECT],
            [COMPOSITE, VERIFY],
        ],
        REVIEW,
    ),
    Design(
        "paint_a_mask",
        "Paint a mask",
        """Right-click the **generated picture**, choose **Open in Mask Editor**, paint over each wrong word or emblem,
and save. Then press **Run**.

Here your mask replaces detection; in the other workflows it adds to it. While nothing is painted, the detector runs.

No diffusion weights are needed.""",
        [GENERATED, REFERENCE],
        [
            [Node("detect", "InconsistencyDetect", mask=Link("generated", 1), **LOADED_IMAGE_LINKS)],
            [FIND, TRANSFER],
            [COMPOSITE, VERIFY],
        ],
        REVIEW,
    ),
    Design(
        "agent",
        "The agent, with several views",
        """**Critic Agent**, below, detects, corrects and verifies. It retries a region with another strategy, up to
**rounds** times.

Each region is taken from the view that shows it best. Connect a view, and a socket for one more appears.

No diffusion weights are needed. The `klein` workflow adds a model.""",
        [GENERATED, REFERENCE],
        [
            [create_image_loader("side", "Another view", "reference_side.jpg")],
            [Node("view", "JoinImageWithAlpha", image=Link("side"), alpha=Link("side", 1))],
            [Node("result", "CriticAgent", None, **AGENT_LINKS, **{"more_views.view0": Link("view")})],
        ],
        AGENT_REVIEW,
    ),
    Design(
        "klein",
        "FLUX.2 klein, for commercial use",
        """**Critic Agent**, below, redraws each defect with FLUX.2 klein 4B, and keeps only verified repairs. Its
license is Apache 2.0. The quality of its repairs is unmeasured.

Set **engine** to `cascade` to try the transfer first, and to load the model only for what fails.""",
        [GENERATED, REFERENCE],
        [KLEIN_LOADERS, [Node("result", "CriticAgent", engine="klein", **AGENT_LINKS, **KLEIN_LINKS)]],
        AGENT_REVIEW,
    ),
    Design(
        "another_editor",
        "Another editor",
        """Any editor can do the correcting. Below, it is Kontext without the critic's LoRA, run once for each crop.

To use your own, give it Reference Find's **image_crops** and **reference_crops**, and connect its output to Patch
Composite's **edited_crops**.

Only edits that come closer to the reference are kept.""",
        [GENERATED, REFERENCE],
        [
            KONTEXT_LOADERS,
            [DETECT],
            [
                FIND,
                create_prompt(
                    "Correct the text and logos of the first image to match the second. Change nothing else."
                ),
            ],
            [
                *create_reference_latent("crop", Link("find", 1), Link("prompt")),
                *create_reference_latent("reference crop", Link("find", 2), Link("crop")),
            ],
            create_plain_sampler(Link("reference crop"), Link("crop latent"), "edited"),
            [Node("composite", "PatchComposite", crops=Link("find"), edited_crops=Link("edited")), VERIFY],
        ],
        REVIEW,
    ),
]
