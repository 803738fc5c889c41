"""The mutual TLS credentials that the processes of a job share.

One PEM file holds a private key and a self-signed certificate. That certificate is both the
identity of every process and its only trusted certificate authority.
"""

import os
import stat
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sf3d_jax.cluster.environment import CREDENTIALS_VARIABLE
from sf3d_jax.errors import InputError

CREDENTIALS_FILE_NAME = "credentials.pem"
# Peers are verified by this URI instead of a host name, so one certificate serves every machine.
PEER_URI_PREFIX = "sf3d://cluster/"


def ensure_credentials(directory: Path) -> Path:
    """Return the credentials file in `directory`, and create both on first use.

    Raise `InputError` if another user has access to either, or if the file is invalid.
    """
    directory = Path(os.path.expanduser(directory)).absolute()
    path = directory / CREDENTIALS_FILE_NAME
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        _check_private(directory, expected_mode=0o700)
        if not path.exists():
            _create_exclusively(path, _generate_credentials())
        _check_private(path, expected_mode=0o600)
        _validate_credentials(path)
    except OSError as error:
        raise InputError(
            f"{directory}: cannot be used for credentials ({error.strerror}); "
            f"set {CREDENTIALS_VARIABLE} to a writable directory"
        ) from None
    return path


def get_mtls_options(credentials_file: Path) -> dict[str, Any]:
    """Return the keyword arguments that make `jax.distributed` require mutual TLS."""
    return {
        "mtls_cert_file": str(credentials_file),
        "mtls_key_file": str(credentials_file),
        "mtls_ca_file": str(credentials_file),
        "mtls_peer_uri_prefix": PEER_URI_PREFIX,
        "verify_secure_credentials": True,
    }


def _check_private(path: Path, expected_mode: int) -> None:
    file_status = path.stat()
    if file_status.st_uid != os.geteuid():
        raise InputError(
            f"{path}: is owned by another user (uid {file_status.st_uid}); "
            f"set {CREDENTIALS_VARIABLE} to a directory that you own"
        )
    if file_status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise InputError(
            f"{path}: other users can access these credentials (mode "
            f"{stat.S_IMODE(file_status.st_mode):o}); run `chmod {expected_mode:o}` on it, or set "
            f"{CREDENTIALS_VARIABLE} to a new directory"
        )


def _create_exclusively(path: Path, content: bytes) -> None:
    """Publish `content` atomically with mode 600. An existing file is never replaced."""
    with tempfile.NamedTemporaryFile(dir=path.parent) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        with suppress(FileExistsError):
            os.link(file.name, path)  # unlike a rename, this never replaces an existing file


def _generate_credentials() -> bytes:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "sf3d-jax")])
    uri = x509.UniformResourceIdentifier(f"{PEER_URI_PREFIX}process")
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # Neither clock skew nor expiry may fail a job. The end date is RFC 5280's "no expiry".
        .not_valid_before(datetime(2000, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.SubjectAlternativeName([uri]), critical=False)
        .sign(key, hashes.SHA256())
    )
    key_pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return key_pem + certificate.public_bytes(serialization.Encoding.PEM)


def _validate_credentials(path: Path) -> None:
    """Validate `path` early, since gRPC would fail every handshake without naming the cause."""
    from cryptography import x509
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    content = path.read_bytes()
    try:
        key = load_pem_private_key(content, password=None)
        certificate = x509.load_pem_x509_certificate(content)
        certificate.verify_directly_issued_by(certificate)
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        uris = names.get_values_for_type(x509.UniformResourceIdentifier)
        has_peer_uri = any(uri.startswith(PEER_URI_PREFIX) for uri in uris)
        is_valid = has_peer_uri and certificate.public_key() == key.public_key()
    except ValueError, TypeError, x509.ExtensionNotFound, InvalidSignature:
        is_valid = False
    if not is_valid:
        raise InputError(
            f"{path}: is not a key and certificate generated by sf3d; copy it again from the "
            "machine of process 0, or delete it to generate new credentials"
        )
