"""Opening a report in a real browser."""

from pathlib import Path

HOSTILE = '</script><script>document.title = "ran"</script><img src="x.png" onerror="document.title = 1"><!--'
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}


def opened(browser, path, screen=LAPTOP):
    """The page, which has logged nothing, asked for nothing but itself, and drawn every image."""
    page, noise = browser.new_page(viewport=screen), []
    for event in ("console", "pageerror"):
        page.on(event, lambda message: noise.append(str(message)))
    page.on("request", lambda request: noise.append(request.url))
    page.goto(address := Path(path).resolve().as_uri())
    assert noise == [address]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page
