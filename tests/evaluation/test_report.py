import shutil

from hoifast.evaluation import export
from hoifast.evaluation.methods import METHODS
from hoifast.evaluation.scoring import evaluate
from tests.evaluation.helpers import hoifast, mini, table


def test_the_report_shows_the_figures_and_fetches_nothing(compared, page, tmp_path):
    export.write(compared, tmp_path)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert [url for url in fetched if not url.startswith("data:")] == [page.url]
    assert page.get_by_text("A method that selects by PCS is favoured by PCS").is_visible()
    cell = page.locator("tr", has_text="PCS body").first.locator("td").nth(1)
    value, low, high = (f"{100 * end:.2f}" for end in compared.groups[0].scores["broken"]["pcs_body"])
    assert cell.inner_text().split() == ["▼", value, f"{low}–{high}"]
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    assert len(widths) > 8 and set(widths) == {128}
    assert page.locator(".chart", has_text="kick sports ball").first.locator("i").count() == 2 * 4
    assert str(tmp_path.parent) not in page.content()


def test_every_method_has_its_own_colour(sound, page, tmp_path):
    folders = [shutil.copytree(sound, tmp_path / method) for method in METHODS]
    export.write(evaluate(folders, models=mini()), tmp_path)
    page.goto((tmp_path / "report.html").as_uri())
    read = "names => names.map(name => getComputedStyle(name, '::before').backgroundColor)"
    assert len(set(page.eval_on_selector_all(".legend span", read))) == len(METHODS)


def test_markup_and_formulas_stay_text(sound, page, tmp_path):
    markup, formula = "<img src=x onerror=alert(1)>", "=1+1"
    folder = shutil.copytree(sound / "kick_sports_ball", tmp_path / f"@[red]{markup}")
    (folder / "0.png").rename(folder / "+0.png")
    lines = f"file_name,verb,object,prompt\n+0.png,-kick,{markup},{formula}\n"
    (folder / "metadata.csv").write_text(lines)
    assert folder.name in hoifast("evaluate", folder, "--model", "mini", "-o", "out").stdout
    cells = {
        cell for name in ("metrics", "images") for row in table(f"out/{name}.csv") for cell in row.values()
    }
    assert {f"'{formula}", "'+0.png", f"'{folder.name}"} <= cells
    assert not any(cell.startswith(("=", "+", "@", "-k")) for cell in cells)
    page.goto((tmp_path / "out/report.html").as_uri())
    assert page.locator(".label", has_text=markup).count() > 0 and page.locator("[onerror]").count() == 0


def test_a_category_leads_by_keyboard_to_its_figures_and_its_worst_images(compared, page, tmp_path):
    export.write(compared, tmp_path)
    page.goto((tmp_path / "report.html").as_uri())
    (group,) = compared.groups

    def worst(metric, category):
        part = next(each for each in group.by_image["broken"] if each.entries[0].category.label == category)
        names = [entry.name.split("/")[1] for entry in part.entries]
        return [name for _, name in sorted(zip(part.values[metric], names, strict=True))]

    def shown():
        captions = page.locator("#worst > div", has_text="broken").locator("figcaption").all_inner_texts()
        return [caption.split()[0] for caption in captions]

    page.locator(".chart", has_text="PCS body").get_by_role("link", name="hold sports ball").focus()
    page.keyboard.press("Enter")
    page.wait_for_function("document.activeElement.id === 'category'")
    assert shown() == worst("pcs_body", "hold sports ball")[:4]
    value = group.by_category["hold sports ball"]["broken"]["pcs_body"].value
    assert f"{100 * value:.2f}" in page.locator("#figures tr", has_text="PCS body").inner_text()

    page.keyboard.type("kick")
    assert shown() == worst("pcs_body", "kick sports ball")[:4]
    page.get_by_role("button", name="PDD body, KL").focus()
    page.keyboard.press("Space")
    assert shown() == worst("pdd_body", "kick sports ball")[::-1][:4]
    assert page.evaluate("document.activeElement.textContent").startswith("PDD body, KL")


def test_the_view_is_in_the_address_and_follows_the_metric(sound, page, tmp_path):
    kicks = shutil.copytree(sound, tmp_path / "kicks", ignore=shutil.ignore_patterns("hold*"))
    export.write(evaluation := evaluate([sound, kicks], models=mini()), tmp_path)
    page.goto((tmp_path / "report.html").as_uri())

    def view():
        return page.input_value("#category"), page.input_value("#metric"), page.inner_text("#worst")

    views = [view()]
    page.select_option("#category", "hold sports ball")
    assert "Not measured" in page.locator("#worst > div", has_text="kicks").inner_text()
    views.append(view())
    page.select_option("#metric", "hoif_builtin")
    scores = evaluation.groups[0].by_category
    assert view()[0] == min(scores, key=lambda label: scores[label]["sound"]["hoif_builtin"].value)
    last = view()
    page.reload()
    assert view() == last
    for earlier in reversed(views):
        page.go_back()
        page.wait_for_function("key => document.getElementById('metric').value === key", arg=earlier[1])
        page.wait_for_function("name => document.getElementById('category').value === name", arg=earlier[0])
        assert view() == earlier


def test_on_a_phone_every_number_is_whole_and_says_whose_it_is(compared, page, tmp_path):
    export.write(compared, tmp_path)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    read = """cells => cells.map(cell => [
        cell.getBoundingClientRect().right, cell.scrollWidth - cell.clientWidth,
        getComputedStyle(cell, '::before').content])"""
    rights, hidden, labels = zip(*page.eval_on_selector_all(".metrics tbody td:visible", read), strict=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert max(rights) <= 390 and max(hidden) == 0
    assert set(labels) == {f'"{name}"' for name in compared.groups[0].scores}
