"""A list of addresses reaches neither the user's network nor their files."""

import json
import random
from unittest import mock

import pytest

from embedding_assets.download import guard
from tests.kit.data import jpeg
from tests.published.web import Web


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "0.0.0.0",
        "10.1.2.3",
        "172.16.0.1",
        "192.168.1.1",
        "169.254.7.7",
        "100.64.0.1",
        "224.0.0.1",
        "::1",
        "::",
        "fe80::1",
        "fd00::1",
        "fec0::1",
        "ff02::1",
        "::ffff:127.0.0.1",
        "::ffff:10.0.0.1",
        "::127.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
        "2130706433",
        "0177.0.0.1",
        "127.1",
    ],
)
def test_no_socket_is_made_for_an_address_that_is_not_public(address):
    with pytest.raises(guard.PrivateAddressError):
        guard.public_socket((None, None, None, "", (address, 80)))


@pytest.mark.parametrize("address", ["93.184.215.14", "2606:2800::1", "64:ff9b::5db8:d70e"])
def test_a_public_address_is_known_as_one(address):
    assert guard.is_public(address)


def test_a_private_address_is_refused_as_resolved_and_after_a_redirect(
    links, web, names, monkeypatch
):
    """One loopback address stands in for the public web, and another for the user's network."""
    is_public = guard.is_public
    monkeypatch.setattr(guard, "is_public", lambda ip: ip == "127.0.0.2" or is_public(ip))
    names |= {"public.test": "127.0.0.2", "inner.test": "127.0.0.1", "lan.test": "10.0.0.7"}
    secret, port = web.serve("/secret", jpeg(1)), web.server_port
    with Web("127.0.0.2") as public:

        def redirected(path, to):
            return public.serve(path, {"status": 307, "headers": {"Location": to}})

        public.serve("/0", jpeg(0))
        links.add("public", f"http://public.test:{public.server_port}/0")
        private = {
            "literal": secret,
            "by name": f"http://inner.test:{port}/secret",
            "mapped": f"http://[::ffff:127.0.0.1]:{port}/secret",
            "on the lan": "http://lan.test/a.jpg",
            "redirected": redirected("/a", secret),
            "redirected by name": redirected("/b", f"http://inner.test:{port}/secret"),
        }
        for key, url in private.items():
            links.add(key, url)
        links.add("as a number", f"http://2130706433:{port}/secret")
        links.options(allow_private=False).run()
        codes = links.codes()
        assert codes.pop("as a number") in ("download_private", "download_bad_url")
        assert codes == {"public": "", **dict.fromkeys(private, "download_private")}
        assert "`allow_private: true`" in links.outcomes()["literal"][1]
        assert not web.log

        for key in ("on the lan", "as a number", "mapped"):
            del links.rows[key]
        links.save()
        assert links.options(allow_private=True).run()["kept"] == 5


def test_nothing_but_http_is_followed_and_no_file_outside_the_table_s_folder_is_read(links, web):
    secret = links.write("../secret.jpg", jpeg(1))
    links.write("own.jpg", jpeg(0))
    bad = [str(secret), "../secret.jpg", "x/../../secret.jpg", f"file://{secret}", "ftp://a.test/b"]
    bad += [web.serve("/r", {"status": 301, "headers": {"Location": f"file://{secret}"}})]
    for number, url in enumerate(bad):
        links.add(str(number), url)
    links.add("own", "own.jpg")
    assert links.run()["reasons"] == {"download_bad_url": len(bad)}
    assert links.images() == {"own": jpeg(0)}


def test_no_spelling_of_an_address_or_a_redirect_stops_a_run(links, web):
    pieces = [*"/:@[]%#?. \\\t\0-_é\uff11😀\u200b", "xn--", "%zz", "..", "65536", "0", "a.test"]
    pieces.append("a" * 70)
    chance = random.Random(0)
    rows = [{"id": "good", "url": web.serve("/good", jpeg(0)), "caption": ""}]
    for number in range(1500):
        url = "http://" + "".join(chance.choices(pieces, k=chance.randint(0, 5)))
        if number % 10 == 0:
            to = url.removeprefix("http:").encode().decode("latin-1")
            url = web.serve(f"/{number}", {"status": 302, "headers": {"Location": to}})
        rows.append({"id": str(number), "url": url, "caption": ""})
    links.write("links.csv", "\n".join(map(json.dumps, rows)))
    with mock.patch.object(guard, "is_public", lambda address: address == "127.0.0.1"):
        result = links.configure(shard_size=2000).options(allow_private=False, tries=1).run()
    assert (result["kept"], result["failed"]) == (1, 1500)
