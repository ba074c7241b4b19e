"""Downloads, from a server of the test's own."""

import gzip
import hashlib
import io
import json
import random
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from datjax.data.benchmarks import downloads, mnist
from datjax.errors import UserError
from tests.layouts import FOLDERS, write_mnist
from tests.sources import data_options, open_source


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name, server = self.path[1:], self.server
        server.requests.append(name)
        if name not in server.files:
            self.send_error(404)
            return
        content, start = server.files[name], int(self.headers.get("Range", "bytes=0-")[6:-1])
        size = len(content) + server.withheld
        server.starts.append(start)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", size - start)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        self.end_headers()
        if server.stall_at and not start:
            self.wfile.write(content[: server.stall_at])
            self.rfile.read()  # until the client gives up
        else:
            self.wfile.write(content[start:])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Stands in for the address of every data set."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(random, "uniform", lambda low, high: low)  # the pause before a retry
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.withheld = {}, [], 0
        server.starts, server.stall_at = [], None
        server.url = f"http://127.0.0.1:{server.server_port}"
        for folder, remotes in downloads.REMOTES.items():
            local = tuple(remote._replace(url=f"{server.url}/{remote.name}") for remote in remotes)
            monkeypatch.setitem(downloads.REMOTES, folder, local)
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()


def archive(name, files, *links):
    buffer = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as zipped:
            for path, content in files.items():
                zipped.writestr(path, content)
        return buffer.getvalue()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for kind, path, target in links:
            link = tarfile.TarInfo(path)
            link.type, link.linkname = kind, target
            tar.addfile(link)
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def layout(name, top=""):
    _, domains, classes = FOLDERS[name]
    paths = [f"{domain}/{label}/0.jpg" for domain in domains for label in classes]
    return {top + path: path.encode() for path in paths}


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def download(name, root):
    return open_source(name).download(root)


ARCHIVES = {  # the file, and its top folder
    "pacs": ("PACS.zip", "kfold/"),
    "vlcs": ("VLCS.tar.gz", "VLCS/"),
    "office-home": ("office_home.zip", "OfficeHomeDataset_10072016/"),
    "imagenet9": ("backgrounds_challenge_data.tar.gz", "bg_challenge/"),
}


def serve(server, name):
    file, top = ARCHIVES[name]
    server.files[file] = archive(file, layout(name, top))
    return file


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_is_fetched_once_and_filed_as_in_domainbed(server, tmp_path, name):
    file, root = serve(server, name), tmp_path / "new" / "data"
    assert download(name, root) == download(name, root) == root / FOLDERS[name][0]
    assert files_in(root) == layout(name, f"{FOLDERS[name][0]}/")
    assert server.requests == [file]


@pytest.mark.slow
def test_domainnet_comes_in_one_archive_for_each_domain(server, tmp_path):
    files = layout("domainnet")
    for domain in FOLDERS["domainnet"][1]:
        own = {path: content for path, content in files.items() if path.startswith(domain)}
        server.files[f"{domain}.zip"] = archive(".zip", own)
    assert files_in(download("domainnet", tmp_path)) == files


def test_terra_is_cut_from_its_annotations(server, tmp_path):
    seen = {  # by part: each image's location and animals
        "train": {"a": (38, ["cat", "dog"]), "b": (7, ["cat"])},
        "cis_val": {"c": (43, ["bird", "deer"])},
        "cis_test": {"d": (46, ["empty"])},
        "trans_val": {"e": (100, ["rabbit"])},
        "trans_test": {"f": (100, ["car"])},
    }
    names = ["car", "deer", *FOLDERS["terra"][2]]
    annotations = {
        f"eccv_18_annotation_files/{part}_annotations.json": json.dumps(
            {
                "categories": [{"id": i, "name": name} for i, name in enumerate(names)],
                "images": [
                    {"id": key, "location": location, "file_name": f"{key}.jpg"}
                    for key, (location, _) in images.items()
                ],
                "annotations": [
                    {"image_id": key, "category_id": names.index(name)}
                    for key, (_, animals) in images.items()
                    for name in animals
                ],
            }
        ).encode()
        for part, images in seen.items()
    }
    server.files["eccv_18_annotations.tar.gz"] = archive(".tar.gz", annotations)
    server.files["eccv_18_all_images_sm.tar.gz"] = archive(".tar.gz", {})
    with pytest.raises(UserError, match="do not fit together"):
        download("terra", tmp_path)
    images = {f"eccv_18_all_images_sm/{key}.jpg": key.encode() for key in "abcdef"}
    server.files["eccv_18_all_images_sm.tar.gz"] = archive(".tar.gz", images)
    assert files_in(download("terra", tmp_path)) == {
        "location_38/cat/a.jpg": b"a",
        "location_38/dog/a.jpg": b"a",
        "location_43/bird/c.jpg": b"c",
        "location_46/empty/d.jpg": b"d",
        "location_100/rabbit/e.jpg": b"e",
    }


def test_mnist_is_fetched_on_first_use_and_verified(server, tmp_path, monkeypatch):
    server.files = files_in(write_mnist(tmp_path / "served"))
    root = tmp_path / "data"
    monkeypatch.setenv("DATJAX_DATA_DIR", str(root))
    with pytest.raises(UserError, match=rf"{server.url}/train-images.*checksum.*MNIST/raw"):
        mnist.load(data_options())
    assert files_in(root) == {}
    for name, content in server.files.items():
        digest = hashlib.sha256(gzip.decompress(content)).hexdigest()
        monkeypatch.setitem(mnist.SHA256, name.removesuffix(".gz"), digest)
    assert len(mnist.load(data_options()).images) == 300
    assert files_in(root / "MNIST" / "raw") == server.files


# Faults


def flipped(content, place):
    content = bytearray(content)
    content[place] ^= 0xFF
    return bytes(content)


@pytest.mark.parametrize("name", ["pacs", "imagenet9"], ids=["zip", "tar"])
@pytest.mark.parametrize(
    "fault", ["dead link", "web page", "empty", "half", "flipped byte", "hung up", "other data"]
)
def test_a_failed_download_names_address_and_folder_and_keeps_nothing(
    server, tmp_path, name, fault
):
    file = serve(server, name)
    whole = server.files.pop(file)
    half = whole[: len(whole) // 2]
    content, cause = {
        "dead link": (None, "404"),
        "web page": (b"\n<!DOCTYPE html><p>Quota exceeded", "web page"),
        "empty": (b"", "incomplete or damaged"),
        "half": (half, "incomplete or damaged"),
        "flipped byte": (flipped(whole, 70 if name == "pacs" else -6), "incomplete or damaged"),
        "hung up": (half, "Cannot download"),
        "other data": (archive(file, layout("vlcs")), f"is not {name}"),
    }[fault]
    if content is not None:
        server.files[file] = content
    server.withheld = len(half) if fault == "hung up" else 0
    with pytest.raises(UserError, match=cause) as caught:
        download(name, tmp_path)
    assert f"{server.url}/{file}" in str(caught.value)
    assert str(tmp_path / FOLDERS[name][0]) in str(caught.value)
    assert files_in(tmp_path) == {}


@pytest.mark.parametrize("name", ["pacs", "imagenet9"])
def test_a_stalled_download_goes_on_from_where_it_stopped(server, tmp_path, name, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT", 0.5)
    file, top = ARCHIVES[name]
    files = layout(name, top) | {f"{top}noise": random.Random(0).randbytes(1_500_000)}
    server.files[file], server.stall_at = archive(file, files), 1_200_000
    assert (download(name, tmp_path) / "noise").read_bytes() == files[f"{top}noise"]
    assert server.starts[0] == 0 < server.starts[-1] <= server.stall_at


@pytest.mark.parametrize(
    ("name", "page"), [("pacs", "dali-dl"), ("vlcs", "dali-dl"), ("office-home", "hemanthdv.org")]
)
def test_a_dead_drive_link_names_the_authors_page(tmp_path, name, page):
    with pytest.raises(UserError, match=f"404.*authors' page, https://.*{page}"):
        download(name, tmp_path)


def test_a_tar_is_unpacked_without_the_filters_that_python_3_11_2_lacks(tmp_path, monkeypatch):
    for name in ("data_filter", "FilterError"):
        monkeypatch.delattr(tarfile, name, raising=False)
    extract = tarfile.TarFile.extract
    monkeypatch.setattr(tarfile.TarFile, "extraction_filter", staticmethod(lambda m, _: m), False)
    monkeypatch.setattr(
        tarfile.TarFile,
        "extract",
        lambda self, member, path, set_attrs=True: extract(self, member, path, set_attrs),
    )
    (file := tmp_path / "a.tar.gz").write_bytes(archive(".tar.gz", {"./a/b": b"c"}))
    downloads.unpack(file, tmp_path / "out")
    assert files_in(tmp_path / "out") == {"a/b": b"c"}


def test_an_archive_saved_by_hand_is_used_and_kept(server, tmp_path):
    saved = tmp_path / "PACS.zip"
    saved.write_bytes(b"damaged")
    with pytest.raises(UserError, match=r"Cannot unpack .*PACS\.zip"):
        download("pacs", tmp_path)
    saved.write_bytes(archive(".zip", layout("pacs")))
    assert files_in(download("pacs", tmp_path)) == layout("pacs")
    assert saved.exists()
    assert server.requests == []


def test_other_files_in_the_place_are_never_replaced(server, tmp_path):
    (tmp_path / "PACS").mkdir()
    (tmp_path / "PACS" / "mine").write_bytes(b"work")
    with pytest.raises(UserError, match="Move it away"):
        download("pacs", tmp_path)
    with pytest.raises(UserError, match=r"Cannot write .*--data-dir"):
        download("pacs", tmp_path / "PACS" / "mine")
    assert files_in(tmp_path) == {"PACS/mine": b"work"}


def test_two_downloads_fetch_once_and_clear_what_a_killed_one_left(server, tmp_path):
    file = serve(server, "vlcs")
    (tmp_path / ".VLCS.partial").mkdir()
    (tmp_path / ".VLCS.partial" / "half").write_bytes(b"half")
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(download, ["vlcs"] * 2, [tmp_path] * 2)) == [tmp_path / "VLCS"] * 2
    assert files_in(tmp_path) == layout("vlcs", "VLCS/")
    assert server.requests == [file]


@pytest.mark.parametrize(
    ("suffix", "path", "link", "refused"),
    [
        (".zip", "../victim", None, False),
        (".zip", "{outside}/victim", None, False),
        (".tar.gz", "../victim", None, True),
        (".tar.gz", "{outside}/victim", None, False),
        (".tar.gz", "up/victim", (tarfile.SYMTYPE, "up", ".."), True),
        (".tar.gz", "here/file", (tarfile.SYMTYPE, "here", "."), True),
        (".tar.gz", "twin", (tarfile.LNKTYPE, "twin", "../victim"), True),
        (".tar.gz", "file", (tarfile.LNKTYPE, "twin", "absent"), True),
        (".tar.gz", "file", (tarfile.FIFOTYPE, "pipe", ""), True),
    ],
)
def test_an_archive_cannot_write_outside_its_folder(tmp_path, suffix, path, link, refused):
    outside, file = tmp_path / "outside", tmp_path / f"archive{suffix}"
    (outside / "inside").mkdir(parents=True)
    (outside / "victim").write_bytes(b"mine")
    members = {path.format(outside=outside): b"theirs"}
    file.write_bytes(archive(suffix, members, *filter(None, [link])))
    if refused:
        with pytest.raises(downloads.BadDownload):
            downloads.unpack(file, outside / "inside")
    else:
        downloads.unpack(file, outside / "inside")
    assert (outside / "victim").read_bytes() == b"mine"
    assert list(files_in(outside / "inside").values()) == ([] if refused else [b"theirs"])
