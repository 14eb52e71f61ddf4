"""TLS keys and certificates: loading the server's or an agent's, and the authority that issues them."""

import re
import secrets
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from medianrl.core.errors import InputError, printable
from medianrl.core.files import reading, write_whole

KEY, CERTIFICATE, AUTHORITY, REQUEST = "key.pem", "certificate.pem", "authority.pem", "request.pem"
# The authority signs this name for the server alone, so the server needs no host name of its own.
SERVER_NAME = "server.medianrl.invalid"
_PEM = serialization.Encoding.PEM
_PURPOSES = {"server": ExtendedKeyUsageOID.SERVER_AUTH, "agent": ExtendedKeyUsageOID.CLIENT_AUTH}
_AUTHORITY_DAYS, _LARGEST_FILE = 36_500, 2_000_000
_CLOCK_SKEW = timedelta(days=1)


class Identity(NamedTuple):
    """The PEM files of the server or of one agent."""

    folder: Path
    name: str
    """Such as server, agent-0, or the name that a company's authority gave it."""
    key: bytes
    certificate: bytes
    authority: bytes
    server_name: str | None = SERVER_NAME
    """What the server's certificate must name. Under a company's authority, by default the host that is dialled."""


def fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def name_of(certificate: x509.Certificate | x509.CertificateSigningRequest) -> str:
    return printable(certificate.subject.rfc4514_string().removeprefix("CN="))


def _is_ours(authority: x509.Certificate) -> bool:
    return re.fullmatch("authority-[0-9a-f]{16}", name_of(authority)) is not None


def load_identity(folder: Path | None, role: str) -> Identity:
    """Load and check the keys of a "server" or an "agent". TLS would refuse bad ones too, but not say why."""
    example = "keys/server" if role == "server" else "keys/agent-0"
    if folder is None:
        raise InputError(f"credentials: give a folder such as {example}; `medianrl credentials keys` makes them")
    path = folder.expanduser().absolute()
    if not (path / CERTIFICATE).is_file():
        enrolled = f"have its {REQUEST} enrolled, and copy the two files back"
        advice = enrolled if (path / REQUEST).exists() else f"give a folder such as {example}"
        raise InputError(f"credentials: {folder} holds no {CERTIFICATE}; {advice}")
    authorities, chain = read_certificates(path / AUTHORITY), read_certificates(path / CERTIFICATE)
    key, name, is_ours = _read_key(path / KEY), name_of(chain[0]), any(map(_is_ours, authorities))
    if not _may(chain[0], role):
        raise InputError(f"credentials: {folder} is for {name}, not for any {role}; give a folder such as {example}")
    if key.public_key() != chain[0].public_key():
        raise InputError(f"credentials: {folder / KEY} is not the key of its {CERTIFICATE}")
    # A company may have one authority for servers and another for devices. The file holds that of the other end.
    if all(map(_is_ours, authorities)) and not _leads_to(chain, authorities):
        raise InputError(f"credentials: {folder / CERTIFICATE} is from another authority than its {AUTHORITY}")
    check_dates(folder, text := _encode(chain))
    return Identity(path, name, _encode_key(key), text, _encode(authorities), SERVER_NAME if is_ours else None)


def _may(certificate: x509.Certificate, role: str) -> bool:
    """Whether it may be used by a "server" or an "agent". One that states no purposes has them all."""
    stated = {type(each.value): each.value for each in certificate.extensions}
    if (purposes := stated.get(x509.ExtendedKeyUsage)) is None:
        return not getattr(stated.get(x509.BasicConstraints), "ca", False)
    return _PURPOSES[role] in purposes


def _leads_to(chain: list[x509.Certificate], authorities: list[x509.Certificate]) -> bool:
    def issued(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
        with suppress(ValueError, TypeError, InvalidSignature):
            certificate.verify_directly_issued_by(issuer)
            return True
        return False

    first, *rest = chain
    if any(issued(first, authority) for authority in authorities):
        return True
    return bool(rest) and issued(first, rest[0]) and _leads_to(rest, authorities)


def checked_agent(file: Path, server: Path) -> str:
    """The fingerprint of an agent's certificate, if the server's TLS will take it."""
    chain = read_certificates(file)
    if not _may(chain[0], "agent"):
        raise InputError(
            f"enrol: {file} is the certificate of {name_of(chain[0])}, which is not for clients or is an authority's"
        )
    if not _leads_to(chain, read_certificates(server / AUTHORITY)):
        raise InputError(
            f"enrol: {file} is not from an authority in {server / AUTHORITY}; put any intermediate ones after it"
        )
    if datetime.now(UTC) > (end := chain[0].not_valid_after_utc):
        raise InputError(f"enrol: {file} expired on {end:%Y-%m-%d}")
    return fingerprint(chain[0])


def write_request(folder: Path) -> Path:
    """A request for a certificate, in the folder's name. A key that is there already is kept."""
    if not (folder / KEY).exists():
        _write_key(folder, ec.generate_private_key(ec.SECP256R1()))
    builder = x509.CertificateSigningRequestBuilder().subject_name(
        _name(folder.resolve().name.encode()[:64].decode(errors="ignore") or "device")
    )
    write_whole(folder / REQUEST, builder.sign(_read_key(folder / KEY), hashes.SHA256()).public_bytes(_PEM))
    return folder / REQUEST


def read_request(file: Path) -> Any:
    """The public key that it asks a certificate for, or None if the file is no request."""
    with reading(file):
        if b"CERTIFICATE REQUEST-----" not in (text := _read(file)):
            return None
        if not (request := x509.load_pem_x509_csr(text)).is_signature_valid:
            raise ValueError("its signature is wrong")
        return request.public_key()


def _read(path: Path) -> bytes:
    if path.stat().st_size > _LARGEST_FILE or b"-----BEGIN" not in (text := path.read_bytes()):
        raise ValueError("it is no PEM file, which has a line that begins with -----BEGIN")
    return text


def _read_key(path: Path) -> Any:
    with reading(path):
        return serialization.load_pem_private_key(_read(path), None)


def read_certificates(path: Path) -> list[x509.Certificate]:
    with reading(path):
        if b"BEGIN CERTIFICATE-" not in (text := _read(path)):
            raise ValueError("it holds no certificate" + ", but a private key" * (b"PRIVATE KEY" in text))
        return x509.load_pem_x509_certificates(text)


def _encode(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(each.public_bytes(_PEM) for each in certificates)


def _encode_key(key: Any) -> bytes:
    return bytes(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))


def _write_key(folder: Path, key: ec.EllipticCurvePrivateKey) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    (folder / KEY).unlink(missing_ok=True)
    (folder / KEY).touch(0o600, exist_ok=False)  # private before it holds anything
    (folder / KEY).write_bytes(_encode_key(key))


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
        builder = _builder(name, name, key.public_key(), _AUTHORITY_DAYS)
        builder = builder.add_extension(x509.BasicConstraints(True, 0), critical=True)
        authority = cls(key, builder.sign(key, hashes.SHA256()))
        _write_key(folder, key)
        authority._store(folder, authority.certificate)
        return authority

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(_read_key(folder / KEY), read_certificates(folder / CERTIFICATE)[0])

    def issue(self, folder: Path, days: float, public_key: Any = None) -> str:
        """Write the certificate of the party that `folder` is named after, and give its fingerprint.

        Without a `public_key` it also makes the key. No agent's certificate can pose as the server's.
        """
        if public_key is None:
            _write_key(folder, key := ec.generate_private_key(ec.SECP256R1()))
            public_key = key.public_key()
        else:
            folder.mkdir(0o700, exist_ok=True)
            (folder / KEY).unlink(missing_ok=True)  # that of the certificate which this one replaces
        role = "server" if folder.name == "server" else "agent"
        builder = _builder(_name(folder.name), self.certificate.subject, public_key, days)
        builder = builder.add_extension(x509.BasicConstraints(False, None), critical=True)
        builder = builder.add_extension(x509.ExtendedKeyUsage([_PURPOSES[role]]), critical=False)
        if role == "server":
            builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        self._store(folder, certificate := builder.sign(self.key, hashes.SHA256()))
        return fingerprint(certificate)

    def _store(self, folder: Path, certificate: x509.Certificate) -> None:
        write_whole(folder / AUTHORITY, self.certificate.public_bytes(_PEM))
        write_whole(folder / CERTIFICATE, certificate.public_bytes(_PEM))


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _builder(name: x509.Name, issuer: x509.Name, public_key: Any, days: float) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder().subject_name(name).issuer_name(issuer).public_key(public_key)
    builder = builder.not_valid_before(now - _CLOCK_SKEW).not_valid_after(now + timedelta(days))
    return builder.serial_number(x509.random_serial_number())
