"""One model behind WSGI, ASGI and Celery. Each request or task is one inference."""

import functools
import os
from pathlib import Path

import numpy as np
from celery import Celery

from layertap.pipe.service.recording import pump
from layertap.runtime import InferenceSession
from tests.support.networks import small_network


@functools.cache
def session():
    pump.INTERVAL_S = 600  # so that all is still to be sent when the server stops
    return InferenceSession(small_network(), backends=["CpuRef"])


def infer():
    feed = {each.name: np.ones([1, *each.shape[1:]], each.dtype) for each in session().get_inputs()}
    session().run(None, feed)
    return str(os.getpid()).encode()


def wsgi(_, start_response):
    start_response("200 OK", [])
    return [infer()]


async def asgi(scope, receive, send):
    assert scope["type"] == "http"
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": infer()})


queue = Celery(broker="filesystem://")
queue.conf.broker_transport_options = {"data_folder_in": ".", "data_folder_out": "."}
queue.conf.worker_enable_remote_control = False


@queue.task(name="infer")
def task():
    with Path("done").open("ab") as done:
        done.write(infer() + b"\n")


if os.environ.get("PRELOAD"):
    session()
