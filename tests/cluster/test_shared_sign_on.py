"""Single sign-on behind a load balancer that sends each request to another collector."""

from dataclasses import replace

from tests.support.oidc_provider import OidcProvider, needs_provider
from tests.support.several_collectors import open_site
from tests.support.store import open_database
from tests.support.waiting import until


@needs_provider
def test_one_collector_starts_a_sign_in_another_finishes_it_and_both_know_the_session(tmp_path):
    with open_database(tmp_path / "store") as database, open_site(tmp_path, database) as site:
        first, second = site.node("first"), site.node("second")
        provider = OidcProvider(tmp_path, [first.url], {"a-viewer": {"claims": {"groups": ["staff"]}}})
        for node in (first, second):
            node.settings = replace(node.settings, oidc=provider.settings, public_url=first.url)
            node.start()
        with provider, provider.browser() as browser:
            assert site.standby() is second
            until(lambda: not first.parts.fleet.alone)
            assert browser.get(provider.answer(browser, second.url, "a-viewer")).status_code == 303
            assert browser.get(f"{second.url}/api/v1/info").json()["caller"]["name"] == "a-viewer"
            assert browser.get(f"{second.url}/api/v1/incidents").status_code == 200  # The leader answers it.
