//! The certificate that clients are shown.

use std::path::Path;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{NamedGroup, ServerConfig};
use tokio_rustls::TlsAcceptor;

use super::{Error, Tls};
use crate::http::BoxError;

/// What new connections are greeted with, if they use TLS. A reload replaces it.
pub type Certificate = Arc<ArcSwapOption<TlsAcceptor>>;

pub fn acceptor(Tls { cert, key }: &Tls) -> Result<TlsAcceptor, Error> {
    let blame = |path: &Path, cause: BoxError| Error::Tls(path.into(), cause);
    let chain: Vec<_> = CertificateDer::pem_file_iter(cert)
        .and_then(Iterator::collect)
        .map_err(|cause| blame(cert, cause.into()))?;
    if chain.is_empty() {
        return Err(blame(cert, "it holds no certificate in PEM".into()));
    }
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|cause| blame(key, cause.into()))?;
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    // rustls ranks P-384 above the X25519 or P-256 that a client opens with, and spends a round trip to get it.
    provider.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
    let mut config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret))
        .map_err(|cause| blame(key, cause.into()))?;
    // rustls fails the handshake of a client that offers none of these.
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
    Ok(Arc::new(config).into())
}
