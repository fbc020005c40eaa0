"""Symbols and formulas from observed shapes."""

from hypothesis import given
from hypothesis import strategies as st

from layertap.pipe.model.structure import shape_at
from layertap.pipe.shape_fitting import MAX_OBSERVATIONS, ShapeFitter


def fitted(observations, inputs):
    fitter = ShapeFitter(observations[0], inputs)
    refinements = sum(not fitter.observe(shapes.values()) for shapes in observations[1:])
    return fitter, refinements


def texts(fitter):
    return {name: tuple(map(str, shape)) for name, shape in fitter.shapes().items()}


def decoder(batch, length, past):
    return {
        "ids": (batch, length),
        "past": (batch, past, 64),
        "inner": (12 * batch, batch * length, past + length, length + 2, (past + 1) // 2),
    }


DECODER_INPUTS = {"ids": ("batch", "length"), "past": ("batch", None, 64)}


def test_one_observation_has_no_symbols():
    fitter, _ = fitted([decoder(2, 3, 4)], DECODER_INPUTS)
    assert (fitter.sizes, fitter.shapes()) == ({}, decoder(2, 3, 4))


def test_multiples_products_and_sums_are_formulas_and_the_rest_are_symbols():
    fitter, _ = fitted([decoder(2, 3, 4), decoder(5, 17, 41), decoder(3, 8, 0)], DECODER_INPUTS)
    assert fitter.sizes == {"batch": 3, "length": 8, "past[1]": 0, "inner[4]": 0}
    assert texts(fitter)["past"] == ("batch", "past[1]", "64")
    wanted = "12*batch", "batch*length", "past[1] + length", "length + 2", "inner[4]"
    assert texts(fitter)["inner"] == wanted


def test_sizes_of_one_name_part_when_they_differ_and_the_first_keeps_the_name():
    inputs = {"x": ("n", "n")}
    assert fitted([{"x": (2, 2)}, {"x": (3, 3)}], inputs)[0].sizes == {"n": 3}
    fitter, _ = fitted([{"x": (2, 2)}, {"x": (3, 3)}, {"x": (4, 5)}], inputs)
    assert fitter.sizes == {"n": 4, "x[1]": 5}


def test_past_the_observations_that_are_kept_formulas_stay_but_none_is_guessed():
    steps = [decoder(1, 1, past) for past in range(2 * MAX_OBSERVATIONS)]
    fitter, refinements = fitted([*steps, decoder(2, 1, 7)], DECODER_INPUTS)
    assert refinements <= 4
    assert texts(fitter)["inner"][:3] == ("inner[0]", "batch", "past[1] + 1")


sizes = st.integers(-1, 4)


@given(st.lists(st.tuples(sizes, sizes, sizes, sizes), min_size=1, max_size=12))
def test_every_observation_is_given_exactly_and_fits_ever_after(rows):
    observations = [
        {"x": (a, b), "s": (), "y": (c, abs(a * b), d, abs(a + b))} for a, b, c, d in rows
    ]
    fitter, _ = fitted(observations, {"x": ("a", None)})
    for shapes in observations:
        assert fitter.observe(shapes.values())
        assert {k: shape_at(x, fitter.sizes) for k, x in fitter.shapes().items()} == shapes
