"""As much of the Hugging Face Hub as its client needs for one dataset, on loopback, with faults on demand."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa

REPO, TOKEN = "lab/evidence", "hf_writer"
PAGE = 2


@dataclass
class Answer:
    """`length` is the Content-Length to claim, if not the body's. A body may also be an iterator of pieces."""

    status: int = 200
    body: object = b""
    headers: dict = field(default_factory=dict)
    length: int | None = None


def as_json(value, status=200, **headers):
    return Answer(status, json.dumps(value).encode(), {"Content-Type": "application/json", **headers})


def refusal(status, message, code=None):
    return as_json({"error": message}, status, **{"X-Error-Message": message}, **{"X-Error-Code": code} if code else {})


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class Hub:
    """Large files are served from a second port, as the Hub's are from another host.

    `faults` maps a pattern for "METHOD path" to a function that may change the right answer.
    """

    def __init__(self):
        self.commits, self.refs, self.blobs, self.xet_chunks = {}, {}, {}, []
        self.requests, self.faults = [], {}
        self.private, self.lfs = False, True
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.url, self.cdn = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self.commit({".gitattributes": b"*.parquet filter=lfs"})

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    @property
    def files(self):
        return self.commits[self.refs["main"]]

    def commit(self, files, branch="main"):
        """`files` is the whole tree."""
        self.refs[branch] = commit = sha256(str(len(self.commits)).encode())[:40]
        self.commits[commit] = dict(files)
        self.blobs |= {sha256(content): content for content in files.values()}
        return commit

    def count(self, pattern):
        return sum(bool(re.search(pattern, line)) for line, _ in self.requests)

    def answer(self, method, target, headers, body):
        url = urlsplit(target)
        self.requests.append((line := f"{method} {url.path}", headers))
        answer = self._route(line, parse_qs(url.query), headers.get("Authorization"), body)
        for pattern, fault in list(self.faults.items()):
            if re.search(pattern, line):
                answer = fault(answer) or answer
        return answer

    def _route(self, line, query, authorization, body):
        if found := re.fullmatch(r"(GET|PUT) /blobs/(\w+)", line):
            return Answer(body=self.blobs.setdefault(found[2], body) if found[1] == "GET" else self._store(body))
        if line.split()[1].startswith(("/v1/", "/v2/")):
            return self._xet(line, body)
        found = re.fullmatch(r"\w+ (?:/api)?/datasets/([^/]+/[^/]+?)(?:\.git)?/([\w-]+)/([^/]+)(?:/(.+))?", line)
        if not found:
            return refusal(404, "Not found")
        repo, action, revision, rest = (part and unquote(part) for part in found.groups())
        if authorization not in (None, f"Bearer {TOKEN}", "Bearer hf_reader"):
            return refusal(401, "Invalid credentials in Authorization header")
        if repo != REPO or (self.private and not authorization):
            return refusal(404, "Not found", "RepoNotFound") if authorization else refusal(401, "Invalid username")
        if action not in ("revision", "tree", "resolve") and authorization != f"Bearer {TOKEN}":
            return refusal(403, "You need a write token")
        if action == "info":
            return self._lfs_batch(json.loads(body))
        if (commit := self.refs.get(revision, revision)) not in self.commits:
            return refusal(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        match action:
            case "revision":
                # Clients before version 1 ask here whether to use Xet.
                return as_json({"id": REPO, "sha": commit, "xetEnabled": True})
            case "tree":
                return self._tree(commit, int(query.get("cursor", [0])[0]))
            case "resolve" if self._in_lfs(rest):
                return Answer(302, headers={"Location": f"{self.cdn}/blobs/{sha256(self.commits[commit][rest])}"})
            case "resolve":
                return Answer(body=self.commits[commit][rest])
            case "preupload":
                paths = [file["path"] for file in json.loads(body)["files"]]
                modes = {path: "lfs" if self._in_lfs(path) else "regular" for path in paths}
                return as_json({"files": [{"path": p, "uploadMode": modes[p], "shouldIgnore": False} for p in paths]})
            case "xet-write-token":
                grant = {"casUrl": self.cdn, "accessToken": "xet", "exp": 2**33}
                names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
                return as_json(grant, **dict(zip(names, map(str, grant.values()), strict=True)))
        return self._commit(revision, [json.loads(line) for line in body.splitlines()])

    def _in_lfs(self, path):
        return self.lfs and path.endswith(".parquet")

    def _store(self, content):
        self.blobs[sha256(content)] = content
        return b""

    def _tree(self, commit, start):
        entries = [{"type": "directory", "path": "records", "oid": "0" * 40, "size": 0}]
        for path, content in sorted(self.commits[commit].items()):
            blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
            entries.append({"type": "file", "path": path, "size": len(content), "oid": blob})
            if self._in_lfs(path):
                # The blob is then the pointer to the content.
                entries[-1] |= {
                    "oid": "0" * 40,
                    "lfs": {"oid": sha256(content), "size": len(content), "pointerSize": 130},
                }
        more = f'<{self.url}/api/datasets/{REPO}/tree/{commit}?cursor={start + PAGE}>; rel="next"'
        return as_json(entries[start : start + PAGE], **{"Link": more} if start + PAGE < len(entries) else {})

    def _lfs_batch(self, request):
        def actions(oid):
            return {} if oid in self.blobs else {"actions": {"upload": {"href": f"{self.cdn}/blobs/{oid}"}}}

        # Clients of version 1 ask here whether to use Xet. Later ones just do.
        transfer = "xet" if "xet" in request["transfers"] else "basic"
        return as_json({"transfer": transfer, "objects": [each | actions(each["oid"]) for each in request["objects"]]})

    def _xet(self, line, body):
        if line.startswith("POST /v1/xorbs/"):
            self.xet_chunks += _xorb_chunks(body)
            return as_json({"was_inserted": True})
        return as_json({"result": 1}) if line == "POST /v1/shards" else refusal(404, "Not found")

    def _commit(self, branch, lines):
        files = dict(self.commits[self.refs[branch]])
        # A file that came through Xet is a run of chunks.
        for start in range(len(self.xet_chunks)):
            for end in range(start, len(self.xet_chunks)):
                self._store(b"".join(self.xet_chunks[start : end + 1]))
        for kind, value in ((line["key"], line["value"]) for line in lines[1:]):
            if kind == "lfsFile" and value["oid"] not in self.blobs:
                return refusal(400, "An LFS pointer points to a file that does not exist")
            files[value["path"]] = self.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
        self.message = lines[0]["value"]
        commit = self.commit(files, branch)
        return as_json({"commitOid": commit, "commitUrl": f"{self.url}/datasets/{REPO}/commit/{commit}"})


def _xorb_chunks(body):
    """Each has a version, its packed size, a scheme and its size. Scheme 2 is LZ4 after grouping by byte position."""
    while body and not body.startswith(b"XETBLOB"):
        packed, scheme, size = int.from_bytes(body[1:4], "little"), body[4], int.from_bytes(body[5:8], "little")
        chunk, body = body[8 : 8 + packed], body[8 + packed :]
        chunk = pa.decompress(chunk, size, "lz4", asbytes=True) if scheme else chunk
        if scheme == 2:
            grouped, chunk = chunk, bytearray(size)
            for lane in range(4):
                count = len(chunk[lane::4])
                chunk[lane::4], grouped = grouped[:count], grouped[count:]
        yield bytes(chunk)


class _Handler(BaseHTTPRequestHandler):
    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _serve(self):
        answer = self.server.hub.answer(self.command, self.path, self.headers, self._body())
        whole = isinstance(answer.body, bytes)
        try:
            self.send_response(answer.status)
            length = {"Content-Length": answer.length or len(answer.body)} if whole else {}
            for name, value in (answer.headers | length).items():
                self.send_header(name, str(value))
            self.end_headers()
            for piece in [answer.body] if whole else answer.body:
                self.wfile.write(piece)
        except ConnectionError:
            pass

    do_GET = do_POST = do_PUT = _serve

    def log_message(self, *args):
        pass
