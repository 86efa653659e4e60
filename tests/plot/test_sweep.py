import flax.struct
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from matplotlib.figure import Figure

import jaxsample as js
from jaxsample import plot

CHANCES = np.array([0.5, 0.25, 0.125, 0.125])
LOGITS = np.log(CHANCES)


@flax.struct.dataclass
class Boost:
    token: int
    amount: float

    def __call__(self, output, logits):
        return logits.at[self.token].add(self.amount)


def bits(weights):
    return scipy.stats.entropy(weights, base=2)


@pytest.mark.parametrize(
    ("setting", "values", "kept"),
    [
        ("top_k", range(4), [4, 1, 2, 3]),
        ("top_p", np.array([0.4, 0.8, 1.0]), [1, 3, 4]),
        ("min_p", jnp.array([0.6, 0.3, 0.0]), [1, 2, 4]),
        ("temperature", [0, 1], [1, 4]),
    ],
)
def test_mass_and_entropy_are_those_of_the_kept_tokens(setting, values, kept):
    sweep = plot.sweep(LOGITS, setting, values)
    assert sweep.kept.tolist() == kept
    assert sweep.mass == pytest.approx([CHANCES[:count].sum() for count in kept])
    assert sweep.entropy == pytest.approx([bits(CHANCES[:count]) for count in kept])


def test_the_other_settings_apply_and_the_mass_stays_the_models():
    sweep = plot.sweep(LOGITS, "temperature", [0.5, 2], js.SamplingParams(top_k=2))
    assert sweep.mass == pytest.approx([0.75, 0.75])
    assert sweep.entropy == pytest.approx([bits([4, 1]), bits([2**0.5, 1])])


def test_a_penalty_reads_the_history():
    sweep = plot.sweep(LOGITS, "presence_penalty", [0, np.log(2)], output_ids=[0])
    assert sweep.entropy == pytest.approx([1.75, bits([2, 2, 1, 1])])


def test_the_figure_draws_the_data_in_rising_order():
    sweep = plot.sweep(LOGITS, "min_p", [0.6, 0.001, 0.01])
    for axes, curve in zip(sweep.figure().axes, (sweep.kept, sweep.mass, sweep.entropy), strict=True):
        assert axes.lines[0].get_xydata().T.tolist() == [[0.001, 0.01, 0.6], curve[[1, 2, 0]].tolist()]
        assert (axes.get_xlabel(), axes.get_xscale()) == ("min_p", "log")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("topp", (LOGITS, "topp", [0.5])),
        ("top_p", (LOGITS, "top_p", [0.5, 0.0])),
        ("setting", (LOGITS, [0.5], "top_p")),
        ("setting", (LOGITS, js.processors.TopK(2), [1])),
        ("setting", (LOGITS, Boost, [1])),
        ("values", (LOGITS, "top_p", 0.5)),
        ("values", (LOGITS, "top_p", [])),
        ("values", (LOGITS, "top_p", ["0.5"])),
        ("values", (LOGITS, "top_k", range(10**12))),
        ("params", (LOGITS, "top_p", [0.5], {"top_k": 2})),
        ("logits", ([0.0, np.nan], "top_p", [0.5])),
    ],
)
def test_a_bad_argument_is_refused_by_name(name, arguments):
    with pytest.raises(js.ParameterError) as error:
        plot.sweep(*arguments)
    assert error.value.parameter == name


def test_it_shows_the_fixed_settings_that_act_on_the_logits():
    params = js.SamplingParams(temperature=0.8, top_k=3, max_tokens=5, logits_processors=[Boost(1, 0.5)])
    sweep = plot.sweep(LOGITS, "top_k", [1, 2], params)
    assert sweep.fixed == ("Boost(token=1, amount=0.5)", "temperature=0.8")
    assert sweep.figure().get_suptitle() == "Fixed: Boost(token=1, amount=0.5), temperature=0.8"


@pytest.mark.parametrize("setting", ["top_k", js.processors.TopK])
def test_an_off_value_is_drawn_apart_from_the_curve(setting):
    sweep = plot.sweep(LOGITS, setting, [0, 1, 2])
    curve, level = sweep.figure().axes[0].lines
    assert curve.get_xydata().tolist() == [[1, 1], [2, 2]]
    assert (list(level.get_ydata()), level.get_label()) == ([4, 4], f"{sweep.setting}=0 (off)")


def test_it_sweeps_one_value_of_a_processor():
    sweep = plot.sweep(LOGITS, lambda x: Boost(1, x), [0, np.log(2)], off=0)
    assert (sweep.setting, sweep.fixed, sweep.special) == ("Boost.amount", ("Boost.token=1",), ("off", ""))
    assert sweep.entropy == pytest.approx([1.75, bits([4, 4, 1, 1])])


def test_xtc_is_averaged_over_its_coin():
    sweep = plot.sweep(LOGITS, "xtc_probability", [0, 0.25, 1], js.SamplingParams(xtc_threshold=0.2))
    acted = np.array([0, 0.5, 0.25, 0.25])
    assert (sweep.kept.tolist(), sweep.fixed) == ([4, 4, 3], ("xtc_threshold=0.2",))
    assert sweep.entropy == pytest.approx([1.75, bits(0.75 * CHANCES + 0.25 * acted), 1.5])


def test_two_sweeps_share_the_callers_axes():
    figure = Figure()
    axes = figure.subplots()
    for temperature in (0.5, 2):
        sweep = plot.sweep(LOGITS, "top_p", [0.3, 0.9], js.SamplingParams(temperature=temperature))
        assert sweep.figure([None, None, axes]) is figure
    legend = [text.get_text() for text in axes.get_legend().get_texts()]
    assert legend == ["Fixed: temperature=0.5", "Fixed: temperature=2"]
    assert axes.lines[0].get_color() != axes.lines[1].get_color()


def test_a_high_temperature_may_rest_on_xtc_alone_and_the_order_is_shown():
    params = js.SamplingParams(temperature=5, xtc_probability=0.5, filter_order=["xtc"])
    sweep = plot.sweep(LOGITS, "top_k", [0], params)
    assert sweep.kept.tolist() == [4] and "filter_order=[xtc]" in sweep.fixed
