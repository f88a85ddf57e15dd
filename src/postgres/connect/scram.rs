//! The client's side of SCRAM-SHA-256 (RFC 5802).
//!
//! The one in `postgres-protocol` refuses over 100,000 iterations, which `scram_iterations` may ask for, and prepares
//! some passwords otherwise than Postgres does.

use std::io;
use std::num::NonZeroU32;

use aws_lc_rs::{digest, hmac, pbkdf2};
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use stringprep::tables;

use super::wire::unexpected;

/// RFC 5802, section 6.
pub enum Binding {
    /// The client cannot bind this channel, or will not.
    No,
    /// It would have, but the server did not offer to. A server that did offer then knows of the tampering.
    NotOffered,
    /// The hash of the server's certificate.
    To(Vec<u8>),
}

pub struct Scram {
    binding: Binding,
    nonce: String,
}

/// What a server that knows the password will say last.
pub struct ServerProof(String);

impl Scram {
    pub fn new(binding: Binding) -> io::Result<Self> {
        Ok(Self { binding, nonce: super::random_text()? })
    }

    pub fn first_message(&self) -> String {
        format!("{}n=,r={}", self.header(), self.nonce)
    }

    /// Answers the server's challenge. It takes milliseconds of work, or as long as the server asks.
    pub fn answer(self, password: &[u8], challenge: &[u8]) -> io::Result<(String, ServerProof)> {
        let challenge = str::from_utf8(challenge).map_err(|_| unexpected())?;
        let (nonce, salt, iterations) = self.read_challenge(challenge).ok_or_else(unexpected)?;
        let mut salted = [0; digest::SHA256_OUTPUT_LEN];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, &salt, &prepare(password), &mut salted);

        let channel = if let Binding::To(hash) = &self.binding { hash.as_slice() } else { &[] };
        let answer = format!("c={},r={nonce}", BASE64.encode([self.header().as_bytes(), channel].concat()));
        let exchange = format!("n=,r={},{challenge},{answer}", self.nonce);
        let sign =
            |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes());
        let client_key = sign(&salted, "Client Key");
        let signature = sign(digest::digest(&digest::SHA256, client_key.as_ref()).as_ref(), &exchange);
        let proof: Vec<_> = client_key.as_ref().iter().zip(signature.as_ref()).map(|(a, b)| a ^ b).collect();
        let expected = BASE64.encode(sign(sign(&salted, "Server Key").as_ref(), &exchange));
        Ok((format!("{answer},p={}", BASE64.encode(proof)), ServerProof(format!("v={expected}"))))
    }

    fn read_challenge<'a>(&self, challenge: &'a str) -> Option<(&'a str, Vec<u8>, NonZeroU32)> {
        let mut attributes = challenge.split(',');
        let mut next = |name| attributes.next()?.strip_prefix(name);
        let nonce = next("r=").filter(|nonce| nonce.starts_with(&self.nonce))?;
        Some((nonce, BASE64.decode(next("s=")?).ok()?, next("i=")?.parse().ok()?))
    }

    fn header(&self) -> &'static str {
        match self.binding {
            Binding::No => "n,,",
            Binding::NotOffered => "y,,",
            Binding::To(_) => "p=tls-server-end-point,,",
        }
    }
}

impl ServerProof {
    pub fn is(&self, message: &[u8]) -> bool {
        subtle::ConstantTimeEq::ct_eq(self.0.as_bytes(), message).into()
    }
}

/// SASLprep, or the password as it is where SASLprep forbids it. Postgres looks for forbidden characters before it
/// normalizes, and the library only afterwards.
fn prepare(password: &[u8]) -> Vec<u8> {
    let is_forbidden =
        |c| tables::unassigned_code_point(c) || tables::change_display_properties_or_deprecated(c);
    let text = str::from_utf8(password).ok().filter(|text| !text.chars().any(is_forbidden));
    let prepared = text.and_then(|text| stringprep::saslprep(text).ok()).filter(|text| !text.is_empty());
    prepared.as_deref().map_or(password, str::as_bytes).to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_must_continue_the_nonce_and_prove_that_it_knows_the_password() {
        let answer = |password: &str, challenge: &str| {
            Scram { binding: Binding::No, nonce: "ours".into() }
                .answer(password.as_bytes(), challenge.as_bytes())
        };
        for challenge in ["r=theirs,s=c2FsdA==,i=1", "r=ours1,s=c2FsdA==,i=0", "r=ours1,i=1", ""] {
            assert!(answer("right", challenge).is_err(), "{challenge}");
        }
        let proof = |password| answer(password, "r=ours1,s=c2FsdA==,i=1").unwrap().1;
        assert!(proof("right").is(proof("right").0.as_bytes()));
        assert!(!proof("right").is(proof("wrong").0.as_bytes()) && !proof("right").is(b""));
    }
}
