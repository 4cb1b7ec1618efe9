import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import sklearn.datasets
import transformers
from PIL import Image

from onnxdrop import limits
from onnxdrop.errors import InputError
from tests import real_models
from tests.data.specs import open_source, put, spec
from tests.predict.models import read_csv, segmenter

PHOTOS = Path(sklearn.datasets.__file__).parent / "images"
ANY_SIZE = [spec("batch", 3, "height", "width")]
COLOURS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def pixels(path, specs=ANY_SIZE, **options):
    is_stated = options.keys() & {"preprocessor", "image_scale", "image_mean", "image_std"}
    (batch,) = open_source(path, specs, **options, **{} if is_stated else {"image_scale": 1 / 255})
    return batch.inputs["x"][0]


def as_bytes(path):
    return pixels(path, [spec("batch", "height", "width", 3, dtype="uint8")])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Landscape, portrait with odd sides, and smaller than any crop."""
    folder = tmp_path_factory.mktemp("photos")
    shutil.copy(PHOTOS / "china.jpg", folder / "1.jpg")
    with Image.open(PHOTOS / "flower.jpg") as flower:
        flower.crop((100, 0, 401, 427)).save(folder / "2.JPG")
        flower.resize((97, 31)).save(folder / "10.png")
    return [folder / name for name in ("1.jpg", "2.JPG", "10.png")]


def assert_like_transformers(photos, place, processor):
    for photo in photos:
        with Image.open(photo) as image:
            wanted = processor(image, return_tensors="np")["pixel_values"][0]
        np.testing.assert_allclose(pixels(photo, preprocessor=place), wanted, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        (real_models.RESNET, "ConvNext"),
        (real_models.VIT, "ViT"),
        ("facebook/dinov2-small", "Bit"),
        ("facebook/detr-resnet-50", "Detr"),
    ],
)
def test_published_configs_give_the_pixels_of_transformers(photos, name, family):
    assert_like_transformers(photos, name, getattr(transformers, f"{family}ImageProcessorPil").from_pretrained(name))


@pytest.mark.parametrize(
    "family", ["ViT", "DeiT", "ConvNext", "Bit", "CLIP", "Siglip", "MobileNetV2", "Segformer", "Levit", "MobileViT"]
)
@pytest.mark.parametrize("given", [{}, {"size": 61, "do_normalize": False}])
def test_each_processors_defaults_are_those_of_transformers(tmp_path, photos, family, given):
    put(tmp_path, "preprocessor_config.json", json.dumps({"image_processor_type": f"{family}ImageProcessor", **given}))
    processor = getattr(transformers, f"{family}ImageProcessorPil").from_pretrained(tmp_path)
    assert_like_transformers(photos, str(tmp_path), processor)


@pytest.mark.parametrize("family", ["EfficientNet", "Perceiver"])
def test_another_processor_is_refused(tmp_path, photos, family):
    getattr(transformers, f"{family}ImageProcessorPil")().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="whose steps onnxdrop does not know"):
        open_source(photos[0], ANY_SIZE, preprocessor=str(tmp_path))


def test_the_config_of_a_whole_processor(tmp_path, photos):
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 70}, crop_size={"height": 64, "width": 64})
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_models.GPT2)
    transformers.CLIPProcessor(images, tokenizer).save_pretrained(tmp_path)
    assert (tmp_path / "processor_config.json").exists()
    assert_like_transformers(photos, str(tmp_path), images)


@pytest.mark.parametrize(("dtype", "scale"), [(np.int32, 1), (np.int32, 257), (np.uint16, 257)])
def test_an_integer_tiff_keeps_its_greys(tmp_path, dtype, scale):
    Image.fromarray(COLOURS[..., 0].astype(dtype) * scale).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(as_bytes(tmp_path / "a.tif")[..., 0], COLOURS[..., 0])


def test_flags_describe_the_usual_imagenet_steps(photos):
    steps = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 256}, resample=2, **steps)
    with Image.open(photos[1]) as image:
        wanted = processor(image, return_tensors="np")["pixel_values"][0]
    np.testing.assert_allclose(pixels(photos[1], [spec(1, 3, 224, 224)], image_resize=256, **steps), wanted, atol=1e-6)


def test_layouts_and_channel_orders(tmp_path):
    Image.fromarray(COLOURS).save(path := tmp_path / "a.png")
    np.testing.assert_array_equal(pixels(path, image_scale=1, bgr=True), COLOURS.transpose(2, 0, 1)[::-1])
    np.testing.assert_allclose(
        pixels(path, [spec("n", 6, 8)], image_scale=1), COLOURS @ [0.299, 0.587, 0.114], atol=0.6
    )
    assert pixels(path, [spec("n", 1, 4, 5)]).shape == (1, 4, 5)
    with pytest.raises(InputError, match="nothing says how the model's pixels are scaled"):
        open_source(path, ANY_SIZE)


def test_an_image_is_read_as_a_viewer_shows_it(tmp_path):
    grey = COLOURS[..., 0]
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    clear = (grey > 128)[..., None]
    for index, (stored, options, shown) in enumerate(
        [
            (np.rot90(COLOURS), {"exif": exif}, COLOURS),
            (grey, {}, np.dstack([grey] * 3)),
            (grey.astype(np.uint16) * 257, {}, np.dstack([grey] * 3)),
            (np.dstack([COLOURS, np.uint8(255) * ~clear]), {}, np.where(clear, 255, COLOURS)),
        ]
    ):
        Image.fromarray(stored).save(tmp_path / f"{index}.png", **options)
        np.testing.assert_array_equal(as_bytes(tmp_path / f"{index}.png"), shown)
    Image.new("P", (2, 2)).save(tmp_path / "a.gif", transparency=0)
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "a.jpg")
    assert as_bytes(tmp_path / "a.gif").min() == 255
    assert as_bytes(tmp_path / "a.jpg")[0, 0].tolist() == [255, 0, 0]


def test_a_folder_in_natural_order_with_labels(tmp_path):
    names = ["cat/2.png", "cat/10.png", "dog/1.png"]
    for name in [*names, "dog/.hidden.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(COLOURS).save(tmp_path / name)
    put(tmp_path, "notes.txt", "")
    (tmp_path / "dog" / "loop").symlink_to(tmp_path)
    source = open_source(tmp_path, ANY_SIZE, label_column="folder", image_scale=1)
    assert next(source.batches(9)).ids == [str(tmp_path / name) for name in names]
    assert source.labels().tolist() == ["cat", "cat", "dog"]
    assert ["'notes.txt'" in notice for notice in source.notices] == [True]


def test_images_that_cannot_be_read(tmp_path, photos, monkeypatch):
    for content in (b"", b"not a picture", photos[0].read_bytes()[:9000]):
        with pytest.raises(InputError, match=r"cannot read .*bad\.jpg as an image"):
            pixels(put(tmp_path, "bad.jpg", content))
    with pytest.raises(InputError, match=r"preprocessing makes .* \[3, 224, 224\]"):
        pixels(photos[0], [spec("n", 3, 32, 32)], preprocessor=real_models.VIT)
    for config, message in [
        ({"size": 0}, "a side must be"),
        ({"size": 8, "do_pad": True}, "do_pad"),
        ({}, "not describe"),
    ]:
        with pytest.raises(InputError, match=message):
            pixels(photos[0], preprocessor=str(put(tmp_path, "config.json", json.dumps(config))))
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 1000)
    with pytest.raises(InputError, match="over the limit"):
        pixels(photos[0])


def test_a_folder_of_jpegs_through_resnet(cli, tmp_path):
    name = real_models.RESNET
    options = ("--preprocessor", name, "--class-names", name, "--sites", "head", "--seed", 1, "-o", tmp_path / "a.csv")
    assert cli("mc-infer", real_models.resnet50(), PHOTOS, *options).status == 0
    temple, flower = read_csv(tmp_path / "a.csv")
    assert (Path(temple["id"]).name, Path(flower["id"]).name) == ("china.jpg", "flower.jpg")
    assert flower["logits.label"] == "daisy"
    assert float(temple["logits.mutual_information"]) > 0


def test_overlays_are_hot_where_the_entropy_is(cli, tmp_path):
    # A black pixel gives equal logits, the most uncertain answer.
    halves = np.zeros((16, 32, 3), np.uint8)
    halves[:, 16:] = 255
    Image.fromarray(halves).save(tmp_path / "a photo.png")
    run = ("mc-infer", segmenter(tmp_path), tmp_path / "a photo.png", "--image-scale", 1, "--seed", 0)
    assert cli(*run, "--overlays", tmp_path / "maps").status == 0
    entropy, information = (
        as_bytes(tmp_path / "maps" / f"0-a_photo.logits.{field}.png") for field in ("entropy", "mutual_information")
    )
    assert entropy.shape == halves.shape
    assert np.unique(entropy[:, :16].reshape(-1, 3), axis=0).tolist() == [[217, 204, 68]]
    assert not information[:, :16].any()
    assert information[:, 16:].any()
