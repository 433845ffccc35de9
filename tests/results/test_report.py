"""The plots, and the report in a real browser."""

import os
import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright
from synthetic import KS, write_cell, write_searched_cell

from igl import IGLConfigError
from igl.curves import LossBudget
from igl.results import load, plot_curves, plot_depth, plot_heatmap
from igl.results.summary import format_summary

HOSTILE = "<img src=x onerror=\"document.title='x'\"> $\\bad{ & </table>"


def test_plots_draw_on_the_axes_that_they_are_given(tmp_path):
    for layer, scale in enumerate((40, 80, 900)):
        write_cell(tmp_path, layer=layer, scale=scale)
    table = load(tmp_path)
    curves, depth, relative, heat = Figure().subplots(1, 4)
    assert plot_curves(table, curves) is curves and len(curves.collections) == 3
    assert {1.05, 1.1, 1.2} <= {line.get_ydata()[0] for line in curves.lines if len(line.get_ydata())}
    assert plot_depth(table, depth) is depth and plot_heatmap(table, heat) is heat
    np.testing.assert_array_equal(depth.lines[0].get_ydata(), [192, 384, np.nan])
    assert depth.lines[1].get_marker() == "^" and depth.lines[1].get_xydata().tolist() == [[2, 768]]
    assert "not reached by this k" in [text.get_text() for text in depth.get_legend().get_texts()]
    assert plot_depth(table, relative, relative=True).lines[0].get_xydata()[1].tolist() == [2 / 6, 0.5]
    assert heat.images[0].get_array()[1, 255] == pytest.approx(
        table.query("layer == 1 and k == 256")["ratio"].item()
    )


def test_a_loose_bound_is_not_drawn_as_an_answer(tmp_path):
    write_searched_cell(tmp_path)
    write_cell(tmp_path, layer=1, scale=lambda k: 10 if k == 64 else 80)
    ax = plot_depth(load(tmp_path), Figure().subplots(), tolerance=1.01)
    drawn = {line.get_marker(): line.get_xydata().tolist() for line in ax.lines if len(line.get_xdata())}
    np.testing.assert_array_equal(drawn["o"], [[0, np.nan], [1, 64]])
    assert (drawn["v"], drawn["*"]) == ([[0, 768]], [[1, 64]])


def test_the_headline_names_its_seed_and_the_layers_without_an_answer(tmp_path, cli):
    write_cell(tmp_path, seed=0)
    write_cell(tmp_path, seed=1, scale=40)
    write_cell(tmp_path, seed=0, layer=1, scale=900)
    write_cell(tmp_path, seed=0, layer=2, ks=(), requested_ks=KS, error="boom")
    assert cli.invoke("report", tmp_path).status == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for claim in ("<b>192</b> (layer 0, pca seed 1)", "is enough for layer 1.", "is done for layer 2."):
        assert claim in page


def test_cells_that_differ_are_never_averaged(tmp_path):
    write_cell(tmp_path, seed=0, scale=40)
    write_cell(tmp_path, seed=1)
    lines = {
        line.get_label(): line.get_ydata() for line in plot_depth(load(tmp_path), Figure().subplots()).lines
    }
    assert (lines["seed 0"], lines["seed 1"]) == (192, 384)
    with pytest.raises(IGLConfigError, match="seed"):
        plot_heatmap(load(tmp_path), Figure().subplots())


def test_reports_at_two_tolerances_keep_both_depth_figures(tmp_path, cli):
    write_cell(tmp_path)
    for tolerance in (1.1, 1.2):
        assert cli.invoke("report", tmp_path, "--tolerance", tolerance).status == 0
    assert len(list((tmp_path / "figures").glob("depth*.pdf"))) == 2


def test_a_layer_after_the_final_norm_is_marked(tmp_path):
    for layer in (4, 5):
        write_cell(tmp_path, layer=layer)
    table = load(tmp_path)
    table.loc[table["layer"] == 5, "site"] = "head_input"
    ax = plot_depth(table, Figure().subplots())
    assert ax.lines[1].get_marker() == "s" and ax.lines[1].get_xydata().tolist() == [[5, 384]]
    assert "final norm" in format_summary(table, [LossBudget(1.1)])


def test_a_report_of_nothing_but_failures(tmp_path, cli):
    write_cell(tmp_path, ks=(), requested_ks=KS, error="boom")
    assert cli.invoke("report", tmp_path).status == 0
    assert "boom" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_page_in_a_browser(tmp_path, cli):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the browser test needs chromium")
    for layer in range(3):
        write_cell(tmp_path, model=HOSTILE, layer=layer, scale=40 + 20 * layer)
    write_cell(tmp_path, model=HOSTILE, arm="chart", ks=(), requested_ks=KS, error=HOSTILE + "x" * 400)
    assert cli.invoke("report", tmp_path).status == 0
    figures = sorted(path.suffix for path in (tmp_path / "figures").iterdir())
    assert figures == [".pdf"] * 3 + [".png"] * 3
    shutil.rmtree(tmp_path / "figures")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_context(offline=True).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert page.title() == "igl report" and [url for url in requests if not url.startswith("data:")] == [
            page.url
        ]
        assert page.locator("section").evaluate_all("all => all.map(s => s.id)") == [
            "answer",
            "plots",
            "failures",
            "reproduce",
        ]
        assert "384 (layer 2, pca)" in page.inner_text("#answer li") and HOSTILE in page.inner_text(
            "#failures"
        )
        assert page.locator("img").evaluate_all("all => all.map(i => i.naturalWidth > 0)") == [True] * 3
        page.click("summary >> nth=0")
        assert page.locator("details table").first.is_visible()
        for width in (1280, 400):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.filterwarnings("error:Glyph")
def test_label_is_drawn_with_a_fallback_font_or_as_code_points(tmp_path, cli):
    """matplotlib ships STIX, which has this letter that DejaVu Sans lacks. No font has a noncharacter."""
    letter, noncharacter = "\N{MATHEMATICAL BOLD FRAKTUR CAPITAL A}", "\ufdd0"
    for layer in range(2):
        for model in (letter, noncharacter):
            write_cell(tmp_path, model=model, layer=layer)
    assert cli.invoke("report", tmp_path).text.count("no installed font") == 1
    legend = plot_depth(load(tmp_path), Figure().subplots()).get_legend()
    fonts = {text.get_text(): text.get_fontfamily() for text in legend.get_texts()}
    assert len(fonts[letter]) == 2 and "<U+FDD0>" in fonts
