"""A real S3 server on this machine: MinIO, from conda-forge's package minio-server."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import pytest


class Server:
    """`variables` lead a client to it, and to nothing else."""

    def __init__(self, folder):
        if not shutil.which("minio"):
            pytest.skip("needs `minio` on the PATH: micromamba create -p DIR -c conda-forge minio-server")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.folder, self.address = folder, f"127.0.0.1:{free.getsockname()[1]}"
        (folder / "bucket").mkdir(parents=True)
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "only-for-tests",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        own = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": "only-for-tests", "HOME": str(self.folder.parent)}
        environment = os.environ | own | {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        command = ["minio", "server", "--quiet", "--address", self.address, self.folder]
        self.process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        for _ in range(600):
            with suppress(OSError):
                return urllib.request.urlopen(f"http://{self.address}/minio/health/cluster", timeout=5).close()
            time.sleep(0.1)
        raise TimeoutError("MinIO did not start")

    def kill(self):
        self.process.kill()
        self.process.wait()
