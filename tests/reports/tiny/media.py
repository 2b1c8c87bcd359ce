"""Models that take pictures, video or sound, and their inputs."""

import torch
import transformers as tf

from tiny.inputs import WIDTH, prompt, random_ids
from tiny.library import SIZES, SPECIAL, build

VISION_START, VISION_END, IMAGE, VIDEO, AUDIO = 91, 92, 93, 94, 95
PATCH = 3 * 2 * 2 * 2  # channels, frames, height and width
PATCHES = 12
MARKERS = {
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
}
VISION = {
    "depth": 1,
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "out_hidden_size": WIDTH,
    "num_heads": 2,
    "patch_size": 2,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "initializer_range": 0.1,
}


def mrope(base):
    return {"rope_type": "default", "rope_theta": base, "mrope_section": [2, 1, 1]}


def qwen2_vl(kind, text, **vision_changes):
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": WIDTH, "num_heads": 2, "patch_size": 2} | vision_changes
    config = tf.Qwen2VLConfig(text_config=text | {"rope_parameters": mrope(1e4)}, vision_config=vision, **MARKERS)
    return build(kind, config)


def qwen2_5_vl():
    vision = VISION | {"window_size": 12, "fullatt_block_indexes": [0], "tokens_per_second": 2}
    text = SIZES | SPECIAL | {"rope_parameters": mrope(100.0)}
    config = tf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **MARKERS)
    return build(tf.Qwen2_5_VLForConditionalGeneration, config)


def qwen3_vl():
    vision = VISION | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    text = SIZES | SPECIAL | {"head_dim": 8, "rope_parameters": mrope(100.0)}
    config = tf.Qwen3VLConfig(text_config=text, vision_config=vision, **MARKERS)
    return build(tf.Qwen3VLForConditionalGeneration, config)


def voxtral(kind):
    """It turns 24 frames of 8 bins into 3 audio tokens."""
    audio = {
        "model_type": "voxtral_encoder",
        "hidden_size": 16,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_mel_bins": 8,
        "max_source_positions": 12,
    }
    text = SIZES | SPECIAL | {"model_type": "llama", "head_dim": 8}
    return build(kind, tf.VoxtralConfig(audio_config=audio, text_config=text, audio_token_id=AUDIO))


def captioner():
    """A BERT decoder that attends to an image's features."""
    sizes = {name: size for name, size in SIZES.items() if name != "num_key_value_heads"}
    return build(tf.BertLMHeadModel, tf.BertConfig(is_decoder=True, add_cross_attention=True, **sizes, **SPECIAL))


def video_inputs(ids, frames, side):
    return {
        "pixel_values_videos": torch.randn(frames * side * side, PATCH),
        "video_grid_thw": torch.tensor([[frames, side, side]]),
        "mm_token_type_ids": 2 * (ids == VIDEO).int(),
    }


def with_images(model, ids, images):
    """One row's embeddings, with an image's features in the place of each placeholder."""
    table, images = model.get_input_embeddings(), iter(images)
    return torch.cat([next(images) if token == IMAGE else table(token[None]) for token in ids])


def question(length=6):
    ids = random_ids(length)
    ids[0, 1] = IMAGE
    return ids


def features(images=1):
    return 0.2 * torch.randn(images, 4, WIDTH)


def describe_image(model, decode_mask, count=5):
    """Puts an image's features after BOS, and asks `decode_mask` what each later step may see."""
    text = model.get_input_embeddings()(prompt(6))
    image = torch.randn(1, PATCHES, WIDTH, generator=torch.Generator().manual_seed(3))
    embeds, cache = torch.cat([text[:, :1], image, text[:, 1:]], 1), tf.DynamicCache()
    mask = torch.ones(embeds.shape[:2], dtype=torch.long)
    seen = [model(inputs_embeds=embeds, attention_mask=mask, past_key_values=cache).logits[:, -1]]
    for _ in range(count - 1):
        mask = decode_mask(cache.layers[0].keys)
        inputs = {"attention_mask": mask, "position_ids": mask.sum(1, keepdim=True) - 1, "past_key_values": cache}
        seen.append(model(seen[-1].argmax(-1, keepdim=True), **inputs).logits[:, -1])
    return torch.stack(seen, 1)
