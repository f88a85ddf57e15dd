//! Tags: the names under which entries are invalidated.
//!
//! A tag is a hash that every instance computes alike. A collision can only invalidate too much.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::config::Shape;
use crate::postgres::KeyType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Tag(#[serde(with = "postcard::fixint::le")] pub u64);

/// Keeps tags of different kinds apart.
#[derive(Clone, Copy)]
enum Kind {
    Everything,
    Route,
    Url,
    Surrogate,
    Shape,
    Whole,
    AnyRow,
    OffRoute,
    AnySurrogate,
}

fn hash<'a>(kind: Kind, parts: impl IntoIterator<Item = &'a [u8]>) -> u64 {
    parts.into_iter().fold(kind as u64, |seed, part| xxh3_64_with_seed(part, seed))
}

impl Tag {
    /// Carried by every entry.
    pub fn everything() -> Self {
        Self(hash(Kind::Everything, [b"".as_slice()]))
    }

    /// Carried by the entries of the routes with this path pattern.
    pub fn route(pattern: &str) -> Self {
        Self(hash(Kind::Route, [pattern.as_bytes()]))
    }

    /// Carried by the entries that are on no route.
    pub fn off_route() -> Self {
        Self(hash(Kind::OffRoute, [b"".as_slice()]))
    }

    /// Carried by every variant of a URL. The host is left out, so that a purge need not know how clients spell it.
    pub fn url(path_and_query: &str) -> Self {
        Self(hash(Kind::Url, [path_and_query.as_bytes()]))
    }

    /// One for each key in a `Surrogate-Key` line. Commas come from proxies that join several lines into one.
    pub fn surrogates(line: &[u8]) -> impl Iterator<Item = Self> {
        let keys = line.split(|byte| byte.is_ascii_whitespace() || *byte == b',');
        keys.filter(|key| !key.is_empty()).map(|key| Self(hash(Kind::Surrogate, [key])))
    }

    /// Carried by responses that list too many keys, and invalidated by a purge of any key.
    pub fn any_surrogate() -> Self {
        Self(hash(Kind::AnySurrogate, [b"".as_slice()]))
    }
}

/// Stands for a [`Shape`] as the config spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ShapeId(#[serde(with = "postcard::fixint::le")] pub u64);

impl ShapeId {
    pub fn of(shape: &Shape) -> Self {
        let table = shape.table.to_string();
        let names = std::iter::once(&table).chain(&shape.columns);
        Self(hash(Kind::Shape, names.map(|name| name.as_bytes())))
    }

    /// Carried beside each value tag, and invalidated when the feed cannot tell which values changed.
    pub fn whole(self) -> Tag {
        Tag(hash(Kind::Whole, [self.0.to_le_bytes().as_slice()]))
    }

    /// Invalidated by every change to the table. It is what a dependency widens to.
    pub fn any_row(self) -> Tag {
        Tag(hash(Kind::AnyRow, [self.0.to_le_bytes().as_slice()]))
    }

    /// The tag of the rows with these values, or `None` if one does not read as its column's type.
    pub fn value<V: AsRef<str>>(self, types: &[KeyType], values: impl IntoIterator<Item = V>) -> Option<Tag> {
        let mut values = values.into_iter();
        let mut canonical = SmallVec::new();
        let mut tag = self.0;
        for key_type in types {
            canonical.clear();
            key_type.canonical(values.next()?.as_ref(), &mut canonical)?;
            tag = xxh3_64_with_seed(&canonical, tag);
        }
        (!types.is_empty()).then_some(Tag(tag))
    }
}
