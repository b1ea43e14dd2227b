"""As much of the Hugging Face Hub's HTTP interface as streaming a dataset or fetching a tokenizer needs."""

import hashlib
import json
import os
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # (repository, branch or commit) -> (commit, files)
        self.requests = []  # (method, path)
        self.gated = set()  # repositories that want a login
        self.drops = {}  # file -> how many more of its downloads break off half way
        self.limits = {}  # part of a path -> how many more requests for it get 429
        self.page_size = 1000  # entries in one page of a listing
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish(self, repository, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions[repository, branch] = self.revisions[repository, commit] = commit, files

    def downloads(self):
        return [path.rsplit("/", 1)[1] for method, path in self.requests if method == "GET" and "/resolve/" in path]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=(), drop=False):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if drop else body)

    def reply_in_pages(self, url, entries):
        query = dict(parse_qsl(url.query))
        start = int(query.get("cursor", 0))
        end = start + self.server.page_size
        following = f"{self.server.url}{url.path}?{urlencode(query | {'cursor': end})}"
        self.reply(200, entries[start:end], {"Link": f'<{following}>; rel="next"'} if end < len(entries) else {})

    def respond(self):
        url, hub = urlsplit(self.path), self.server
        hub.requests.append((self.command, url.path))
        route = r"(?:/api)?(?:/datasets)?/([^/]+/[^/]+)(?:/(revision|tree|resolve|paths-info)/([^/]+)/?(.*))?"
        repository, action, revision, path = re.fullmatch(route, unquote(url.path)).groups()
        for part, count in hub.limits.items():
            if count and part in url.path:
                hub.limits[part] -= 1
                return self.reply(429, headers={"RateLimit": '"api";r=0;t=1', "Retry-After": 1})
        if repository in hub.gated:
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if (repository, revision or "main") not in hub.revisions:
            code = "RevisionNotFound" if (repository, "main") in hub.revisions else "RepoNotFound"
            return self.reply(404, headers={"X-Error-Code": code})
        commit, files = hub.revisions[repository, revision or "main"]
        missing = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        entries = [{"type": "file", "path": name, "size": len(body), "oid": commit} for name, body in files.items()]
        folders = sorted({name.rpartition("/")[0] for name in files} - {""})
        entries += [{"type": "directory", "path": name, "oid": commit} for name in folders]
        if action == "tree":
            deep = "recursive=true" in url.query.lower()
            inside = [e for e in entries if e["path"].rpartition("/")[0] == path or (deep and not path)]
            return self.reply_in_pages(url, inside) if inside else self.reply(404, headers=missing)
        if action == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            return self.reply(200, [entry for entry in entries if f"paths={entry['path']}&" in asked + "&"])
        if action != "resolve":
            return self.reply(200, {"id": repository, "sha": commit, "siblings": [{"rfilename": f} for f in files]})
        if path not in files:
            return self.reply(404, headers={} if repository.startswith("mirror/") else missing)
        body = files[path]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        drop = self.command == "GET" and hub.drops.get(path, 0) > 0
        if drop:
            hub.drops[path] -= 1
        return self.reply(206 if span else 200, body[int(span[1]) : int(span[2]) + 1] if span else body, headers, drop)

    do_GET = do_HEAD = do_POST = respond


def point_client_at(url, home):
    """Run first in a fresh process: the Hub's clients read their settings when they are imported."""
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(HF_ENDPOINT=url, HF_HOME=home, HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1")
    time.sleep = lambda _: None  # the clients wait minutes in all between their retries

    def only_the_stand_in(event, arguments):
        if event == "socket.getaddrinfo":
            assert f"http://{arguments[0]}:{arguments[1]}" == url

    sys.addaudithook(only_the_stand_in)


def fetch(repository, file):
    from huggingface_hub import hf_hub_download

    hf_hub_download(repository, file)


def prepare(settings):
    """What a run would see."""
    from data.corpus import Corpus
    from tests.data.helpers import texts_of

    corpus = Corpus(**settings)
    (rows,), _, validation = corpus.splits()
    first_epoch = [rows[n] for n in range(rows.first_epoch_rows)]
    return {
        "stored": texts_of(rows.documents.store.documents()),
        "valid": [text for held in validation.values() for text in texts_of(held.documents)],
        "rows": [[(int(documents.starts[d]), *rest) for d, *rest in pieces] for documents, pieces in first_epoch],
        "content": corpus.content(0, rows.documents.store),
    }


def sides(settings):
    """The texts that each source of a mixture trains on, and those that validate."""
    from data.corpus import Corpus
    from tests.data.helpers import texts_of

    rows, _, validation = Corpus(**settings).splits()
    valid = [text for held in validation.values() for text in texts_of(held.documents)]
    return {"trained": [texts_of(each.documents) for each in rows], "valid": valid}
