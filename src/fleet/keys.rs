//! The names of seawall's keys and channels in Redis.
//!
//! The tokens, the stream and its head share one Cluster slot, so that a batch is recorded all or nothing, and a
//! reader sees tokens together with the head that they belong to. Entries and their locks spread over all slots.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::cache::{ShapeId, Tag};

/// Raise it with any change to a key's meaning or encoding, or to how tags are hashed. Versions share nothing.
pub const FORMAT: u32 = 1;

#[derive(Clone)]
pub struct Keys {
    prefix: String,
    /// Channels are global to a server, whatever the database number.
    database: i64,
    /// Part of every hashed key, and shared by all clones of this value.
    scope: Arc<AtomicU64>,
}

impl Keys {
    pub fn new(name: &str, database: i64) -> Self {
        Self { prefix: format!("{name}:v{FORMAT}:"), database, scope: Arc::new(fastrand::u64(..).into()) }
    }

    pub fn name(&self) -> &str {
        self.prefix.split(':').next().unwrap_or_default()
    }

    /// With `None`, as at the start, the hashed keys are shared with nobody.
    pub(super) fn set_scope(&self, scope: Option<u64>) {
        self.scope.store(scope.unwrap_or_else(|| fastrand::u64(..)), Ordering::Relaxed);
    }

    /// A key in the slot that holds the tokens.
    pub fn control(&self, name: &str) -> String {
        [&self.prefix, "{feed}:", name].concat()
    }

    pub fn token(&self, tag: Tag) -> String {
        let mut key = String::with_capacity(self.prefix.len() + 32);
        let _ = write!(key, "{}{{feed}}:t:{:x}", self.prefix, tag.0);
        key
    }

    /// A key in a slot of its own, named by a hash that nobody can make collide. It differs from scope to scope.
    pub fn hashed(&self, kind: &str, key: &[u8]) -> String {
        let mut scope = [0; blake3::KEY_LEN];
        scope[..8].copy_from_slice(&self.scope.load(Ordering::Relaxed).to_le_bytes());
        [&self.prefix, kind, ":{", &blake3::keyed_hash(&scope, key).to_hex()[..32], "}"].concat()
    }

    pub fn lock(entry: &str) -> String {
        [entry, ":lock"].concat()
    }

    pub fn filter_part(&self, shape: ShapeId, part: usize) -> String {
        format!("{}filter:{:x}:{part}", self.prefix, shape.0)
    }

    /// Whether a key is one of these, in any format. An application may have keys that begin the same way.
    pub fn is_one_of(name: &str, key: &[u8]) -> bool {
        let parts = str::from_utf8(key).ok().and_then(|key| key.strip_prefix(name)?.strip_prefix(":v"));
        let mut parts = parts.unwrap_or_default().split(':');
        let is_hex = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let is_slot = |text: &str| text.len() == 34 && text.strip_circumfix('{', '}').is_some_and(is_hex);
        parts.next().is_some_and(|format| format.parse::<u32>().is_ok())
            && match (parts.next(), parts.next(), parts.next()) {
                (Some("{feed}"), Some(_), _) => true,
                (Some("filter"), Some(shape), Some(part)) => is_hex(shape) && part.parse::<usize>().is_ok(),
                (_, slot, _) => slot.is_some_and(is_slot),
            }
    }

    pub fn channel(&self, name: &str) -> String {
        format!("{}{name}:{}", self.prefix, self.database)
    }
}
