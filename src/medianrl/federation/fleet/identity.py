"""A folder of keys: the server's, an agent's or the authority's."""

from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization

from medianrl.errors import InputError
from medianrl.runs.files import reading

KEY, CERTIFICATE, AUTHORITY = "key.pem", "certificate.pem", "authority.pem"
# The authority signs this name for the server alone, so the server needs no host name of its own.
SERVER_NAME = "server.medianrl.invalid"


class Identity(NamedTuple):
    folder: Path
    name: str
    """server, or agent-0 and so on."""
    key: bytes
    certificate: bytes
    authority: bytes


def fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def name_of(certificate: x509.Certificate) -> str:
    return certificate.subject.rfc4514_string().removeprefix("CN=")


def load_identity(folder: Path | None, role: str) -> Identity:
    """`role` is server or agent. TLS would refuse bad keys too, but without saying why."""
    example = "keys/server" if role == "server" else "keys/agent-0"
    if folder is None:
        raise InputError(f"credentials: give a folder such as {example}; `medianrl credentials keys` makes them")
    path = folder.expanduser().absolute()
    if not (path / CERTIFICATE).is_file():
        raise InputError(f"credentials: {folder} holds no {CERTIFICATE}; give a folder such as {example}")
    with reading(path / AUTHORITY):
        authority = x509.load_pem_x509_certificate(authority_text := (path / AUTHORITY).read_bytes())
    with reading(path / CERTIFICATE):
        certificate = x509.load_pem_x509_certificate(text := (path / CERTIFICATE).read_bytes())
    with reading(path / KEY):
        key = serialization.load_pem_private_key(key_text := (path / KEY).read_bytes(), None)

    if not name_of(certificate).startswith(role):
        raise InputError(f"credentials: {folder} is for {name_of(certificate)}; give a folder such as {example}")
    if key.public_key() != certificate.public_key():
        raise InputError(f"credentials: {folder / KEY} is not the key of its {CERTIFICATE}")
    try:
        certificate.verify_directly_issued_by(authority)
    except (ValueError, TypeError, InvalidSignature):
        raise InputError(
            f"credentials: {folder / CERTIFICATE} is from another authority than its {AUTHORITY}"
        ) from None
    check_dates(folder, text)
    return Identity(path, name_of(certificate), key_text, text, authority_text)


def check_dates(folder: Path, text: bytes) -> None:
    certificate = x509.load_pem_x509_certificate(text)
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if datetime.now(UTC) > end:
        raise InputError(f"credentials: {folder} expired on {end:%Y-%m-%d}; renew it with `medianrl credentials`")
    if datetime.now(UTC) < start:
        raise InputError(f"credentials: {folder} is not valid before {start:%Y-%m-%d}; check this machine's clock")
