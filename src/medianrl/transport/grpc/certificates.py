"""TLS keys and certificates: loading the server's or an agent's, and the authority that issues them."""

import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from medianrl.core.errors import InputError
from medianrl.core.files import reading, write_whole

KEY, CERTIFICATE, AUTHORITY = "key.pem", "certificate.pem", "authority.pem"
# The authority signs this name for the server alone, so the server needs no host name of its own.
SERVER_NAME = "server.medianrl.invalid"
_PEM = serialization.Encoding.PEM
_AUTHORITY_DAYS = 36_500
_CLOCK_SKEW = timedelta(days=1)


class Identity(NamedTuple):
    """The PEM files of the server or of one agent."""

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
    """Load and check the keys of a "server" or an "agent". TLS would refuse bad ones too, but not say why."""
    example = "keys/server" if role == "server" else "keys/agent-0"
    if folder is None:
        raise InputError(f"credentials: give a folder such as {example}; `medianrl credentials keys` makes them")
    path = folder.expanduser().absolute()
    if not (path / CERTIFICATE).is_file():
        raise InputError(f"credentials: {folder} holds no {CERTIFICATE}; give a folder such as {example}")
    authority, authority_text = _read_certificate(path / AUTHORITY)
    certificate, text = _read_certificate(path / CERTIFICATE)
    key, key_text = _read_key(path / KEY)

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


def _read_key(path: Path) -> tuple[Any, bytes]:
    with reading(path):
        return serialization.load_pem_private_key(text := path.read_bytes(), None), text


def _read_certificate(path: Path) -> tuple[x509.Certificate, bytes]:
    with reading(path):
        return x509.load_pem_x509_certificate(text := path.read_bytes()), text


def check_dates(folder: Path, text: bytes) -> None:
    certificate = x509.load_pem_x509_certificate(text)
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if datetime.now(UTC) > end:
        raise InputError(f"credentials: {folder} expired on {end:%Y-%m-%d}; renew it with `medianrl credentials`")
    if datetime.now(UTC) < start:
        raise InputError(f"credentials: {folder} is not valid before {start:%Y-%m-%d}; check this machine's clock")


class Authority(NamedTuple):
    """The fleet's own certificate authority."""

    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def create(cls, folder: Path) -> Self:
        key, name = ec.generate_private_key(ec.SECP256R1()), _name(f"authority-{secrets.token_hex(8)}")
        builder = _builder(name, name, key, _AUTHORITY_DAYS).add_extension(
            x509.BasicConstraints(True, 0), critical=True
        )
        authority = cls(key, builder.sign(key, hashes.SHA256()))
        authority._store(folder, *authority)
        return authority

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(_read_key(folder / KEY)[0], _read_certificate(folder / CERTIFICATE)[0])

    def issue(self, folder: Path, days: float) -> str:
        """Write the keys of the party that `folder` is named after, and give the certificate's fingerprint.

        An agent's certificate cannot serve, so no agent can pose as the server.
        """
        key, serves = ec.generate_private_key(ec.SECP256R1()), folder.name == "server"
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if serves else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = _builder(_name(folder.name), self.certificate.subject, key, days)
        builder = builder.add_extension(x509.BasicConstraints(False, None), critical=True)
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
        if serves:
            builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        self._store(folder, key, certificate := builder.sign(self.key, hashes.SHA256()))
        return fingerprint(certificate)

    def _store(self, folder: Path, key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> None:
        folder.mkdir(0o700, exist_ok=True)
        (folder / KEY).unlink(missing_ok=True)
        (folder / KEY).touch(0o600, exist_ok=False)  # private before it holds anything
        text = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        (folder / KEY).write_bytes(text)
        write_whole(folder / AUTHORITY, self.certificate.public_bytes(_PEM))
        write_whole(folder / CERTIFICATE, certificate.public_bytes(_PEM))


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _builder(
    name: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: float
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder().subject_name(name).issuer_name(issuer).public_key(key.public_key())
    builder = builder.not_valid_before(now - _CLOCK_SKEW).not_valid_after(now + timedelta(days))
    return builder.serial_number(x509.random_serial_number())
