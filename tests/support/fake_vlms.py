"""Vision-language models that a CPU can run: the real SmolVLM, a tiny random Qwen3-VL, and a scripted one."""

import json
from pathlib import Path

import torch

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


class ScriptedVlm:
    """Returns `replies` in order, repeating the last, and records each request."""

    def __init__(self, *replies, convention="thousandths"):
        self.replies, self.convention, self.requests = replies, convention, []

    def ask(self, pictures, prompt, max_tokens):
        self.requests.append((pictures, prompt))
        return self.replies[min(len(self.requests), len(self.replies)) - 1]


def link_smolvlm(directory):
    """Link the real weights into `directory` with image splitting off, because 17 tiles take a minute per request."""
    from huggingface_hub import snapshot_download

    directory.mkdir(parents=True, exist_ok=True)
    for file in Path(snapshot_download(SMOLVLM, ignore_patterns=["onnx/*"])).glob("*.*"):
        if file.name == "preprocessor_config.json":
            (directory / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"do_image_splitting": False}))
        else:
            (directory / file.name).symlink_to(file.resolve())
    return str(directory)


def save_tiny_qwen3_vl(directory):
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    special_tokens = [
        "<|im_start|>",
        "<|im_end|>",
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|video_pad|>",
    ]
    backend = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special_tokens)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special_tokens[1], pad_token=special_tokens[1]
    )
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for c in m.content %}"
        "{{ c.text if c.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
        "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    )
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=16),
        video_processor=transformers.Qwen3VLVideoProcessor(),
        tokenizer=tokenizer,
        chat_template=template,
    ).save_pretrained(directory)
    start, end, image, video = tokenizer.convert_tokens_to_ids(special_tokens[2:])
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    rope = {"rope_type": "default", "rope_theta": 10000, "mrope_section": [4, 2, 2]}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "rope_parameters": rope}
    config = transformers.Qwen3VLConfig(
        text_config=sizes | heads | {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "initializer_range": 0.5},
        vision_config=sizes | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    torch.manual_seed(0)
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(directory)
    return str(directory)
