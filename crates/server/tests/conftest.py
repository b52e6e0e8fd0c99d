import time

import parrot
import pytest
from served import LLAMA, Server


@pytest.fixture(scope="session")
def parrot_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "parrot.gguf"
    parrot.write(path)
    return path


@pytest.fixture(scope="session")
def server(parrot_file, tmp_path_factory):
    """For tests that leave it as it was."""
    own = Server(tmp_path_factory.mktemp("home"), parrot_file, LLAMA, "-c", "1024", "--parallel", "4")
    yield own
    own.stop()


@pytest.fixture
def serve(tmp_path):
    started = []

    def start(*arguments, **options):
        started.append(Server(tmp_path, *arguments, **options))
        return started[-1]

    yield start
    for own in started:
        own.stop()


@pytest.fixture
def scripted(serve, tmp_path):
    """Serves a model that always says these tokens."""

    def start(*script, template=parrot.PLAIN, control=(), flags=()):
        path = parrot.write(tmp_path / f"{time.monotonic_ns()}.gguf", script, {}, template, control)
        return serve(path, "--alias", "m", "-c", "4096", *flags)

    return start
