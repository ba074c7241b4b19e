import dataclasses
import itertools

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from datjax import Study, UserError, load
from datjax.data.domains import IMAGENET
from datjax.data.kinds.table import Categorical, Numeric, TablePreprocessing
from datjax.reporting import explanations
from datjax.reporting.explained_images import named_images
from datjax.reporting.explanations import delta_part, gradcam_part
from tests.shipping import SQUARED_MEANS, save_model, train, untrained, write_photos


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
    save_model(model := tmp_path / "model", untrained(SQUARED_MEANS, size=8))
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
        ([image, "--sample", 1], "but not both"),
        (["--sample", 0], "from 1, not 0"),
        (["--sample", 1], "is no study"),
        ([image, "--seed", 1], "Add that"),
    ]:
        assert message in datjax("explain", model, "--trust", *arguments, status=2).err


def test_models_stand_side_by_side_each_at_its_own_size(tmp_path):
    Image.new("RGB", (30, 20), "red").save(tmp_path / "new.png")
    models = [untrained(SQUARED_MEANS, name, size) for name, size in [("erm", 8), ("dat", 12)]]
    part = gradcam_part(named_images(models, [tmp_path / "new.png"]), "owl")
    panels = Figure().subplots(1, 3)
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
    deltas = np.stack(list(load(saved).deltas.values()))
    assert deltas.shape == (2, 8, 8, 3)
    assert 0 < np.linalg.norm(deltas.reshape(2, -1), axis=1).max() <= 0.5 + 1e-6

    given = "--deltas", "--algorithm", "dat,erm", "--out", out
    used = datjax("explain", study, *given).err
    assert used.index("Using dat") < used.index("Using erm")
    with Image.open(out) as figure:
        assert figure.format == "PNG"


def test_models_of_other_training_domains_keep_each_delta_under_its_own_name():
    def model(domains, reds):
        deltas = np.zeros((2, 8, 8, 3))
        deltas[..., 0] = np.reshape(reds, (2, 1, 1))
        return with_deltas(untrained("mlp", "dat", size=8), deltas, training_domains=domains)

    part = delta_part([model(("b", "c"), [1, -1]), model(("a", "c"), [-2, 1])])
    panels = Figure().subplots(part.rows, part.columns)
    for (row, column), panel in np.ndenumerate(panels):
        part.draw(panel, row, column)
    assert [panel.get_title() for panel in panels[1]] == ["a", "b", "c"]
    shown = [
        panel.texts[0].get_text() if panel.texts else panel.images[0].get_array()[0, 0, 0]
        for panel in panels.flat
    ]
    assert shown == ["held out", 1, 0, 0, "held out", 0.75]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Each image has one colour, which tells its domain, its class and its number."""
    folder = tmp_path_factory.mktemp("explained")
    for domain, label, number in itertools.product(range(3), range(2), range(10)):
        file = folder / "photos" / "abc"[domain] / ("cat", "dog")[label] / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (100 * domain, 100 * label, 20 * number)).save(file)
    (folder / "net.py").write_text(SQUARED_MEANS.source)
    flags = "--model", f"{folder / 'net.py'}:Net", "--image-size", 8, "--augment", "none"
    settings = "--steps", 1, "--set", "batch_size=2", "--workers", 1
    train("--data", folder / "photos", *flags, *settings, "--out", folder / "study")
    return Study(folder / "study")


def originals(figure):
    """Return the heading and the colour of each panel that shows an image as it is."""
    panels = [panel for panel in figure.subfigs[0].axes if len(panel.images) == 1]
    colours = [(255 * panel.images[0].get_array()[0, 0]).round().tolist() for panel in panels]
    return [(panel.get_title(), colour) for panel, colour in zip(panels, colours, strict=True)]


@pytest.mark.slow
def test_a_sample_shows_each_domain_to_the_models_that_held_it_out(study, monkeypatch):
    seen, explainer = set(), explanations.explainer

    def watching(model):
        def explain(pixels, label):
            seen.add((model.origin["method"], *model.origin["test_domains"], pixels[0, 0, 0]))
            return explainer(model)(pixels, label)

        return explain

    monkeypatch.setattr(explanations, "explainer", watching)
    figure = study.explain(sample=2, deltas=True, trust=True)
    assert sorted((title, colour[:2]) for title, colour in originals(figure)) == [
        (f"{domain}\n{name}", [red, green])
        for domain, red in {"a": 0, "b": 100, "c": 200}.items()
        for name, green in {"cat": 0, "dog": 100}.items()
    ]
    assert seen == {(m, *d) for m in ("erm", "dat") for d in [("a", 0), ("b", 100), ("c", 200)]}
    assert len(figure.subfigs[1].axes) == 3 * 3
    assert figure.get_figwidth() <= 7


@pytest.mark.slow
def test_a_training_domain_gives_only_images_that_were_held_back(study):
    def drawn(**asked):
        choice = {"algorithm": ["erm"], "test_domain": "c", "trust": True}
        return originals(study.explain(**choice, **asked))

    held_back = drawn(sample=30, from_domain="a")
    assert len(held_back) == 4 and {colour[0] for _, colour in held_back} == {0}  # a fifth of 20
    assert drawn(sample=3) == drawn(sample=3, seed=0) != drawn(sample=3, seed=1)


@pytest.mark.slow
def test_a_sample_is_written_as_pdf_and_mistakes_are_named(datjax, study, tmp_path):
    command = "explain", study.folder, "--trust", "--out", tmp_path / "maps.pdf"
    datjax(*command, "--deltas", "--test-domain", "each")
    assert (tmp_path / "maps.pdf").read_bytes().startswith(b"%PDF")
    for arguments, message in [
        (["--sample", 11], "1 to 32 images, not 33"),
        (["--sample", 1, "--from-domain", "a"], "Choose with"),
        (["--sample", 1, "--from-domain", "a", "--test-domain", "each"], "name one test domain"),
        (["--sample", 1, "--from-domain", "a,x", "--test-domain", "c"], "Unknown domain 'x'"),
    ]:
        assert message in datjax(*command, *arguments, status=2).err
    with pytest.raises(UserError, match="trust=True"):
        study.explain(sample=1)
