"""The tenants file as operators save it, and the commands that edit it."""

import hashlib
import json
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from aiogpu import ArgumentError
from aiogpu_service.cli.commands import app
from aiogpu_service.dispatch import tenants_file
from aiogpu_service.dispatch.tenants_file import TenantEntry, add_tenant, read_tenants

HASH, OTHER = "ab" * 32, "cd" * 32

# The first stored format. Every later release must read this, unchanged.
VERSION_1 = f"""\
version = 1

# The vision team
[tenants."zoë"]
token_sha256 = "{HASH}"
kernels = true
share = 2.5
max_priority = 10
max_pending = 100
max_pending_bytes = "1GiB"
max_data_bytes = 4096

[tenants.search]
token_sha256 = "{OTHER}"
"""
LIMITS = {"max_pending": 100, "max_pending_bytes": 1 << 30, "max_data_bytes": 4096}
EXPECTED = {
    "zoë": {"token_sha256": HASH, "kernels": True, "share": 2.5, "max_priority": 10, **LIMITS},
    "search": {"token_sha256": OTHER, "kernels": False, "share": 1, "max_priority": 0, **dict.fromkeys(LIMITS)},
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tenants.toml"


def tenant(file, *arguments):
    return CliRunner().invoke(app, ["tenant", *arguments, "--file", str(file)])


@pytest.mark.parametrize(
    "saved",
    [
        VERSION_1.encode(),
        VERSION_1.replace("\n", "\r\n").encode("utf-8-sig"),
        unicodedata.normalize("NFD", VERSION_1).replace(HASH, HASH.upper()).rstrip().encode(),
    ],
    ids=["clean", "windows", "decomposed"],
)
def test_version_1_is_read_and_edited_however_it_was_saved(file, saved):
    file.write_bytes(saved)
    assert {name: each.model_dump() for name, each in read_tenants(file).items()} == EXPECTED
    file.chmod(0o640)
    assert tenant(file, "add", "new").exit_code == tenant(file, "remove", "search").exit_code == 0
    assert [*read_tenants(file)] == ["zoë", "new"]
    assert b"# The vision team" in (edited := file.read_bytes())
    assert edited.count(b"\r\n") == (edited.count(b"\n") if b"\r\n" in saved else 0)
    assert file.stat().st_mode & 0o777 == 0o640
    assert tenant(file, "remove", "ZOË").exit_code == 0
    assert [*read_tenants(file)] == ["new"]


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("version = 1", "", "line 1: 'version' is missing"),
        ("version = 1", "version = 2", "line 1: the file has version 2"),
        ("version = 1", "version = '1'", "line 1: 'version'"),
        ("kernels = true", "kernels = True", "line 6: Invalid value"),
        ("kernels = true", "kernels = 'no'", "line 6: 'kernels': Input should be a valid boolean"),
        ("kernels = true", "Kernels = true", "line 6: unknown key 'Kernels'; the keys here are token_sha256, kernels"),
        ("share = 2.5", "share = 0", "line 7: 'share'"),
        ("share = 2.5", "share = nan", "line 7: 'share'"),
        ("share = 2.5", "share = [\n1,\n2]", "line 7: 'share'"),
        ('"1GiB"', '"a lot"', "line 10: 'max_pending_bytes'"),
        ('"1GiB"', '"100EiB"', "line 10: 'max_pending_bytes': Input should be less"),
        ("max_pending = 100", f"max_pending = {2**64}", "line 9: 'max_pending': Input should be less"),
        ('"1GiB"', "true", "line 10: 'max_pending_bytes'"),
        (f'token_sha256 = "{OTHER}"', "", "line 13: 'token_sha256' is missing"),
        (f'token_sha256 = "{OTHER}"', 'token = "secret"', "line 14: unknown key 'token'"),
        (f'"{OTHER}"', '"secret"', "line 14: 'token_sha256'"),
        (f'"{OTHER}"\n', '"secret', "line 14: Unterminated string"),
        (OTHER, HASH, "line 14: search has the same token as zoë"),
        ("tenants.search", 'tenants."ZOË"', "line 13: there is already a tenant zoë"),
        ("tenants.search", "tenants.Operator", "line 13: the name operator"),
        ("tenants.search", 'tenants."a\\nb"', "line 13: a tenant's name"),
        ("tenants.search", "tenant.search", "line 13: unknown key 'tenant'"),
        ("[tenants.search]", "[[tenants.search]]", "line 13: 'search': it must be a table"),
        ("share = 2.5", "share = " + "[" * 100_000, "line "),
        ("# The", "#" * (1 << 20), "over the limit"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_names_its_line(file, right, wrong, words):
    file.write_text(VERSION_1.replace(right, wrong), encoding="utf-8")
    with pytest.raises(ArgumentError) as caught:
        read_tenants(file)
    assert words in str(caught.value)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("name", ["first", "second", "third"])
def test_remove_keeps_the_comments_that_follow_a_tenant(file, name):
    tables = {
        it: f'[tenants.{it}]\ntoken_sha256 = "{n:064}"  # its own\n'
        for n, it in enumerate(["first", "second", "third"])
    }
    text = "version = 1\n" + "".join(f"\n# About\n# {it}\n{table}" for it, table in tables.items()) + "\n# The end\n"
    file.write_text(text)
    assert tenant(file, "remove", name).exit_code == 0
    assert file.read_text() == text.replace(tables[name], "")


A, B = f'token_sha256 = "{HASH}"', f'token_sha256 = "{OTHER}"'
STYLES = {
    "dotted": f"version = 1\ntenants.a.{A}\ntenants.a.share = 2\n# Note\ntenants.b.{B}\n",
    "interleaved": f"tenants.a.{A}\n# Note\ntenants.b.{B}\ntenants.a.share = 2\nversion = 1\n",
    "dotted in a table": f"version = 1\n[tenants]\na.{A}\n# Note\nb.{B}\na.share = 2\n",
    "inline in a table": f"version = 1\n[tenants]\na = {{{A}, share = 2}}\n# Note\nb = {{{B}}}\n",
    "dotted and inline": f"version = 1\ntenants.a = {{{A}, share = 2}}\n# Note\ntenants.b = {{{B}}}\n",
    "all inline": f"tenants = {{a = {{{A}, share = 2}}, b = {{{B}}}}}\n# Note\nversion = 1\n",
    "dotted in inline": f"version = 1\n# Note\ntenants = {{ a.{A}, b.{B}, a.share = 2 }}\n",
    "dotted and a table": f"version = 1\ntenants.a.{A}\n# Note\n[tenants.b]\n{B}\n",
    "parent last": f"version = 1\n[tenants.a]\n{A}\n# Note\n[tenants]\nb.{B}\n",
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("is_from_windows", [False, True])
@pytest.mark.parametrize("lines", ["add n.1,remove a,remove b,remove n.1", "remove b,remove a,add n.1", "remove a"])
def test_every_style_of_toml_is_edited(file, style, is_from_windows, lines):
    text = STYLES[style]
    file.write_bytes(text.rstrip().replace("\n", "\r\n").encode("utf-8-sig") if is_from_windows else text.encode())
    expected = read_tenants(file)
    for verb, name in map(str.split, lines.split(",")):
        result = tenant(file, verb, name)
        assert result.exit_code == 0, result.stderr
        if verb == "add":
            digest = hashlib.sha256(result.stdout.strip().encode()).hexdigest()
            expected[name] = TenantEntry(token_sha256=digest)
        else:
            del expected[name]
        assert read_tenants(file) == expected
        assert "# Note" in file.read_text()


def test_a_file_that_an_editor_saved_empty_is_new(file):
    file.write_bytes("\r\n".encode("utf-8-sig"))
    assert tenant(file, "add", "new").exit_code == 0
    assert [*read_tenants(file)] == ["new"]


@pytest.mark.parametrize("wrong", ["[", "version = 1", VERSION_1, VERSION_1.partition("kernels")[0]], ids=len)
def test_an_edit_that_goes_wrong_is_not_saved(file, monkeypatch, wrong):
    file.write_text(VERSION_1, encoding="utf-8")
    monkeypatch.setattr(tenants_file, "_without", lambda *_: wrong)
    assert "cannot edit its style of TOML" in tenant(file, "remove", "search").stderr
    assert file.read_text(encoding="utf-8") == VERSION_1


def test_a_file_does_not_grow_beyond_what_can_be_read(file):
    file.write_text(text := "version = 1\n".ljust(1 << 20, "#"))
    assert "would be over the limit" in tenant(file, "add", "new").stderr
    assert file.read_text() == text


def test_another_encoding_is_named(file):
    file.write_bytes(VERSION_1.encode("latin-1"))
    with pytest.raises(ArgumentError, match="line 4: this is not UTF-8"):
        read_tenants(file)


def test_add_prints_the_token_alone_and_keeps_only_its_hash(file):
    (token,) = tenant(file, "add", "vision", "--kernels", "--share", "3").stdout.splitlines()
    assert token not in file.read_text()
    assert read_tenants(file)["vision"].token_sha256 == hashlib.sha256(token.encode()).hexdigest()
    (listed,) = json.loads(tenant(file, "list", "--json").stdout)
    assert listed == {"name": "vision", "kernels": True, "share": 3, "max_priority": 0, **dict.fromkeys(LIMITS)}
    assert tenant(file, "list").stdout.split()[-4:] == ["vision", "yes", "3", "0"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("add Search", "already a tenant search"),
        ("add operator", "AIOGPU_TOKEN"),
        ("add a/b", "a tenant's name"),
        ("add new --share 0", "'share'"),
        ("add new --share inf", "'share'"),
        ("remove nobody", "no tenant 'nobody'"),
    ],
)
def test_a_refused_edit_changes_nothing(file, line, words):
    file.write_text(VERSION_1, encoding="utf-8")
    result = tenant(file, *line.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert words in result.stderr
    assert [each.read_text(encoding="utf-8") for each in file.parent.iterdir()] == [VERSION_1]


def test_edits_at_the_same_time_are_all_kept_and_a_link_stays_a_link(file):
    (link := file.with_name("link.toml")).symlink_to(file)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: add_tenant(link, f"team{number}"), range(16)))
    assert len(read_tenants(file)) == 16
    assert link.is_symlink()
