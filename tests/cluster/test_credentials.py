"""Creation and validation of the cluster's TLS credentials."""

import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sf3d_jax.cluster.credentials import ensure_credentials
from sf3d_jax.errors import InputError


def test_concurrent_calls_return_the_same_private_credentials(tmp_path):
    directory = tmp_path / "config/credentials"
    barrier = threading.Barrier(8)

    def read_credentials(_):
        barrier.wait()
        return ensure_credentials(directory).read_bytes()

    with ThreadPoolExecutor(barrier.parties) as executor:
        assert len(set(executor.map(read_credentials, range(barrier.parties)))) == 1
    [path] = directory.iterdir()
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_credentials_that_other_users_can_read_are_rejected(tmp_path):
    path = ensure_credentials(tmp_path)
    path.chmod(0o640)
    with pytest.raises(InputError, match=r"credentials\.pem: other users .*mode 640.*chmod 600"):
        ensure_credentials(tmp_path)
    path.unlink()
    tmp_path.chmod(0o755)
    with pytest.raises(InputError, match=r"other users .*mode 755.*chmod 700"):
        ensure_credentials(tmp_path)
    assert not path.exists()


def test_a_truncated_file_or_a_mismatched_key_is_rejected(tmp_path):
    path = ensure_credentials(tmp_path / "first")
    key, separator, certificate = path.read_text().partition("-----BEGIN CERTIFICATE")
    mismatched_key = ensure_credentials(tmp_path / "second").read_text().partition(separator)[0]
    for content in (key, mismatched_key + separator + certificate):
        path.write_text(content)
        with pytest.raises(InputError, match="is not a key and certificate"):
            ensure_credentials(path.parent)
