import dataclasses

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from datjax.data.domains import IMAGENET
from datjax.data.preprocessing.tables import Categorical, Numeric, TablePreprocessing
from datjax.inference.saved import read_model, write_model
from datjax.reporting.explanations import delta_part, gradcam_part
from tests.shipping import SQUARED_MEANS, untrained, write_photos


def panel_of(model, domain):
    delta_part([model]).draw(panel := Figure().subplots(), 0, domain)
    return panel


def with_deltas(model, deltas, **model_spec):
    return dataclasses.replace(
        model,
        spec=model.spec.model_copy(update=model_spec),
        arrays=model.arrays | {"deltas": deltas},
    )


def test_an_images_delta_is_drawn_around_grey_in_pixel_units():
    pixels = np.zeros((2, 8, 8, 3))
    pixels[0, :, :, 0], pixels[1, :, :, 2] = 10 / 255, -5 / 255
    model = with_deltas(untrained("mlp", "dat", size=8), pixels / IMAGENET.std)
    first, second = panel_of(model, 0), panel_of(model, 1)
    np.testing.assert_allclose(first.images[0].get_array()[0, 0], [1, 0.5, 0.5])
    np.testing.assert_allclose(second.images[0].get_array()[0, 0], [0.5, 0.5, 0.25])
    assert (first.get_ylabel(), second.get_title()) == ("dat\ngrey ± 10 of 255", "b")


def test_a_tables_delta_is_drawn_beside_its_columns():
    scale = {"low": -9, "high": 9, "mean": 0, "std": 1, "ever_missing": False}
    pain = Categorical(name="pain", categories=("x",), seen=(True,))
    form = TablePreprocessing(
        columns=(Numeric(name="weight", **scale), pain, Numeric(name="age", **scale))
    )
    deltas = np.asarray(form.apply([[-2, np.nan, 3], [1, np.nan, 1]]))
    panel = panel_of(with_deltas(untrained("mlp", "dat"), deltas, preprocessing=form), 0)
    bars = zip(panel.get_yticklabels(), panel.patches, strict=True)
    assert {name.get_text(): bar.get_width() for name, bar in bars} == {"weight": -2, "age": 3}


def test_a_figure_is_written_and_mistakes_are_named(datjax, tmp_path):
    write_model(model := tmp_path / "model", untrained(SQUARED_MEANS, size=8))
    photos, out = write_photos(tmp_path / "photos", each=6), tmp_path / "maps.svg"
    image = photos / "a/red/00.png"
    assert (
        datjax("explain", model, image, "--trust", "--class", "$dog$", "--out", out).out
        == f"{out}\n"
    )
    assert "Grad-CAM for $dog$" in out.read_text()
    for arguments, message in [
        ([], "nothing to draw"),
        (["--deltas"], "needs a model of dat"),
        ([image, "--class", "fox"], "cat, $dog$, owl"),
        ([image, "--out", "maps.txt"], ".png, .pdf, .svg"),
        ([photos], "1 to 32 images, not 36"),
    ]:
        assert message in datjax("explain", model, "--trust", *arguments, status=2).err


def test_models_stand_side_by_side_each_at_its_own_size(tmp_path):
    Image.new("RGB", (30, 20), "red").save(tmp_path / "new.png")
    models = [untrained(SQUARED_MEANS, name, size) for name, size in [("erm", 8), ("dat", 12)]]
    part, panels = gradcam_part(models, [tmp_path / "new.png"], "owl"), Figure().subplots(1, 3)
    assert (part.rows, part.columns) == (1, 3)
    for column, panel in enumerate(panels):
        part.draw(panel, 0, column)
    assert [panel.get_title()[:8] for panel in panels[1:]] == ["erm\nowl,", "dat\nowl,"]
    assert [len(panel.images[-1].get_array()) for panel in panels] == [8, 8, 12]


@pytest.mark.slow
def test_a_study_gives_the_named_algorithms_and_their_deltas(datjax, tmp_path):
    photos, study, out = write_photos(tmp_path / "photos"), tmp_path / "study", tmp_path / "x.png"
    flags = "--model", "mlp", "--image-size", 8, "--augment", "none", "--steps", 1
    settings = "--test-domain", "c", "--set", "batch_size=2", "dat.eps=0.5"
    datjax("run", "--data", photos, *flags, *settings, "--out", study)
    (saved,) = study.glob("*_dat_*/model.safetensors")
    deltas = read_model(saved).arrays["deltas"]
    assert deltas.shape == (2, 8, 8, 3)
    assert 0 < np.linalg.norm(deltas.reshape(2, -1), axis=1).max() <= 0.5 + 1e-6

    given = "--deltas", "--algorithm", "dat,erm", "--out", out
    used = datjax("explain", study, *given).err
    assert used.index("Using dat") < used.index("Using erm")
    with Image.open(out) as figure:
        assert figure.format == "PNG"
