from browser import jupyterlab, needs_chromium, new_page, open_notebook, start_all_cells, wait_for_all_cells
from playwright.sync_api import expect


@needs_chromium
def test_notebook_01_runs_and_its_stepper_moves(tmp_path):
    with jupyterlab(tmp_path / "notebooks", tmp_path) as url, new_page() as page:
        open_notebook(page, url("01_dones_shift.ipynb"))
        expect(page.get_by_text("Run this cell to get the slider")).to_be_attached()

        page.evaluate("window.jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
        start_all_cells(page)
        live = page.locator(".jp-CodeCell", has_text="Paid at the end").locator("img")
        first_frame = live.get_attribute("src", timeout=90_000)
        expect(live).not_to_have_attribute("src", first_frame, timeout=60_000)
        expect(page.get_by_text("Mean return over the last five rollouts: broken 0")).to_have_count(0)
        wait_for_all_cells(page)

        row = page.locator(".rldiag-selected td").first
        expect(row).to_have_text("▶ 0")
        page.locator(".noUi-handle").click()
        page.keyboard.press("ArrowRight")
        expect(row).to_have_text("▶ 1")
        expect(page.locator(".rldiag-explanation")).to_contain_text("the error begins on this row")

        page.get_by_role("button", name="next ending").click()
        expect(row).to_have_text("▶ 2")
        page.locator(".noUi-handle").drag_to(page.locator(".widget-readout"))
        expect(row).to_have_text("▶ 8")
        page.get_by_role("button", name="next difference").click()
        expect(row).to_have_text("▶ 0")
        page.locator(".widget-play button").first.click()
        expect(row).to_have_text("▶ 8", timeout=15_000)
