import csv
import json
import shlex
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

import sf3d_jax as sf3d
from sf3d_jax.cli.main import app

CONTROLLER_NAME, ICE_CONDITION = "<b>=1+1", "=<script>\"$\\x$'</script>"
SETTINGS = {"custom_conditions": {ICE_CONDITION: {"mu": 0.05}}, "worlds": 22, "duration": 30}


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    speeds = {CONTROLLER_NAME: 9.0, "_x-s0": 12.0, "_x-s1": 14.0}
    named_controllers = {name: sf3d.IDM(desired_speed=speed) for name, speed in speeds.items()}
    return [
        sf3d.evaluate(
            controllers=controllers,
            conditions=[ICE_CONDITION, "grade+4"],
            out=root / name,
            **SETTINGS,
        )
        for name, controllers in (("a", "idm"), ("my run", named_controllers))
    ]


@pytest.fixture(scope="module")
def report_directory(runs):
    output_directory = runs[0].folder.parent / "combined"
    result = run_cli(
        "report", *(run.folder for run in runs), "--out", output_directory, "--replays", 1, "--json"
    )
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout) == {"file": str(output_directory / "report.html")}
    return output_directory


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_page_loads_offline_escapes_names_and_links_to_a_replay(report_directory, runs):
    errors, requests = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(offline=True, viewport={"width": 400, "height": 800})
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((report_directory / "report.html").as_uri())
        assert (errors, requests) == ([], [page.url])
        assert page.locator("b, script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        expect(page.locator("nav a")).to_have_text(["idm", CONTROLLER_NAME, "_x", "Definitions"])
        assert {CONTROLLER_NAME, ICE_CONDITION, "_x"} <= set(
            page.locator("svg text").all_text_contents()
        )

        cell = runs[1].cell(ICE_CONDITION, CONTROLLER_NAME)
        row = page.locator("[data-name=headline] tbody tr").nth(1).locator("th, td")
        expect(row.nth(0)).to_have_text(CONTROLLER_NAME)
        expect(row.nth(2)).to_have_text(
            f"{cell.delta:+.3f}[{cell.delta_low:+.3f}, {cell.delta_high:+.3f}]"
        )
        expect(page.locator("[data-name=headline] .seeds")).to_have_count(3)

        world_card = page.locator("#world-2-1")
        expect(world_card).to_contain_text("Not replayed: unknown controller")
        arguments = shlex.split(world_card.locator("code").inner_text())
        assert (arguments[2], arguments[6], arguments[8]) == (
            str(runs[1].folder),
            CONTROLLER_NAME,
            ICE_CONDITION,
        )

        page.locator("#controller-1 > p a").first.click()
        world = page.locator(":target strong").inner_text().lower()
        page.locator(":target a").click()
        expect(page.locator("h1")).to_have_text(f"idm in {world}")
        browser.close()


def test_figure_and_table_files_are_written_with_the_stored_values(report_directory, runs):
    stems = {"passage", "safety"} | {
        f"{figure_kind}-{name}"
        for figure_kind in ("losses", "speed")
        for name in ("1-idm", "2-_b_1+1", "3-_x")
    }
    for stem in stems:
        assert (report_directory / f"figures/{stem}.pdf").read_bytes().startswith(b"%PDF")
        assert (
            ElementTree.parse(report_directory / f"figures/{stem}.svg")
            .getroot()
            .tag.endswith("svg")
        )
    with (report_directory / "tables/passage.csv").open() as file:
        rows = {(row["Controller"], row["Condition"]): row for row in csv.DictReader(file)}
    assert float(rows["idm", "'" + ICE_CONDITION]["Passage change low"]) == pytest.approx(
        runs[0].cell(ICE_CONDITION).delta_low
    )
    seed_rates = [runs[1].cell("grade+4", name).passage for name in ("_x-s0", "_x-s1")]
    assert float(rows["_x", "grade+4"]["Passage"]) == pytest.approx(sum(seed_rates) / 2)
    assert r"| \<b\>=1+1 | idm |" in (report_directory / "tables/contrasts.md").read_text()
    assert "<b>" not in (report_directory / "tables/headline.tex").read_text()


def test_report_of_a_single_directory_is_rebuilt_in_place_byte_identically(runs):
    page = runs[0].folder / "report.html"
    original_content = page.read_bytes()
    page.unlink()
    assert sf3d.make_report(runs[0].folder) == page
    assert page.read_bytes() == original_content and (page.parent / "tables/hazard.tex").exists()

    assert sf3d.make_report(runs[0].folder) == page
    (page.parent / "tables/hazard.tex").write_text("edited")
    with pytest.raises(
        sf3d.InputError, match=r"hazard\.tex: existing file was not written by sf3d or was modified"
    ):
        sf3d.make_report(runs[0].folder)
    assert (page.parent / "tables/hazard.tex").read_text() == "edited"


def test_invalid_report_arguments_are_rejected_without_writing_files(
    report_directory, runs, tmp_path
):
    unpaired_run = sf3d.evaluate(
        conditions=[ICE_CONDITION, "grade+4"], out=tmp_path / "b", seed=7, **SETTINGS
    )
    new_directory = tmp_path / "new"
    result_directory = runs[0].folder
    for arguments, message in (
        ((result_directory, unpaired_run.folder, "--out", new_directory), "seed is 100000 and 7"),
        ((result_directory, "--contrast", "idm,idn", "--out", new_directory), "did you mean 'idm'"),
        (
            (result_directory, "--contrast", "idm", "--out", new_directory),
            "expected two controllers",
        ),
        ((result_directory, "--out", report_directory), "contains a run with other settings"),
        ((result_directory, "--out", unpaired_run.folder), "not a report directory"),
        ((new_directory,), "not a result directory"),
    ):
        result = run_cli("report", *arguments)
        assert result.exit_code == 2 and message in result.stderr
    assert not new_directory.exists() and not (unpaired_run.folder / "tables").exists()
