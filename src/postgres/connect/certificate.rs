//! Judging the server's certificate as libpq does.
//!
//! The web's rules, which rustls applies, refuse what the Postgres manual teaches: a certificate that is its own root,
//! one of version 1, and one whose only name is its common name.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use aws_lc_rs::digest;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, ServerName, SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, OtherError, RootCertStore, SignatureScheme};
use x509_parser::oid_registry as oid;
use x509_parser::prelude::{
    CertificateRevocationList, FromDer, GeneralName, ParsedExtension, X509Certificate, X509Version,
};
use x509_parser::signature_algorithm::SignatureAlgorithm;
use x509_parser::time::ASN1Time;

/// The most intermediate certificates that are looked at outside the web's rules.
const MAX_INTERMEDIATES: usize = 6;

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("it cannot be read")]
    Unreadable,
    #[error("no trusted authority signed it. Give the certificate of the one that did in sslrootcert")]
    UnknownIssuer,
    #[error("it has expired, or is not valid yet")]
    OutOfDate,
    #[error("it is not for {host}, but for: {}", names.join(", "))]
    OtherName { host: String, names: Vec<String> },
    #[error("it has been revoked")]
    Revoked,
    #[error("sslcrl has no current list from its authority")]
    NoCurrentList,
    #[error("{0}")]
    Other(Error),
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        CertificateError::Other(OtherError(Arc::new(refusal))).into()
    }
}

/// Words the failure of a handshake.
pub fn explain(error: io::Error) -> io::Error {
    io::Error::other(match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::InvalidCertificate(CertificateError::Other(refusal))) => {
            format!("the server's certificate is refused: {refusal}")
        }
        _ => format!("the TLS handshake failed: {error}"),
    })
}

#[derive(Debug)]
pub struct Trust {
    pub roots: Arc<[CertificateDer<'static>]>,
    /// The host that the certificate must be for, if any.
    pub name: Option<String>,
    pub revocations: Vec<CertificateRevocationListDer<'static>>,
}

#[derive(Debug)]
pub struct Verifier {
    /// With none, the server need only hold the key of the certificate that it shows.
    pub trust: Option<Trust>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer,
        intermediates: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(trust) = &self.trust {
            let (leaf, sent) = (parse(der)?, parse_all(intermediates));
            if !leaf.validity().is_valid() {
                return Err(Refusal::OutOfDate.into());
            }
            if leaf.version() == X509Version::V1 || leaf.is_ca() {
                trust.check_old_style_chain(&leaf, &sent)?;
            } else if !trust.roots.contains(der) {
                trust.check_chain(der, intermediates, now, &self.algorithms)?;
            }
            trust.check_revocations(&leaf, &sent)?;
            trust.check_name(&leaf, &sent)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(der)?;
        let key = webpki::RawPublicKeyEntity::try_from(&key).map_err(|_| Refusal::Unreadable)?;
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = schemes.flat_map(|(_, algorithms)| algorithms.iter());
        match algorithms
            .any(|algorithm| key.verify_signature(*algorithm, message, signed.signature()).is_ok())
        {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls13_signature_with_raw_key(
            message,
            &public_key(der)?,
            signed,
            &self.algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

impl Trust {
    fn check_chain(
        &self,
        der: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
        algorithms: &WebPkiSupportedAlgorithms,
    ) -> Result<(), Refusal> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.roots.iter().map(|root| root.as_ref().into()));
        let verdict = ParsedCertificate::try_from(der).and_then(|leaf| {
            rustls::client::verify_server_cert_signed_by_trust_anchor(
                &leaf,
                &roots,
                intermediates,
                now,
                algorithms.all,
            )
        });
        verdict.map_err(|error| match error {
            Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
                Refusal::UnknownIssuer
            }
            other => Refusal::Other(other),
        })
    }

    /// For a certificate of version 1, or one that is marked as an authority's. It takes only chains that set no limits
    /// which it would have to enforce.
    fn check_old_style_chain(&self, leaf: &X509Certificate, sent: &[X509Certificate]) -> Result<(), Refusal> {
        let roots = parse_all(&self.roots);
        if roots.iter().any(|root| root.as_raw() == leaf.as_raw()) {
            return Ok(());
        }
        let mut last = Some(leaf).filter(|leaf| is_unrestricted(leaf));
        for depth in 0..=MAX_INTERMEDIATES {
            let Some(child) = last else { break };
            let signed = |issuer: &&X509Certificate| has_signed(issuer, child, depth);
            // A root of version 1 has no way to say that it is an authority.
            if roots
                .iter()
                .filter(|root| root.is_ca() || root.version() == X509Version::V1)
                .any(|it| signed(&it))
            {
                return Ok(());
            }
            last = sent.iter().take(MAX_INTERMEDIATES).filter(|issuer| issuer.is_ca()).find(signed);
        }
        Err(Refusal::UnknownIssuer)
    }

    /// The lists come from the user's own files, as the roots do, so their signatures are not checked.
    fn check_revocations(&self, leaf: &X509Certificate, sent: &[X509Certificate]) -> Result<(), Refusal> {
        let lists = self.revocations.iter().filter_map(|der| CertificateRevocationList::from_der(der).ok());
        let mut is_covered = self.revocations.is_empty();
        for (_, list) in lists {
            let is_its_authority = |it: &&X509Certificate| it.issuer().as_raw() == list.issuer().as_raw();
            let is_listed = |it: &X509Certificate| {
                list.iter_revoked_certificates().any(|entry| *entry.serial() == it.serial)
            };
            if sent.iter().chain([leaf]).filter(is_its_authority).any(is_listed) {
                return Err(Refusal::Revoked);
            }
            is_covered |=
                is_its_authority(&leaf) && list.next_update().is_none_or(|next| next > ASN1Time::now());
        }
        if is_covered { Ok(()) } else { Err(Refusal::NoCurrentList) }
    }

    /// The common name counts only if no alternative name is of the host's kind.
    fn check_name(&self, leaf: &X509Certificate, sent: &[X509Certificate]) -> Result<(), Refusal> {
        let Some(host) = &self.name else { return Ok(()) };
        let (mut names, mut addresses) = (Vec::new(), Vec::new());
        let alternatives = leaf.subject_alternative_name().map_err(|_| Refusal::Unreadable)?;
        for name in alternatives.iter().flat_map(|extension| &extension.value.general_names) {
            match *name {
                GeneralName::DNSName(name) => names.push(name),
                GeneralName::IPAddress(bytes) => addresses.extend(
                    <[u8; 4]>::try_from(bytes)
                        .map(IpAddr::from)
                        .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)),
                ),
                _ => {}
            }
        }
        let address = host.parse::<IpAddr>().ok();
        let lacks_its_kind = if address.is_some() { addresses.is_empty() } else { names.is_empty() };
        // An authority's limits on names were applied to the alternative names only.
        let limits_names = |it: &X509Certificate| !matches!(it.name_constraints(), Ok(None));
        if lacks_its_kind && !sent.iter().chain(&parse_all(&self.roots)).any(limits_names) {
            names.extend(leaf.subject().iter_common_name().next().and_then(|name| name.as_str().ok()));
        }
        if address.is_some_and(|it| addresses.contains(&it)) || names.iter().any(|name| covers(name, host)) {
            return Ok(());
        }
        let names = names.into_iter().map(String::from).chain(addresses.iter().map(IpAddr::to_string));
        Err(Refusal::OtherName { host: host.clone(), names: names.collect() })
    }
}

/// Whether `issuer`, with `depth` intermediate certificates below it, vouches for `child`.
fn has_signed(issuer: &X509Certificate, child: &X509Certificate, depth: usize) -> bool {
    let allows = |extension: &ParsedExtension| match extension {
        ParsedExtension::BasicConstraints(it) => {
            it.path_len_constraint.is_none_or(|most| depth <= most as usize)
        }
        ParsedExtension::KeyUsage(usage) => usage.key_cert_sign(),
        _ => true,
    };
    issuer.subject().as_raw() == child.issuer().as_raw()
        && issuer.validity().is_valid()
        && is_unrestricted(issuer)
        && issuer.extensions().iter().all(|extension| allows(extension.parsed_extension()))
        && ![oid::OID_PKCS1_SHA1WITHRSA, oid::OID_SHA1_WITH_RSA]
            .contains(&child.signature_algorithm.algorithm)
        && child.verify_signature(Some(issuer.public_key())).is_ok()
}

fn is_unrestricted(certificate: &X509Certificate) -> bool {
    certificate.extensions().iter().all(|extension| match extension.parsed_extension() {
        ParsedExtension::BasicConstraints(_)
        | ParsedExtension::KeyUsage(_)
        | ParsedExtension::SubjectAlternativeName(_) => true,
        ParsedExtension::ExtendedKeyUsage(usage) => usage.server_auth,
        ParsedExtension::NameConstraints(_) | ParsedExtension::ParseError { .. } => false,
        _ => !extension.critical,
    })
}

/// A leading `*` stands for one label.
fn covers(name: &str, host: &str) -> bool {
    let host = host.strip_suffix('.').filter(|_| !name.ends_with('.')).unwrap_or(host);
    match (name.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((label, rest))) => !label.is_empty() && domain.eq_ignore_ascii_case(rest),
        _ => name.eq_ignore_ascii_case(host),
    }
}

/// The hash that binds a login to this certificate (RFC 5929, section 4.1). `None` if its signature names no hash.
pub fn end_point(der: &CertificateDer) -> Option<Vec<u8>> {
    let signature = parse(der).ok()?.signature_algorithm;
    let named = match SignatureAlgorithm::try_from(&signature) {
        Ok(SignatureAlgorithm::RSASSA_PSS(parameters)) => parameters.hash_algorithm_oid().to_id_string(),
        _ => signature.algorithm.to_id_string(),
    };
    // Each row has a hash with RSA, with ECDSA, and by itself.
    let hash = match named.as_str() {
        // MD5 and SHA-1, for which SHA-256 stands in.
        "1.2.840.113549.1.1.4" | "1.2.840.113549.1.1.5" | "1.2.840.10045.4.1" | "1.3.14.3.2.26" => {
            &digest::SHA256
        }
        "1.2.840.113549.1.1.14" | "1.2.840.10045.4.3.1" | "2.16.840.1.101.3.4.2.4" => &digest::SHA224,
        "1.2.840.113549.1.1.11" | "1.2.840.10045.4.3.2" | "2.16.840.1.101.3.4.2.1" => &digest::SHA256,
        "1.2.840.113549.1.1.12" | "1.2.840.10045.4.3.3" | "2.16.840.1.101.3.4.2.2" => &digest::SHA384,
        "1.2.840.113549.1.1.13" | "1.2.840.10045.4.3.4" | "2.16.840.1.101.3.4.2.3" => &digest::SHA512,
        _ => return None,
    };
    Some(digest::digest(hash, der).as_ref().into())
}

fn parse<'a>(der: &'a CertificateDer) -> Result<X509Certificate<'a>, Refusal> {
    X509Certificate::from_der(der).map(|(_, certificate)| certificate).map_err(|_| Refusal::Unreadable)
}

fn parse_all<'a>(all: &'a [CertificateDer]) -> Vec<X509Certificate<'a>> {
    all.iter().filter_map(|der| parse(der).ok()).collect()
}

fn public_key<'a>(der: &'a CertificateDer) -> Result<SubjectPublicKeyInfoDer<'a>, Refusal> {
    Ok(parse(der)?.tbs_certificate.subject_pki.raw.into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_wildcard_stands_for_one_label() {
        let covers = |host| super::covers("*.example.com", host);
        assert!(["db.example.com", "DB.Example.com", "db.example.com."].into_iter().all(covers));
        assert!(
            !["example.com", ".example.com", "a.db.example.com", "db.example.org"].into_iter().any(covers)
        );
    }
}
