"""Reading photos of digits and directories of images."""

import numpy as np
import pytest
from PIL import Image
from synthetic_photos import PHOTO_STYLES, load_mnist_images, write_synthetic_photo

import bpfast
from bpfast.io.images.files import BlankImageError


def test_at_least_six_reference_photos_are_classified_correctly(run, shared):
    photos = sorted((shared / "photos").iterdir())
    labels = run(
        "predict", shared / "ex4/ex4weights.mat", *photos, "--json", "--seen", "seen.png"
    ).json["labels"]
    assert sum(label == int(path.name[0]) for label, path in zip(labels, photos, strict=True)) >= 6
    assert Image.open("seen.png").width > 500


def test_synthetic_photos_are_classified_and_blank_pages_rejected_in_every_style(
    digits_model, tmp_path
):
    images, labels = load_mnist_images()
    rng = np.random.default_rng(5)
    accuracies = []
    for style in PHOTO_STYLES:
        rows = rng.integers(len(images), size=8)
        paths = (write_synthetic_photo(tmp_path / "photo", images[row], style, rng) for row in rows)
        X = np.concatenate(
            [bpfast.read(path, model=digits_model, labels=False).X for path in paths]
        )
        accuracies.append((digits_model.predict(X) == labels[rows]).mean())
        blank_path = write_synthetic_photo(tmp_path / "photo", None, style, rng)
        with pytest.raises(BlankImageError):
            bpfast.read(blank_path, model=digits_model, labels=False)
    assert np.mean(accuracies) >= 6 / 7
    assert min(accuracies) > 0.5


def test_predict_reports_a_blank_page_and_classifies_the_other_images(run, digits_model, tmp_path):
    digits_model.save("m.npz")
    Image.new("RGB", (300, 200), "ivory").save("blank.png")
    Image.fromarray(255 - load_mnist_images()[0][3600]).save("seven.png")
    result = run("predict", "m.npz", "blank.png", "seven.png", "--json", status=1)
    assert result.json["labels"] == [None, 7]
    assert "blank.png looks like a blank page" in result.stderr


def test_subdirectory_names_are_used_as_class_labels(run, tmp_path):
    images, labels = load_mnist_images()
    for row in range(0, 1500, 15):
        class_directory = tmp_path / "set" / ["zero", "one", "two"][labels[row]]
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[row]).save(class_directory / f"{row}.PNG")
    (class_directory / "._0.png").write_text("a resource fork")
    assert run("train", "set", "--lambda", 0.1, "--json").json["sizes"] == [784, 25, 3]
    Image.fromarray(images[1001]).resize((90, 90)).convert("RGB").save("large.jpg")
    assert run("predict", "model.npz", "large.jpg", "--json").json["labels"] == ["two"]


@pytest.mark.parametrize("order", ["C", "F"])
def test_image_orientation_is_inferred_for_both_memory_orders(order):
    images, labels = (array[::10] for array in load_mnist_images())
    X = np.array([image.ravel(order) for image in images])
    image_spec = bpfast.train(X, labels, lam=1, iters=1).picture
    assert np.array_equal(image_spec.to_images(X)[..., 0], images)


def test_16_bit_images_keep_their_precision(tmp_path):
    pixels = np.random.default_rng(0).integers(200, size=(2, 16, 16)).astype(np.uint16)
    for name, image in zip("ab", pixels, strict=True):
        (tmp_path / name).mkdir()
        Image.fromarray(image).save(tmp_path / name / "1.png")
    np.testing.assert_allclose(bpfast.read(tmp_path).X * 257, pixels.reshape(2, -1), rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "max_value"), [(np.int32, 2**31 - 1), (np.int32, 255), (np.float32, 1)]
)
def test_32_bit_images_are_scaled_to_the_8_bit_range(tmp_path, dtype, max_value):
    intensities = np.arange(256).reshape(16, 16)
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.fromarray((intensities / 255 * max_value).astype(dtype)).save(
            tmp_path / name / "1.tif"
        )
    np.testing.assert_allclose(bpfast.read(tmp_path).X[0], intensities.ravel(), atol=1.001)


def test_photo_above_the_pillow_pixel_limit_is_read_and_the_limit_restored(
    digits_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    Image.fromarray(255 - load_mnist_images()[0][3600]).resize((600, 600)).save(tmp_path / "7.jpg")
    assert digits_model.predict(bpfast.read(tmp_path / "7.jpg", model=digits_model).X) == [7]
    assert Image.MAX_IMAGE_PIXELS == 1000


def test_float_images_of_a_data_set_share_one_scale(tmp_path):
    for label, peak in ("a", 1.0), ("b", 1.05):
        (tmp_path / label).mkdir()
        pixels = np.full((8, 8), 0.5, np.float32)
        pixels[0, 0] = peak
        Image.fromarray(pixels).save(tmp_path / label / "0.tiff")
    first, second = bpfast.read(tmp_path).X
    assert first[-1] == second[-1] > 0
    assert first[0] < second[0]
