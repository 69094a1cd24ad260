"""Batches for the models of miniature.py."""

import inspect
import itertools
import re
import traceback

import torch

VOCABULARY, FIRST_WORD = 131, 16
SPECIAL_TOKENS = {
    "pad": 0,
    "bos|decoder_start": 1,
    "eos": 2,
    "image|img|image_patch|img_context": 3,
    "video": 4,
    "audio": 5,
    "(vision|image)_start|boi": 6,
    "(vision|image)_end|eoi": 7,
    "video_start": 8,
    "video_end": 9,
    "other": 10,
}
IMAGE, IMAGE_START, IMAGE_END = 3, 6, 7
LENGTHS = (11, 4, 8)
# Neither is a size of any model, so an op's rows tell whether it saw the padding.
REAL_TOKENS, PADDED_TOKENS = sum(LENGTHS), len(LENGTHS) * max(LENGTHS)


def _words(*shape):
    return torch.randint(FIRST_WORD, VOCABULARY, shape, generator=torch.Generator().manual_seed(0))


def full():
    ids = _words(2, 9)
    return {"input_ids": ids, "labels": ids.clone()}


def padded(left=False):
    """Each row's first two tokens are a prompt."""
    ids, lengths = _words(len(LENGTHS), max(LENGTHS)), torch.tensor(LENGTHS)[:, None]
    place = torch.arange(ids.shape[1]) - (ids.shape[1] - lengths) * left
    real = (place >= 0) & (place < lengths)
    return {"input_ids": ids * real, "attention_mask": real.long(), "labels": ids.where(real & (place > 1), -100)}


def packed():
    positions = torch.cat([torch.arange(length) for length in (6, 1, 3, 7)])[None]
    ids = _words(*positions.shape)
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "labels": labels, "position_ids": positions, "use_cache": False}


def text_batches(model):
    batches = {"full": full(), "right-padded": padded(), "left-padded": padded(left=True), "packed": packed()}
    # Whether positions mark documents then depends on whether the model makes its cache in training.
    batches["cached packed"] = packed() | {"use_cache": True}
    marks = _required_marks(model)
    return {
        name: inputs | {mark: torch.zeros_like(inputs["input_ids"]) for mark in marks}
        for name, inputs in batches.items()
    }


def _required_marks(model):
    """Some models refuse to train unless they are told which tokens are text."""
    try:
        model(**full())
    except Exception as error:
        return re.findall(r"`(\w*token_type_ids)` is required", str(error))
    return []


def image_batches(model):
    """A full and a padded batch with an image in each of two rows. If no layout is seen, raises the deepest error."""
    errors = []
    for pixels in _layouts(model):
        counts = [4, 16, 1]
        for count in itertools.islice(counts, 6):
            try:
                _require_seen(model, _with_images(model, pixels, count, padding=0))
            except Exception as error:
                errors.append(error)
                if not re.search("match|tokens|seen|placeholder", str(error)):
                    break
                if (told := re.search(r"features:? (\d+)", str(error))) and int(told[1]) // 2 not in counts:
                    counts.insert(counts.index(count) + 1, int(told[1]) // 2)
            else:
                return {
                    "images": _with_images(model, pixels, count, padding=0),
                    "padded images": _with_images(model, pixels, count, padding=3),
                }
    raise max(errors, key=lambda error: len(traceback.extract_tb(error.__traceback__)))


def _require_seen(model, inputs):
    name = next(name for name, value in inputs.items() if torch.is_tensor(value) and value.is_floating_point())
    with torch.no_grad():
        first, second = (model(**inputs | {name: sign * inputs[name]}).logits for sign in (1, -1))
    if torch.equal(first, second):
        raise ValueError("the image is not seen")


def _arguments(model):
    return {*inspect.signature(model.forward).parameters, *inspect.signature(model.base_model.forward).parameters}


def _layouts(model):
    """The ways in which processors hand over two images of 4 by 4 patches, the likeliest first."""
    takes, vision = _arguments(model), getattr(model.config, "vision_config", model.config)
    generator = torch.Generator().manual_seed(0)

    def pixels(*shape, name="pixel_values"):
        return {name: torch.randn(shape, generator=generator)}

    grid, places = torch.tensor([[1, 4, 4]] * 2), torch.cartesian_prod(*[torch.arange(4)] * 2).repeat(2, 1, 1)
    if "image_grid_thw" in takes:
        frames = getattr(vision, "temporal_patch_size", None) or getattr(vision, "patch_temporal", 1)
        extra = {"image_merge_sizes": torch.tensor([2, 2])} if "image_merge_sizes" in takes else {}
        for shape in [(32, 48 * frames), (32, 48), (32, 3, 4, 4), (8, 8, 8, 3)]:
            yield pixels(*shape) | {"image_grid_thw": grid} | extra
    elif "image_position_ids" in takes:
        yield pixels(2, 16, 48) | {"image_position_ids": places}
        yield pixels(2, 4, 192) | {"image_position_ids": places[:, [0, 1, 4, 5]]}
    elif "target_sizes" in takes:
        yield pixels(1, 3, 4, 128) | {"target_sizes": grid[:, 1:].int()}
    elif "spatial_shapes" in takes:
        yield pixels(2, 16, 48) | {"spatial_shapes": grid[:, 1:], "pixel_attention_mask": torch.ones(2, 16).long()}
    elif "aspect_ratio_ids" in takes:
        tiles = {"aspect_ratio_ids": torch.ones(2, 1).long(), "aspect_ratio_mask": torch.ones(2, 1, 4).long()}
        yield pixels(2, 1, 4, 3, 16, 16) | tiles | {"cross_attention_mask": torch.ones(2, 14, 1, 4).long()}
    else:
        name = "pixel_values_images" if "pixel_values_images" in takes else "pixel_values"
        extra = {"qformer_input_ids": _words(2, 3)} if "qformer_input_ids" in takes else {}
        extra |= pixels(2, 3, 16, 16, name="high_res_pixel_values") if "high_res_pixel_values" in takes else {}
        sizes = {"image_sizes": torch.tensor([[16, 16]] * 2)} if "image_sizes" in takes else {}
        for shape in [(2, 3, 16, 16), (2, 1, 3, 16, 16), (2, 2, 3, 16, 16)]:
            yield pixels(*shape, name=name) | extra
            yield pixels(*shape, name=name) | extra | sizes
        yield pixels(2, 1, 3, 16, 16) | {"pixel_attention_mask": torch.ones(2, 1).bool()}
        yield pixels(2, 16, 48)


def _with_images(model, pixels, count, padding):
    ids = _words(2, count + 10)
    ids[:, 1], ids[:, 2 : 2 + count], ids[:, 2 + count] = IMAGE_START, IMAGE, IMAGE_END
    ids[1, ids.shape[1] - padding :] = 0
    labels = ids.masked_fill(ids < FIRST_WORD, -100)
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}
    marks = {"token_type_ids", "mm_token_type_ids"} & _arguments(model)
    return inputs | {name: (ids == IMAGE).long() for name in marks} | pixels
