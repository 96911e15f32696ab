"""Check the links within a built site."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup


def broken_links(site: Path) -> Iterator[str]:
    """Each one that leads to no file or no anchor, and each part that comes from another host."""

    @cache
    def page_at(path: Path) -> BeautifulSoup:
        return BeautifulSoup(path.read_bytes(), "html.parser")

    @cache
    def anchors_of(path: Path) -> set[object]:
        return {tag["id"] for tag in page_at(path).find_all(id=True)}

    for page in sorted(site.resolve().rglob("*.html")):
        for tag in page_at(page).select("a[href], link[href], img[src], script[src]"):
            url = urlsplit(given := str(tag.get("href", tag.get("src"))))
            target = (page.parent / unquote(url.path)).resolve() if url.path else page
            if url.scheme or url.netloc:
                is_good = tag.name == "a" or url.scheme == "data"
            elif url.fragment and target.is_file():
                is_good = unquote(url.fragment) in anchors_of(target)
            else:
                is_good = target.is_file()
            if not is_good:
                yield f"{page.name}: {given}"
