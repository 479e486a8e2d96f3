"""What a user does with the portal, and what they see."""

import csv
from urllib.parse import parse_qs, urlencode, urlsplit

from playwright.sync_api import expect

from tests.support.browser import settle

PATIENCE_MILLIS = 60_000
expect.set_options(timeout=PATIENCE_MILLIS)


class Portal:
    def __init__(self, page, link):
        self.page, self.link = page, link

    def open(self, **state):
        self.page.mouse.move(0, 0)
        self.page.goto(f"{self.link}#{urlencode(state, doseq=True)}")
        settle(self.page)

    def click(self, locator, **options):
        locator.click(**options)
        settle(self.page)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        settle(self.page)

    def choose(self, label, option):
        self.page.get_by_label(label, exact=True).select_option(label=option)
        settle(self.page)

    def type(self, label, text):
        self.page.get_by_label(label, exact=True).fill(text)
        self.press("Enter", "Escape")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def panel(self, name):
        return self.page.locator(f"[data-panel={name}]").first

    def rows(self, name):
        script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
        return self.panel(name).locator("tbody tr").evaluate_all(script)

    def point_at(self, name, share):
        """Move the mouse to a share of a chart's width, and give the tooltip's texts."""
        area = self.panel(name).locator(".u-over").first
        area.scroll_into_view_if_needed()
        box = area.bounding_box()
        self.page.mouse.move(box["x"] + 1 + share * (box["width"] - 2), box["y"] + box["height"] / 2)
        return self.tooltip(name)

    def tooltip(self, name):
        tooltip = self.panel(name).locator(".tooltip")
        expect(tooltip).to_be_visible()
        return tooltip.locator("strong, span, b, small").all_text_contents()

    def click_here(self):
        self.page.mouse.down()
        self.page.mouse.up()
        settle(self.page)

    def sign_in(self, token):
        self.page.get_by_label("Your token").fill(token)
        self.button("Sign in").click()

    def come_back(self):
        """The page then looks at the store at once, and not within two seconds."""
        self.page.evaluate("dispatchEvent(new Event('focus'))")

    def arrive(self, view):
        expect(self.page.locator(".tabs [aria-current]")).to_have_text(view.capitalize())
        settle(self.page)

    def python(self, name):
        """The variables that a panel's Python leaves behind."""
        self.panel(name).get_by_role("button", name="Python").click()
        variables = {}
        exec(self.page.locator("dialog pre").text_content(), variables)
        variables["client"].close()
        self.button("Close").click()
        return variables

    def drag(self, name, start, end):
        self.point_at(name, start)
        self.page.mouse.down()
        self.point_at(name, end)
        self.page.mouse.up()
        settle(self.page)

    def tool(self, name, label):
        return self.panel(name).get_by_role("button", name=label, exact=True).first

    def download(self, name, label):
        with self.page.expect_download() as download:
            self.tool(name, label).click()
        return download.value.path()

    def csv(self, name):
        return list(csv.DictReader(self.download(name, "CSV").read_text().splitlines()))

    @property
    def state(self):
        return {key: ",".join(values) for key, values in parse_qs(urlsplit(self.page.url).fragment).items()}
