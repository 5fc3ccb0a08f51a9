"""A server for a recipe to launch, which starts in an instant: it passes each request on to a test's own server.

    relay.py PORT URL FILE LIMIT

It starts a child in another session, writes both process ids and FILE to relay.json, and dies after LIMIT chats.
"""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

port, url, file, limit = sys.argv[1:5]
chats = []


class Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)) or None
        chats.extend([body] * ("chat" in self.path))
        if len(chats) > int(limit):
            print("out of memory", *sys.argv[5:], flush=True)
            os._exit(7)
        try:
            reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url + self.path, body)
        except urllib.error.HTTPError as error:
            reply = error
        self.send_response_only(reply.status)
        self.end_headers()
        self.wfile.write(reply.read())

    do_POST = do_GET


child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"], start_new_session=True)
facts = {"pids": [os.getpid(), child.pid], "file": file, "key": os.environ.get("WOQ_TARGET_API_KEY")}
Path("relay.json").write_text(json.dumps(facts))
ThreadingHTTPServer(("127.0.0.1", int(port)), Relay).serve_forever()
