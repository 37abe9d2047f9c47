#!/usr/bin/env python3
"""Send and consume messages through a relay's JSON API.

    export FEDRELAY_API=http://127.0.0.1:7400 FEDRELAY_TOKEN=...
    mail.py send DOMAIN MAILBOX ID TEXT
    mail.py consume MAILBOX [COUNT]
"""

import base64
import http.client
import json
import os
import random
import sys
import time
import urllib.error
import urllib.request


class Refused(Exception):
    """The text starts with a reason, such as UNKNOWN_PEER."""


def call(method, request, patience=60):
    """Make a call, and repeat it while that may help. Ids make a repeat harmless."""
    post = urllib.request.Request(
        f"{os.environ.get('FEDRELAY_API', 'http://127.0.0.1:7400')}/fedrelay.v1.MessageService/{method}",
        json.dumps(request).encode(),
        {"Authorization": f"Bearer {os.environ['FEDRELAY_TOKEN']}", "Content-Type": "application/json"},
    )
    deadline, pause = time.monotonic() + patience, 0.1
    while True:
        try:
            with urllib.request.urlopen(post, timeout=60) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            if error.code not in (429, 502, 503, 504) or time.monotonic() > deadline:
                is_json = error.headers.get_content_type() == "application/json"
                raise Refused(json.load(error)["message"] if is_json else error) from None
        except (OSError, http.client.HTTPException):  # No answer came.
            if time.monotonic() > deadline:
                raise
        time.sleep(random.uniform(pause / 2, pause))
        pause = min(2 * pause, 3)


def send(domain, mailbox, message_id, text):
    message = {"id": message_id, "payload": base64.b64encode(text.encode()).decode()}
    response = call("Send", {"to": [domain], "mailbox": mailbox, "messages": [message]})
    print("queued" if response.get("accepted") else "already sent")  # A zero is left out.


def consume(mailbox, count="inf"):
    left = float(count)
    while left > 0:
        response = call("Fetch", {"mailbox": mailbox, "wait": "30s", "maxMessages": int(min(left, 100))})
        deliveries = response.get("deliveries", [])
        for delivery in deliveries:
            message = delivery["message"]
            payload = base64.b64decode(message.get("payload", ""))
            print(delivery["from"], repr(message["id"]), repr(payload.decode(errors="replace")), flush=True)
        if deliveries:
            # Only after the work is done: a crash before this loses nothing.
            call("Ack", {"receipts": [delivery["receipt"] for delivery in deliveries]})
        left -= len(deliveries)


if __name__ == "__main__":
    command = {("send", 6): send, ("consume", 3): consume, ("consume", 4): consume}.get((*sys.argv[1:2], len(sys.argv)))
    if not command or "FEDRELAY_TOKEN" not in os.environ:
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    try:
        command(*sys.argv[2:])
    except (Refused, OSError) as error:
        sys.exit(f"mail.py: {error}")
