"""The token and the certificates, and channels that use them."""

import os
import secrets
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self

import grpc

from quartet.errors import InputError
from quartet.rpc.network import is_loopback, split_address
from quartet.rpc.settings import CLIENT_OPTIONS

TOKEN_VARIABLE, CERTS_VARIABLE = "QUARTET_TOKEN", "QUARTET_CERTS"
# The authority signs one certificate, so it is the identity, and a host's own name does not matter.
TLS_NAME = "quartet"
# The PEM files are named as in a Kubernetes TLS secret.
_PEM_FILES, _TOKEN_FILE = ("ca.crt", "tls.crt", "tls.key"), "token"
FILES = (*_PEM_FILES, _TOKEN_FILE)
_LIFETIME = timedelta(days=3650)


def read_token(variable: str) -> str:
    return _checked(os.environ.get(variable, ""), f"set {variable} to")


def _checked(text: str, remedy: str) -> str:
    token = text.strip()
    if not token or not (token.isascii() and token.isprintable()):
        raise InputError(f"{remedy} a secret, in ASCII, that caller and service share")
    return token


@dataclass(frozen=True, repr=False)
class Tls:
    """Holds PEM data. Without `ca`, the system's authorities count. With `key`, TLS is mutual."""

    ca: bytes | None = None
    certificate: bytes | None = None
    key: bytes | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        ca, certificate, key = (folder / name for name in _PEM_FILES)
        try:
            ssl.create_default_context(cafile=ca).load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise InputError(
                f"{folder} should hold a matching {', '.join(_PEM_FILES)}, as `quartet certs` "
                f"writes them ({error.strerror})"
            ) from error
        return cls(ca.read_bytes(), certificate.read_bytes(), key.read_bytes())

    @classmethod
    def from_environment(cls) -> Self | None:
        folder = os.environ.get(CERTS_VARIABLE)
        return cls.read(Path(folder)) if folder else None


@dataclass(frozen=True, repr=False)
class Credentials:
    token: str = ""
    tls: Tls | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        tls, path = Tls.read(folder), folder / _TOKEN_FILE
        text = path.read_text("utf-8-sig", "replace") if path.exists() else ""
        return cls(_checked(text, f"{path} should hold"), tls)

    @classmethod
    def from_environment(cls) -> Self:
        """Reads the credentials. QUARTET_TOKEN takes precedence over the folder's token."""
        if (folder := os.environ.get(CERTS_VARIABLE)) and not os.environ.get(TOKEN_VARIABLE):
            return cls.read(Path(folder))
        remedy = f"set {CERTS_VARIABLE} to a folder from `quartet certs DIR`; on loopback alone,"
        token = _checked(os.environ.get(TOKEN_VARIABLE, ""), f"{remedy} set {TOKEN_VARIABLE} to")
        return cls(token, Tls.from_environment())

    @classmethod
    def generate(cls) -> Self:
        """Makes new credentials. The authority's key is discarded, so it signs nothing else."""
        import trustme

        authority = trustme.CA(organization_name="Quartet", organization_unit_name="authority")
        leaf = authority.issue_cert(
            TLS_NAME,
            organization_name="Quartet",
            organization_unit_name="services",
            not_after=datetime.now(UTC) + _LIFETIME,
        )
        blobs = (authority.cert_pem, leaf.cert_chain_pems[0], leaf.private_key_pem)
        return cls(tls=Tls(*(blob.bytes() for blob in blobs))).with_new_token()

    def with_new_token(self) -> Self:
        return replace(self, token=secrets.token_urlsafe(32))

    def write(self, folder: Path) -> None:
        assert self.tls is not None
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        contents = (self.tls.ca, self.tls.certificate, self.tls.key, f"{self.token}\n".encode())
        for name, content in zip(FILES, contents, strict=True):
            (folder / name).touch(mode=0o600, exist_ok=False)
            (folder / name).write_bytes(content or b"")

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def check_protects(self, address: str) -> None:
        if self.tls is None and not is_loopback(split_address(address)[0]):
            raise InputError(
                f"{address} is not a loopback address, so it needs TLS: run `quartet certs DIR`, "
                f"copy DIR to each host, and set {CERTS_VARIABLE}=DIR there"
            )

    def dial(self, library: Any, address: str, options: Sequence[tuple[str, object]] = ()) -> Any:
        """Returns a channel of `library`, which is `grpc` or `grpc.aio`."""
        target, options = f"dns:///{address}", list(dict([*CLIENT_OPTIONS, *options]).items())
        if self.tls is None:
            return library.insecure_channel(target, options)
        if self.tls.key:
            options.append(("grpc.ssl_target_name_override", TLS_NAME))
        secure = grpc.ssl_channel_credentials(self.tls.ca, self.tls.key, self.tls.certificate)
        return library.secure_channel(target, secure, options)

    def listen(self, server: grpc.aio.Server, address: str) -> int:
        """Binds the server to the address, and returns the port."""
        self.check_protects(address)
        try:
            if self.tls is None:
                return server.add_insecure_port(address)
            assert self.tls.key and self.tls.certificate
            pairs = [(self.tls.key, self.tls.certificate)]
            return server.add_secure_port(
                address, grpc.ssl_server_credentials(pairs, self.tls.ca, require_client_auth=True)
            )
        except RuntimeError as error:
            raise InputError(
                f"cannot listen on {address}; is the port in use, or the address not this host's?"
            ) from error
