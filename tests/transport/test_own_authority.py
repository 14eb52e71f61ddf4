"""A company's own certificates, and keys that never leave their device."""

import shutil
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID as Purpose
from fleet_rig import rig as rig

import medianrl
from medianrl import InputError

PEM = serialization.Encoding.PEM


def certify(name, issuer=None, extensions=(), days=9):
    """Gives (key, certificate). Without extensions it is an authority."""
    key, subject, now = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(name), datetime.now(UTC)
    names = issuer[1].subject if issuer else subject, subject
    builder = x509.CertificateBuilder(*names, key.public_key(), x509.random_serial_number())
    builder = builder.not_valid_before(now - timedelta(9)).not_valid_after(now + timedelta(days))
    for extension in extensions or [x509.BasicConstraints(True, None)]:
        builder = builder.add_extension(extension, False)
    return key, builder.sign(issuer[0] if issuer else key, hashes.SHA256())


def store(folder, own, issuer, root):
    """With Windows line ends, and words before the certificates, as tools write them."""
    folder.mkdir(parents=True)
    key = own[0].private_bytes(PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
    chain = b"".join(each[1].public_bytes(PEM) for each in (own, issuer))
    for name, text in {"key": key, "certificate": chain, "authority": root[1].public_bytes(PEM)}.items():
        (folder / f"{name}.pem").write_bytes((b"Bag Attributes\n" + text).replace(b"\n", b"\r\n"))
    return folder / "certificate.pem"


def test_a_companys_authority_and_host_names(rig):
    shutil.rmtree(rig.keys)
    issuer = certify("CN=Issuing", root := certify("CN=Root,O=Company"))
    host = [x509.SubjectAlternativeName([x509.DNSName("fleet.example")]), x509.ExtendedKeyUsage([Purpose.SERVER_AUTH])]
    server, client = (
        store(rig.keys / "server", certify("CN=fleet", issuer, host), issuer, root),
        [x509.ExtendedKeyUsage([Purpose.CLIENT_AUTH])],
    )
    with pytest.raises(InputError, match="enrol an agent"):
        rig.serve()
    pumps = [
        store(rig.root / f"pump{n}", certify(f"CN=pump {n},O=Company", issuer, client), issuer, root) for n in range(3)
    ]
    assert [medianrl.credentials(rig.keys, enrol=pumps[n]).enrolled for n in (1, 0, 1)] == [0, 1, 0]

    other = certify("CN=Other")
    (rig.root / "binary.cer").write_bytes(root[1].public_bytes(serialization.Encoding.DER))
    for options, message in [
        ({"enrol": server}, "is not for clients"),
        ({"enrol": store(rig.root / "a", certify("CN=a", other, client), other, other)}, "is not from an authority"),
        ({"enrol": store(rig.root / "b", certify("CN=b", issuer, client, -1), issuer, root)}, "expired on"),
        ({"enrol": rig.root / "binary.cer"}, "is no PEM file"),
        ({"enrol": pumps[0], "renew": 0}, "certificate of agent 1 already"),
        ({"agents": 5}, "holds no authority that could issue"),
    ]:
        with pytest.raises(InputError, match=message):
            medianrl.credentials(rig.keys, **options)

    serving = rig.serving()
    for pump, name, message in [
        (0, None, "does not name 127.0.0.1"),
        (2, "fleet.example", "not yet in the server's list"),
    ]:
        with pytest.raises(InputError, match=message):
            rig.join(0, credentials=pumps[pump].parent, server_name=name).result(30)
    joined = [rig.join(0, credentials=pump.parent, server_name="fleet.example") for pump in pumps[:2]]
    assert (set(serving.result(30).metrics["reports"]), [each.result(30).agent for each in joined]) == ({2}, [1, 0])


def test_a_device_keeps_its_key(rig, cli):
    assert "the key stays in pump" in cli("credentials", "pump", "--request")[1]
    assert "enrolled as agent 3" in cli("credentials", rig.keys, "--enrol", "pump/request.pem")[1]
    assert sorted(file.name for file in (rig.keys / "agent-3").iterdir()) == ["authority.pem", "certificate.pem"]
    shutil.copytree(rig.keys / "agent-3", "pump", dirs_exist_ok=True)
    key = (rig.root / "pump" / "key.pem").read_bytes()
    assert (cli("credentials", "pump", "--request")[0], (rig.root / "pump" / "key.pem").read_bytes()) == (0, key)
    rig.join_all()
    rig.join(3, credentials=rig.root / "pump")
    assert set(rig.serve().metrics["reports"]) == {4}
