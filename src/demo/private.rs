//! Keeps the other users of this machine out of the demo's servers.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use tempfile::TempDir;

/// 128 random bits, in a form that a URL and a shell take as it is.
pub fn password() -> Result<String> {
    let mut bytes = [0; 16];
    let random = rustls::crypto::aws_lc_rs::default_provider().secure_random;
    random.fill(&mut bytes).map_err(rustls::Error::from)?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// A temporary folder that only its owner can enter.
pub fn folder(prefix: &str) -> Result<TempDir> {
    Ok(tempfile::Builder::new().prefix(prefix).permissions(Permissions::from_mode(0o700)).tempdir()?)
}
